"""The interface between a training method and the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from greyreid.core.config.registry import get_network_name
from greyreid.core.config.schema import Config, OptimizerConfig, flatten_settings
from greyreid.core.data.loading.pillow import Size
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.sampler import (
    BatchSpec,
    PKSampler,
    make_step_generator,
    sample_augmentation,
)
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.methods.optimizers import freeze_early_layers
from greyreid.core.models.backbones.backbone import find_backbones
from greyreid.core.models.network import Network, SerializableModule
from greyreid.core.models.storage import StoredModel, find_state_dict_mismatch
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

# Maps N paths to L2-normalised features [N, D].
EmbedFunction = Callable[[Sequence[str] | np.ndarray], np.ndarray]
RoundState = dict[str, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """The inputs of one step, on the device. Of the global batch's N images, this rank holds n.

    Attributes:
        views: The augmented and normalised images: one [n, 3, H, W] tensor per stream.
        labels: The labels from `Method.plan`, for the global batch.
        images: The decoded images before augmentation, uint8 [n, H, W, 3].
        augmentation: The parameters that produced `views` from `images`, int32 [n, 11].
        step: The step, counted from 0.
        cameras: Each image's index in `Method.camera_names`, int64 [n]; -1 if its camera is
            unknown. The training loop always sets it.
    """

    views: list[Tensor]
    labels: dict[str, Tensor]
    images: Tensor
    augmentation: Tensor
    step: int = 0
    cameras: Tensor | None = None


@dataclass(frozen=True)
class Phase:
    """A set of modules that one optimiser trains on the sum of named losses.

    At each step, the phases that are due run in order on the same batch. While one runs, the
    parameters that only other phases train are frozen, and their modules may still be called.

    Attributes:
        name: A unique name, which prefixes the phase's tensors in checkpoints.
        modules: The modules to train, by name. Several phases may list the same module if
            `cluster.zero_stage` is 0; each then has separate optimiser state for it. A parameter
            that gets no gradient is skipped on one rank, but gets a zero gradient, and thus weight
            decay, on several ranks or under ZeRO.
        losses: Maps a `Batch` to scalar losses by name. Gradients are averaged over ranks, so each
            loss must be a mean, over either this rank's shard or the global batch. An entry whose
            name starts with `share/` is only logged.
        every: The phase runs on every `every`-th step of `steps`.
        optimizer: The phase's optimiser settings: an `OptimizerConfig`, or a mapping that overrides
            keys of the run's `optimizer` section, such as `{"lr": 1e-3}`. Defaults to that section.
        steps: The consecutive steps, counted from 0, in which the phase is active. Its warm-up and
            schedule span the part of this range that lies within the run. Defaults to all steps.
    """

    name: str
    modules: dict[str, nn.Module]
    losses: Callable[[Batch], dict[str, Tensor]]
    every: int = 1
    optimizer: OptimizerConfig | Mapping[str, Any] | None = None
    steps: range | None = None


def select_losses[T](loss_dict: dict[str, T]) -> list[T]:
    """Return the values of `loss_dict` that are optimised: all but the `share/` metrics."""
    return [value for name, value in loss_dict.items() if not name.startswith("share/")]


class Method:
    """Base class of training methods. A subclass's constructor sets `network` and `phases`.

    Args:
        config: The run's settings, an instance of `settings`.
        train: The training images and their labels.
        device: This rank's device.
        fresh: False if a checkpoint will replace all weights, so that none need initialising.

    Attributes:
        settings: `Config`, or a subclass that adds the method's sections.
        needs_identities: Whether the training data must have identity labels.
        max_zero_stage: The highest `cluster.zero_stage` that the method supports.
        replayable: Whether a step may be captured as a CUDA graph. The losses must then launch the
            same kernels at every step of a round, read nothing back from the GPU, and ignore
            `batch.step`. It is not inherited: each subclass must set it again.
        network: The module that is saved as the run's model.
        phases: The phases, in the order in which they run within a step.
        steps_per_round: The number of steps between calls of `start_round`; 0 disables rounds.
        round: The arrays that `start_round` returned for the current round.
        extra_images: Images besides `train` that batches may contain, by the name of their setting.
            They are validated and recorded like the training images. Set them in the constructor.
    """

    settings: ClassVar[type[Config]] = Config
    needs_identities: ClassVar[bool] = True
    max_zero_stage: ClassVar[int] = 3
    replayable: ClassVar[bool] = False

    network: SerializableModule
    phases: list[Phase]
    steps_per_round = 0

    @classmethod
    def load_inherited_provenance(cls, config: Config) -> Provenance:
        """Return the provenance of the models that `config` starts from or learns from."""
        models = config.get_model_paths().values()
        return Provenance.union(
            StoredModel.from_directory(model).load_provenance() for model in models
        )

    @classmethod
    def add_labels(
        cls, config: Any, sources: list[DataSet]
    ) -> tuple[list[ImageTable], dict[str, str]]:
        """Attach any further labels that the method needs, before it is constructed.

        Args:
            config: The run's settings.
            sources: The run's datasets.

        Returns:
            The training table of each of `sources`, and metadata for the run record.
        """
        return [source.train for source in sources], {}

    def __init__(
        self, config: Config, train: ImageTable, device: torch.device, fresh: bool
    ) -> None:
        self.config, self.train, self.device = config, train, device
        self.initialize_weights = fresh
        self.sampler = PKSampler(train, config.batch, config.seed)
        self.identity_count = len(self.sampler.rows)
        self.round: RoundState = {}
        self.extra_images: dict[str, ImageTable] = {}

    @cached_property
    def image_table(self) -> ImageTable:
        """The rows that batch indices refer to: `train`, followed by each of `extra_images`."""
        return ImageTable.concat_rows([self.train, *self.extra_images.values()])

    @cached_property
    def camera_names(self) -> list[str]:
        """The sorted names of the cameras in `train`. `Batch.cameras` indexes this list."""
        return sorted(set(self.train.cameras) - {""})

    @property
    def batch_sizes(self) -> dict[str, tuple[int, int]]:
        """Each batch part's (identities, images per identity), keyed by the setting for it."""
        return {"batch.identities": (self.config.batch.identities, self.config.batch.instances)}

    def get_input_size(self, step: int) -> Size:
        """Return the input (height, width) at `step`.

        It is `data.early_size` for the first `data.early_share` of `train.steps`, then `data.size`.
        """
        data = self.config.data
        is_early = step < round(data.early_share * self.config.train.steps)
        return data.initial_size if is_early else data.size

    def plan(self, step: int) -> BatchSpec:
        """Specify the global batch of a step.

        The result may depend only on the seed, `step` and `round`: every rank computes it, several
        steps in advance, and a resumed run computes it again.

        Args:
            step: The step, counted from 0.

        Returns:
            The images, their augmentation parameters and their labels. By default these are P
            identities × K images, with the label `identity`.
        """
        rows = self.sampler(step).ravel()
        rng = make_step_generator(self.config.seed, step)
        augmentation = sample_augmentation(
            rng, len(rows), self.get_input_size(step), self.config.augment
        )
        labels = {"identity": self.sampler.identities[rows]}
        return BatchSpec.from_indices(self.train, rows, augmentation, labels)

    def start_round(self, step: int, embed: EmbedFunction) -> RoundState:
        """Compute the state of the next round, such as pseudo-labels, with the current model.

        Args:
            step: The round's first step, counted from 0.
            embed: Maps N paths to L2-normalised features [N, D]. It is a collective operation, so
                every rank must call it with the same arguments.

        Returns:
            Numeric arrays by name. Those of rank 0 are checkpointed and passed to `enter_round`.
        """
        raise NotImplementedError

    def enter_round(self, state: RoundState) -> None:
        """Apply a round's state, at the start of the round and when a run resumes within it.

        Args:
            state: The result of `start_round`. An array named `identity` relabels the rows of
                `train`; a negative label excludes its row from sampling.
        """
        self.round = state
        if "identity" in state:
            batch, seed = self.config.batch, self.config.seed
            self.sampler = PKSampler(self.train, batch, seed, state["identity"])

    def render_preview(self, network: Any) -> Image.Image | None:
        """Render a preview, which is saved in `RUN/pictures/` at each evaluation.

        Args:
            network: A frozen copy of the current network.

        Returns:
            The image, or None to save nothing.
        """
        return None

    def build[N: Network](self, network_class: type[N]) -> N:
        """Construct a network from the `model` settings, with its initial weights.

        Args:
            network_class: A subclass of `Network`.

        Returns:
            The network, initialised from `model.init` or else `model.pretrained`, with the layers
            that `optimizer.freeze` selects frozen.

        Raises:
            UserError: If the backbone rejects the input size, or `model.init` is incompatible.
        """
        model = self.config.model
        is_new = self.initialize_weights and not model.init
        try:
            network = network_class(model, self.config.data.size, is_new and model.pretrained)
        except UserError:  # the settings may have been copied from a model of another class
            if model.init and self.initialize_weights:
                reason = _describe_class_mismatch(
                    StoredModel.from_directory(model.init), network_class
                )
                if reason:
                    raise self._make_init_error(reason) from None
            raise
        for backbone in find_backbones(network):
            if is_new:
                backbone.validate_input_size()
            if (first_size := self.config.data.initial_size) != backbone.size:
                backbone.enable_input_size(first_size)
            freeze_early_layers(backbone, self.config)
        return self.load_initial_weights(network)

    def load_initial_weights[M: SerializableModule](self, network: M) -> M:
        """Load the weights of `model.init`, if it is set and the run is new, and return `network`.

        Raises:
            UserError: If the stored model has another architecture.
        """
        if self.config.model.init and self.initialize_weights:
            stored = StoredModel.from_directory(self.config.model.init)
            weights = stored.load_weights()
            if tensor_name := find_state_dict_mismatch(network, weights):
                raise self._make_init_error(_describe_mismatch(stored, network, tensor_name))
            network.load_state_dict(weights)
            if stored.is_adapted:
                logger.info("Training starts from model.init without its site projection.")
        return network

    def _make_init_error(self, reason: str) -> UserError:
        return UserError(f"model.init={self.config.model.init} does not fit this run: {reason}")


def _describe_class_mismatch(stored: StoredModel, network_class: type[SerializableModule]) -> str:
    """Return why `stored` is not a `network_class`, or an empty string if it is one."""
    if stored.network == "imported":
        return "an imported graph cannot be trained; train `distill` with it as the teacher first"
    if stored.network != get_network_name(network_class):
        return f"its network is {stored.network}, which this method does not train"
    return ""


def _describe_mismatch(stored: StoredModel, network: SerializableModule, tensor_name: str) -> str:
    """Return the settings in which `stored` differs from `network`, or else name the tensor."""
    if reason := _describe_class_mismatch(stored, type(network)):
        return reason
    section = "model" if isinstance(network, Network) else stored.network
    stored_settings, run_settings = (
        flatten_settings({section: spec, "data": {"size": list(size)}})
        for spec, size in [
            (stored.config["spec"], stored.size),
            (network.spec.model_dump(mode="json"), network.size),
        ]
    )
    differences = [
        f"{key}={stored_settings[key]}, not {value}"
        for key, value in run_settings.items()
        if stored_settings.get(key, value) != value
    ]
    if differences:
        return f"it has {'; '.join(differences)}"
    return f"its tensor {tensor_name} differs"
