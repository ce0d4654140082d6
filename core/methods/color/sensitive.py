"""Color-Sensitive Re-ID (Wang et al. 2019): stripe features trained on real and fake images."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greyreid.core.config.schema import Config
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.readers import read_data
from greyreid.core.data.sampler import BatchSpec, make_step_generator, sample_augmentation
from greyreid.core.data.table import DataSet, ImageTable, encode_labels
from greyreid.core.methods.color.fakes import FakeSampler, encode_garment_colors, get_outfit_names
from greyreid.core.methods.color.labels import add_color_labels
from greyreid.core.methods.color.settings import ColorSensitiveConfig
from greyreid.core.methods.color.stripes import StripeNetwork
from greyreid.core.methods.method import Batch, Method, Phase
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError
from greyreid.kernels import branch_triplets
from greyreid.kernels.l2_norm import l2_normalize

_HEAD_DIM = 256  # of each stripe's triplet embedding, and of its classifier's hidden layer


class ColorSensitive(Method):
    """Trains on real images and on fakes, which are their copies with recoloured clothing.

    Attributes:
        source_identities: For each row of `image_table`, the index of the identity that it shows.
        class_labels: Each row's class. It equals `source_identities`, except that with
            `color.fakes_show=new-people` each (identity, outfit) of the fakes is a new class.
        colors: Each row's upper and lower colour codes, [rows, 2]; 0 if unknown.
    """

    settings = ColorSensitiveConfig
    config: ColorSensitiveConfig
    network: StripeNetwork
    replayable = True

    @classmethod
    def load_inherited_provenance(cls, config: Config) -> Provenance:
        """Include the training data of the translator that generated `data.fakes`."""
        assert isinstance(config, ColorSensitiveConfig)
        provenance = super().load_inherited_provenance(config)
        if config.color.stage == "baseline" or not config.data.fakes:
            return provenance
        fakes_provenance = Provenance.from_generated_directory(
            read_data(config.data.fakes, quiet=True).directory
        )
        if not len(fakes_provenance.training):
            fakes_provenance = Provenance(is_complete=False)
        return Provenance.union([provenance, fakes_provenance])

    @classmethod
    def add_labels(
        cls, config: ColorSensitiveConfig, sources: list[DataSet]
    ) -> tuple[list[ImageTable], dict[str, str]]:
        if config.color.stage == "full":
            return add_color_labels(sources, config.data.attributes)
        return super().add_labels(config, sources)

    def __init__(
        self, config: ColorSensitiveConfig, train: ImageTable, device: torch.device, fresh: bool
    ) -> None:
        super().__init__(config, train, device, fresh)
        self.stage, fakes = config.color.stage, ImageTable.from_columns()
        if self.stage != "baseline" and config.data.fakes:
            if config.color.fake_identities > config.batch.identities:
                raise UserError(
                    f"color.fake_identities={config.color.fake_identities} cannot exceed "
                    f"batch.identities={config.batch.identities}"
                )
            self.fake_sampler = FakeSampler(read_data(config.data.fakes).train, train, config.color)
            fakes = self.extra_images["data.fakes"] = self.fake_sampler.table
        (self.source_identities,) = encode_labels(self.image_table.identities)
        self.colors = encode_garment_colors(train, fakes)
        self.class_labels = self.source_identities.copy()
        if config.color.fakes_show == "new-people" and len(fakes):
            (fake_classes,) = encode_labels(fakes.identities + "\n" + get_outfit_names(fakes))
            self.class_labels[len(train) :] = self.identity_count + fake_classes

        self.network = self.build(StripeNetwork)
        stripes, channels = list(self.network.widths), self.network.channels
        self.margins = config.loss.get_margins(stripes)
        self.classifiers = nn.ModuleList(self._build_classifier(channels) for _ in stripes)
        self.embedders = nn.ModuleList(nn.Linear(channels, _HEAD_DIM) for _ in stripes)
        heads = {"classifiers": self.classifiers, "embedders": self.embedders}
        self.phases = [Phase("reid", {"network": self.network, **heads}, self.losses)]

    @property
    def batch_sizes(self) -> dict[str, tuple[int, int]]:
        if self.stage == "baseline":
            return super().batch_sizes
        color = self.config.color
        fake_shape = color.fake_identities, color.fake_colors * color.fake_instances
        return super().batch_sizes | {"color.fake_identities": fake_shape}

    def plan(self, step: int) -> BatchSpec:
        """Sample P × K real images, followed by fakes of the first `color.fake_identities`."""
        rng, real_rows = make_step_generator(self.config.seed, step), self.sampler(step)
        rows = real_rows.ravel()
        if self.stage != "baseline":
            identities = self.source_identities[real_rows[: self.config.color.fake_identities, 0]]
            fake_rows = len(self.train) + self.fake_sampler(identities, rng).ravel()
            rows = np.concatenate([rows, fake_rows])
        augmentation = sample_augmentation(
            rng, len(rows), self.get_input_size(step), self.config.augment
        )
        labels = {
            "identity": self.class_labels[rows],
            "owner": self.source_identities[rows],
            "colors": self.colors[rows],
        }
        return BatchSpec.from_indices(self.image_table, rows, augmentation, labels)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Run the network on this rank's shard, and return `losses_of` for the global batch."""
        pooled = self.network.pool_maps(self.network.compute_poolable_maps(batch.views))
        return self.losses_of(ranks.gather(pooled), batch.labels)

    def losses_of(self, pooled: Tensor, labels: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the losses of `pooled` [N, stripes, C], each averaged over the stripes."""
        weights, real_count = self.config.loss, self.config.batch.size
        stripes, classes = pooled.unbind(1), labels["identity"]
        classified = slice(None if self.config.color.classify_fakes else real_count)
        logits = torch.cat(
            [head(x[classified]) for head, x in zip(self.classifiers, stripes, strict=True)]
        )
        targets = classes[classified].repeat(len(stripes))
        cross_entropy = F.cross_entropy(logits, targets, label_smoothing=weights.label_smoothing)
        embeddings = [embed(x) for embed, x in zip(self.embedders, stripes, strict=True)]

        def compute_triplet(labels: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
            masks = {"positives": positives, "negatives": negatives}
            losses = branch_triplets(embeddings, labels, self.margins, metric="cosine", **masks)
            return weights.triplet_weight * losses.mean()

        # In a pair mask, rows are anchors. The loss names list anchor, positive and negative.
        is_real = torch.arange(len(pooled), device=pooled.device) < real_count
        real_real = is_real[:, None] & is_real
        loss_dict = {
            "cross_entropy": weights.cross_entropy_weight * cross_entropy,
            "triplet/real": compute_triplet(classes, real_real, real_real),
        }
        if self.stage != "baseline":
            real_fake, fake_real = is_real[:, None] & ~is_real, ~is_real[:, None] & is_real
            fake_fake = ~is_real[:, None] & ~is_real
            loss_dict["triplet/real_real_fake"] = compute_triplet(classes, real_real, real_fake)
            loss_dict["triplet/fake_fake_real"] = compute_triplet(classes, fake_fake, fake_real)
        if self.stage == "full":
            identities, colors = labels["owner"], labels["colors"]
            same_identity, has_color = identities[:, None] == identities, colors > 0
            garment_differs = (colors[:, None] != colors) & has_color[:, None] & has_color
            candidates = same_identity & garment_differs.any(2)
            negatives = candidates & self._filter_color_pairs(pooled.detach())
            outfits = colors[:, 0] * 2**31 + colors[:, 1]
            loss_dict["triplet/color"] = compute_triplet(outfits, same_identity, negatives)
            candidate_count = len(stripes) * candidates.sum().clamp_min(1)
            loss_dict["share/color_pairs"] = negatives.sum() / candidate_count
        return loss_dict

    def _filter_color_pairs(self, pooled: Tensor) -> Tensor:
        """Return the pairs [stripes, N, N] that may be colour negatives.

        The paper's threshold can be read as a similarity or as a distance; `color.drop` selects.
        """
        color = self.config.color
        normalized = l2_normalize(pooled).transpose(0, 1)
        similarity = normalized @ normalized.mT
        scores = similarity if color.drop == "unchanged" else 1 - similarity
        return scores <= color.unchanged_above

    def _build_classifier(self, channels: int) -> nn.Module:
        class_count = self.identity_count
        if self.config.color.classify_fakes:
            class_count = int(self.class_labels.max()) + 1
        output = nn.Linear(_HEAD_DIM, class_count, bias=False)
        nn.init.normal_(output.weight, std=1e-3)
        hidden = nn.Linear(channels, _HEAD_DIM, bias=False), nn.BatchNorm1d(_HEAD_DIM)
        return nn.Sequential(*hidden, nn.Dropout(self.config.color.dropout), output)
