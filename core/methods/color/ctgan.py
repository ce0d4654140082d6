"""CTGAN (Wang et al. 2019): trains a generator that recolours clothing to a target colour."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.data.sampler import BatchSpec
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.methods.color.color_shift import ColorShiftGenerator
from greyreid.core.methods.color.discriminator import Critic
from greyreid.core.methods.color.labels import GARMENTS, add_color_labels, get_garment_colors
from greyreid.core.methods.color.recolor import render_color_grid
from greyreid.core.methods.color.regions import GarmentMasks, compute_masked_mean
from greyreid.core.methods.color.settings import CtganConfig, GeneratorArchitecture
from greyreid.core.methods.color.stargan import StarGanGenerator
from greyreid.core.methods.color.translator import Translator, TranslatorSpec
from greyreid.core.methods.frozen import Frozen
from greyreid.core.methods.method import Batch, Method, Phase
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError
from greyreid.kernels import make_views

_MAX_PREVIEW_IDENTITIES = 6
_MAX_IMAGES_PER_COLOR = 32  # for estimating each colour's typical RGB value


class CTGAN(Method):
    """A WGAN-GP with colour classification, cycle consistency and identity consistency losses.

    Attributes:
        colors: Each training image's colour indices [N, G] for the G translated garments; −1 if
            the colour is unknown.
    """

    settings = CtganConfig
    config: CtganConfig
    network: Translator
    replayable = True
    max_zero_stage = 2  # the gradient penalty differentiates through weights that stage 3 frees

    @classmethod
    def add_labels(
        cls, config: CtganConfig, sources: list[DataSet]
    ) -> tuple[list[ImageTable], dict[str, str]]:
        return add_color_labels(sources, config.data.attributes)

    def __init__(
        self, config: CtganConfig, train: ImageTable, device: torch.device, fresh: bool
    ) -> None:
        super().__init__(config, train, device, fresh)
        settings = config.ctgan
        garments = GARMENTS if settings.garments == "both" else (settings.garments,)
        color_names, self.colors = _encode_color_labels(train, garments)

        architecture = settings.model_dump(include=set(GeneratorArchitecture.model_fields))
        network_class = ColorShiftGenerator if settings.translator == "dyer" else StarGanGenerator
        spec = TranslatorSpec(**architecture, colors=color_names)
        network = network_class(spec, config.data.size)
        if isinstance(network, ColorShiftGenerator) and self.initialize_weights:
            network.dyes.copy_(self._estimate_typical_colors(network))
        self.network = self.load_initial_weights(network)
        self.critic = Critic(
            self.network.color_counts, config.data.size, settings.channels, settings.critic_layers
        )
        if settings.identity_weight and settings.reid_model:
            self.reid_model = Frozen(settings.reid_model, device, config.model.trust_code)
        self.phases = [
            Phase("critic", {"critic": self.critic}, self.compute_critic_losses),
            Phase(
                "translator",
                {"network": self.network},
                self.compute_translator_losses,
                every=settings.critic_steps,
            ),
        ]

    def plan(self, step: int) -> BatchSpec:
        """Add the labels `colors` and `targets` [N, G], and the gradient penalty's `blend`.

        All images of an identity get the same targets, so that the identity loss always has pairs.
        """
        batch_spec, rows = super().plan(step), self.sampler(step)
        identity_count, instance_count = rows.shape
        color_counts, colors = self.network.color_counts, self.colors[rows.ravel()]
        rng = np.random.default_rng([self.config.seed, 3, step])
        targets = rng.integers(color_counts, size=(identity_count, len(color_counts)))
        if len(color_counts) > 1:  # with equal probability, keep the upper, the lower or neither
            targets[rng.integers(3, size=(identity_count, 1)) == [0, 1]] = -1
        # The cycle loss needs the original colour, so a garment of unknown colour is not changed.
        targets = np.where(colors < 0, -1, targets.repeat(instance_count, axis=0))
        blend = rng.random((rows.size, 1, 1, 1), np.float32)
        labels = batch_spec.labels | {"colors": colors, "targets": targets, "blend": blend}
        return replace(batch_spec, labels=labels)

    def compute_critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the Wasserstein loss, the gradient penalty and the colour loss on real images."""
        (real,), labels, settings = batch.views, batch.labels, self.config.ctgan
        with torch.no_grad():
            fake = self.network(real, ranks.share(labels["targets"]))
        scores, logits = self.critic(torch.cat([real, fake]))
        interpolated = torch.lerp(real.float(), fake.float(), ranks.share(labels["blend"]))
        interpolated.requires_grad_()
        score_sum = self.critic(interpolated.to(real.dtype))[0].sum()
        (gradient,) = torch.autograd.grad(score_sum, interpolated, create_graph=True)
        penalty = (gradient.flatten(1).norm(dim=1) - 1).square().mean()
        color_loss = self._compute_color_loss(logits[: len(real)], labels["colors"])
        return {
            "critic/adversarial": scores[len(real) :].mean() - scores[: len(real)].mean(),
            "critic/penalty": settings.penalty_weight * penalty,
            "critic/color": settings.color_weight * color_loss,
        }

    def compute_translator_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the generator's adversarial, colour, cycle, identity and mask losses."""
        (real,), labels, settings = batch.views, batch.labels, self.config.ctgan
        colors, targets = labels["colors"], labels["targets"]
        is_unchanged = targets < 0
        loss_dict = {}
        if isinstance(self.network, ColorShiftGenerator):
            segmenter = GarmentMasks(real)
            masks = segmenter.compute_masks(self.network.locator(real))
            fake = self.network.shift_colors(real, masks, ranks.share(targets))
            # Regularises the masks towards those of the unrefined prior.
            mask_loss = F.mse_loss(masks, segmenter.compute_masks())
            loss_dict["translator/guide"] = settings.guide_weight * mask_loss
        else:
            fake = self.network(real, ranks.share(targets))
        scores, logits = self.critic(fake)
        restored = self.network(fake, ranks.share(targets.where(is_unchanged, colors)))
        color_loss = self._compute_color_loss(logits, colors.where(is_unchanged, targets))
        loss_dict |= {
            "translator/adversarial": -scores.mean(),
            "translator/color": settings.color_weight * color_loss,
            "translator/cycle": settings.cycle_weight * F.l1_loss(restored.float(), real.float()),
        }
        if settings.identity_weight:
            identity_loss = self._compute_identity_loss(fake, labels["identity"], targets)
            loss_dict["translator/identity"] = settings.identity_weight * identity_loss
        return loss_dict

    def render_preview(self, network: Translator) -> Image.Image:
        stride = -(-self.identity_count // _MAX_PREVIEW_IDENTITIES)
        paths = [self.train.paths[rows[0]] for rows in self.sampler.rows[::stride]]
        return render_color_grid(network, paths)

    def _estimate_typical_colors(self, network: ColorShiftGenerator) -> Tensor:
        """Return the median RGB value of each colour of each garment, [sum(color_counts), 3]."""
        medians = []
        for g, color_count in enumerate(network.color_counts):
            for color in range(color_count):
                paths = self.train.paths[self.colors[:, g] == color]
                paths = paths[:: -(-len(paths) // _MAX_IMAGES_PER_COLOR)]
                pixels = np.stack([load_pixels(path, network.size) for path in paths])
                (images,) = make_views(torch.from_numpy(pixels), network.palette)
                masks = GarmentMasks(images).compute_masks()[:, network.mask_channels[g], None]
                medians.append(compute_masked_mean(masks, images).median(0).values.flatten())
        return torch.stack(medians)

    def _compute_color_loss(self, logits: Tensor, colors: Tensor) -> Tensor:
        """Sum over garments the mean cross-entropy of the global batch's labelled images."""
        garment_logits = ranks.gather(logits).split(self.network.color_counts, dim=1)
        losses = [
            F.cross_entropy(x, y, ignore_index=-1, reduction="sum") / (y >= 0).sum().clamp_min(1)
            for x, y in zip(garment_logits, colors.T, strict=True)
        ]
        return torch.stack(losses).sum()

    def _compute_identity_loss(self, fake: Tensor, identities: Tensor, targets: Tensor) -> Tensor:
        """Return the mean Re-ID cosine distance between fakes of one identity and one target."""
        features = ranks.gather(self.reid_model.judge((fake.float() + 1) * 127.5, fake.dtype))
        pairs = ((identities[:, None] == identities) & (targets[:, None] == targets).all(2)).triu(1)
        return ((1 - features @ features.T) * pairs).sum() / pairs.sum().clamp_min(1)


def _encode_color_labels(
    train: ImageTable, garments: tuple[str, ...]
) -> tuple[dict[str, tuple[str, ...]], np.ndarray]:
    """Return each garment's sorted colour names, and indices [N, G] into them; −1 if unknown."""
    names_by_garment, columns = {}, []
    for garment in garments:
        labels = get_garment_colors(train, garment)
        names = names_by_garment[garment] = tuple(sorted(set(labels) - {""}))
        if len(names) < 2:
            raise UserError(
                f"the training split has {len(names)} {garment} colours, and CTGAN needs at least "
                "2; label more identities, or change ctgan.garments"
            )
        index_by_name = {name: index for index, name in enumerate(names)}
        columns.append([index_by_name.get(label, -1) for label in labels])
    return names_by_garment, np.array(columns).T
