"""The typed settings of a run. The defaults equal the `greyreid` recipe.

The settings reference is generated from each field's `description`. Adding a setting or changing
a default requires an entry in `migrations.py`.
"""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from greyreid.core.config.secrets import strip_secrets
from greyreid.core.runtime.errors import UserError

MAX_BATCH_SIZE = 65_536
MAX_DEPTH = 32  # of nested settings, and of a chain of `base` recipes
MODEL_PLACEHOLDER = "MODEL"  # a recipe's `model.init`, until the user overrides it

PositiveInt = Annotated[int, Field(ge=1, lt=2**63)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
ImageDimension = Annotated[int, Field(ge=16, le=2048)]
EmbeddingDimension = Annotated[int, Field(ge=1, le=16_384)]
StandardDeviation = Annotated[float, Field(ge=1e-6)]
ChannelValues = tuple[float, float, float]


def _make_absolute(path: str) -> str:
    """Make `path` absolute, so that a run's config.yaml is valid in any working directory."""
    if not path or "\0" in path:
        raise ValueError(f"expected a path, not {path!r:.80}")
    return os.path.abspath(os.path.expanduser(path))


Location = Annotated[str, AfterValidator(_make_absolute)]


def validate_image_size(size: Any) -> tuple[int, int]:
    """Return `size` as (height, width) in pixels, or raise `UserError` if it is out of range."""
    try:
        return TypeAdapter(tuple[ImageDimension, ImageDimension]).validate_python(size)
    except ValidationError as error:
        raise UserError(
            f"size={size!r:.80} must be a height and a width: {error.errors()[0]['msg']}"
        ) from None


class Section(BaseModel):
    """An immutable, validated group of settings. An unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    # For a class that models store as their `spec`: the section whose migrations apply to it.
    migration_section: ClassVar[str | None] = None


class DataConfig(Section):
    """Input size, data splits and image decoding."""

    size: tuple[ImageDimension, ImageDimension] = Field(
        default=(384, 128),
        description="Input height and width in pixels. Crops are stretched to this size, which "
        "the trained model keeps. The default is the GreyReID paper's.",
    )
    early_size: tuple[ImageDimension, ImageDimension] | None = Field(
        default=None,
        description="Input height and width in pixels for the first `data.early_share` of the "
        "steps. Ignored unless its area is smaller than that of `data.size`. At equal compute, "
        "starting small gained up to 1 mAP for DINOv2-S, so `greyreid-cpu` and `greyreid-vit` "
        "set it.",
    )
    early_share: ProperFraction = Field(
        default=0.75, description="Fraction of `train.steps` that use `data.early_size`."
    )
    val_fraction: ProperFraction = Field(
        default=0,
        description=(
            "Fraction of the training identities held out for validation, which learning curves, "
            "sweeps and threshold calibration use. A sweep uses 0.1 in place of 0."
        ),
    )
    test_fraction: ProperFraction = Field(
        default=0.2,
        description="Fraction of the identities held out for testing, if the dataset defines no "
        "splits. Each test identity has one query per camera.",
    )
    split_seed: int = Field(
        default=0,
        description="Seed that selects the validation and test identities. It is separate from "
        "`seed`, so runs with different seeds are scored on the same identities.",
    )
    use_test: bool = Field(
        default=True,
        description="Score the test split after training. With `false`, the test identities are "
        "neither scored nor trained on.",
    )
    max_per_track: PositiveInt | None = Field(
        default=None,
        description="Maximum number of training images per track, evenly spaced, so that long "
        "tracks do not dominate the batches. `null` keeps every image.",
    )
    decoder: Literal["auto", "dali", "pillow"] = Field(
        default="auto",
        description="Image decoder for training. `auto` uses DALI if it is installed, and Pillow "
        "otherwise or for a file that DALI cannot read. With `dali`, such a file is an error.",
    )

    @property
    def initial_size(self) -> tuple[int, int]:
        """The input (height, width) at step 0: `early_size` if it is smaller than `size`."""
        if self.early_size and math.prod(self.early_size) < math.prod(self.size):
            return self.early_size
        return self.size


class BatchConfig(Section):
    """The global batch of P identities × K images, which is the same for any number of ranks."""

    identities: int = Field(
        default=32, ge=2, description="P: the number of identities in the global batch."
    )
    instances: int = Field(
        default=4,
        ge=2,
        description="K: the number of images per identity. The default is the GreyReID paper's. "
        "In short runs, 32 × 2 gained 5.4 mAP over 16 × 4, so most other recipes use 2.",
    )
    across_cameras: bool = Field(
        default=False,
        description="Sample an identity's K images from different cameras where possible. With "
        "one camera or no camera labels, sample from different tracks.",
    )
    shrink: bool = Field(
        default=False,
        description="If the data has fewer than P identities, put all of them in every batch "
        "instead of raising an error. The papers' recipes leave it off.",
    )

    @property
    def size(self) -> int:
        """The number of images in the global batch."""
        return self.identities * self.instances

    @model_validator(mode="after")
    def _validate_batch_size(self) -> Self:
        if self.size > MAX_BATCH_SIZE:
            raise ValueError(
                f"identities × instances is {self.size:,} images, above the limit of "
                f"{MAX_BATCH_SIZE:,}; reduce batch.identities or batch.instances"
            )
        return self


class AugmentConfig(Section):
    """Random augmentation of the training images. All streams get the same transform."""

    flip: Probability = Field(
        default=0.5, description="Probability of a horizontal flip, per image."
    )
    shift: float = Field(
        default=0,
        ge=0,
        le=0.5,
        description="Maximum random translation along each axis, as a fraction of the image width.",
    )
    erase: Probability = Field(
        default=0.5,
        description="Probability of random erasing, per image. The rectangle covers 2% to 40% of "
        "the area. Erasing and shifting reduce overfitting in long runs, but cost 1 to 2 mAP in "
        "short ones, so `greyreid-cpu` and `greyreid-small` disable them.",
    )
    grey: Probability = Field(
        default=0, description="Probability of conversion to greyscale, per image."
    )
    jitter: ProperFraction = Field(
        default=0,
        description="Maximum relative change in brightness. Each colour channel also varies by up "
        "to a third of this. With `augment.grey=0.1`, it gained about 2 mAP on an unseen site.",
    )


class Architecture(Section):
    """The settings that define a network's structure. A stored model holds them as its `spec`."""

    migration_section = "model"

    backbone: str = Field(
        default="resnet50.tv_in1k",
        description="Name of a timm model, or `alexnet`. The default is the papers' ImageNet "
        "ResNet-50.",
    )
    last_stride: int = Field(
        default=1,
        ge=1,
        le=2,
        description="Stride of the last stage of a convolutional backbone. 1 gives the GreyReID "
        "paper's 24×8 feature map at 384×128.",
    )
    class_token: bool = Field(
        default=False,
        description="Add a transformer's class token to each of its patch tokens. It did not "
        "improve DINOv2-S.",
    )
    drop_path: ProperFraction = Field(
        default=0,
        description="Stochastic depth: the probability of skipping the last block in training. "
        "Earlier blocks have lower probabilities. 0.1 cost 8 mAP in a short run of DINOv2-S.",
    )
    mean: ChannelValues | None = Field(
        default=None,
        description="Per-channel mean for input normalisation, for pixel values from 0 to 1. "
        "`null` uses the backbone's.",
    )
    std: tuple[StandardDeviation, StandardDeviation, StandardDeviation] | None = Field(
        default=None,
        description="Per-channel standard deviation for input normalisation. `null` uses the "
        "backbone's.",
    )
    streams: tuple[Literal["rgb", "grey", "hsv"], ...] = Field(
        default=("rgb", "grey"),
        min_length=1,
        max_length=2,
        description="The colour space of each backbone's input: one or two of `rgb`, `grey` and "
        "`hsv`. The default is the GreyReID paper's. At equal compute a grey stream lowered the "
        "mAP of DINOv2-S, so the transformer recipes use `[rgb]`.",
    )
    grey_weights: ChannelValues = Field(
        default=(0.299, 0.587, 0.114),
        description="Weights of R, G and B in the conversion to greyscale, which precedes "
        "normalisation.",
    )
    shared_backbone: bool = Field(
        default=False, description="Use one set of backbone weights for both streams."
    )
    head: Literal["joint", "stripes"] = Field(
        default="joint",
        description="`joint` is the GreyReID paper's head: each stream pools its entire feature "
        "map, and two streams add a joint branch. With `stripes`, each stream pools "
        "`model.parts` horizontal stripes.",
    )
    widths: tuple[EmbeddingDimension, ...] = Field(
        default=(512, 256, 512),
        description=(
            "Embedding dimension of each stream's branch, then of the joint branch. `[]` omits the "
            "linear layers, so the pooled features are the embedding."
        ),
    )
    parts: int = Field(
        default=2,
        ge=1,
        le=64,
        description=(
            "Number of horizontal stripes that are pooled separately: in each stream with "
            "`model.head=stripes`, and in the joint branch with `joint`. 3 stripes did not improve "
            "on 2 for DINOv2-S."
        ),
    )
    fusion: Literal["sum", "product", "concat", "concat-se", "adaptive"] = Field(
        default="sum",
        description="How the joint branch combines the two feature maps. `sum` is the GreyReID "
        "paper's choice; the others are the alternatives in its table 14.",
    )
    pooling: Literal["mean", "gem"] = Field(
        default="mean",
        description="Spatial pooling: `mean`, or `gem`, the generalised mean with power 3.",
    )
    flip_average: bool = Field(
        default=False,
        description="At inference, exports included, average the features of each image and its "
        "horizontal flip. It doubles the cost, and gained 2 to 3 mAP for a ResNet-18.",
    )


class ModelConfig(Architecture):
    """The network's architecture and initial weights."""

    pretrained: bool | Location = Field(
        default=True,
        union_mode="left_to_right",
        description="Initial backbone weights: `true` downloads them, `false` initialises them "
        "randomly, and a path loads a file of that backbone's weights.",
    )
    init: Literal["MODEL"] | Location | None = Field(
        default=None,
        union_mode="left_to_right",
        description=(
            "A trained model to start from: a run directory or a model directory. A recipe that "
            "sets no `model.backbone` also takes that model's architecture. In a recipe, `MODEL` "
            "is a placeholder that you must override."
        ),
    )
    trust_code: bool = Field(
        default=False,
        description="Allow a model that the run loads, such as a teacher, to import its custom "
        "network class. Equivalent to `--trust-code`.",
    )

    @property
    def is_pretrained(self) -> bool:
        """Whether the run starts from trained weights instead of random ones."""
        return bool(self.pretrained or self.init)


class LossConfig(Section):
    """The loss of each branch: cross-entropy + λ · batch-hard triplet."""

    cross_entropy_weight: NonNegativeFloat = Field(
        default=1, description="Weight of the identity cross-entropy loss."
    )
    triplet_weight: NonNegativeFloat = Field(
        default=1, description="λ: the weight of the batch-hard triplet loss."
    )
    margin: NonNegativeFloat | dict[str, NonNegativeFloat] | tuple[NonNegativeFloat, ...] = Field(
        default=0.3,
        description="Triplet margin: one number, a list with one per branch, or a value for a "
        "named branch, as in `loss.margin.grey=0.2`. The default is the GreyReID paper's.",
    )
    triplet_on: Literal["unit", "bn", "fc"] = Field(
        default="unit",
        description="Input of the triplet loss: the L2-normalised BatchNorm output (`unit`), the "
        "BatchNorm output (`bn`), or the BatchNorm input (`fc`). On unnormalised features the "
        "triplet loss dominates the cross-entropy early in training.",
    )
    label_smoothing: ProperFraction = Field(
        default=0, description="Label smoothing of the cross-entropy loss."
    )
    branch_losses: bool = Field(
        default=True,
        description="Apply the cross-entropy and triplet losses to each branch separately.",
    )
    global_loss: bool = Field(
        default=True,
        description="Apply the losses to the concatenation of all branches, named `global`.",
    )

    def get_margins(self, branches: list[str]) -> list[float]:
        """Return the triplet margin of each name in `branches`."""
        if isinstance(self.margin, dict):
            branch_margins = dict(self.margin)
            default_margin = branch_margins.pop("default", None)
            is_complete = default_margin is not None or len(branch_margins) == len(branches)
            if is_complete and set(branch_margins) <= set(branches):
                return [branch_margins.get(branch, default_margin or 0) for branch in branches]
        elif not isinstance(self.margin, tuple):
            return [self.margin] * len(branches)
        elif len(self.margin) == len(branches):
            return list(self.margin)
        raise UserError(
            f"loss.margin={self.margin} does not match the branches; set one number, or one for "
            f"each of {', '.join(branches)}"
        )


class OptimizerConfig(Section):
    """The optimiser and its learning-rate schedule."""

    name: Literal["sgd", "adamw"] = Field(
        default="sgd",
        description="The optimiser. The GreyReID paper uses SGD. AdamW gained 3.6 mAP in a short "
        "run of a ResNet-18, so the shorter recipes use it.",
    )
    lr: NonNegativeFloat = Field(default=0.01, description="Peak learning rate of the backbones.")
    head_lr: NonNegativeFloat | None = Field(
        default=None,
        description="Peak learning rate of all parameters outside the backbones. `null` uses "
        "`optimizer.lr`.",
    )
    norm_lr: NonNegativeFloat | None = Field(
        default=None,
        description="Peak learning rate of the backbones' normalisation parameters and biases. "
        "`null` uses the rate of their block.",
    )
    layer_decay: float = Field(
        default=1,
        gt=0,
        le=1,
        description="Layer-wise decay: each backbone block's learning rate is this factor times "
        "the next block's. Ignored for randomly initialised weights. For DINOv2-S, 0.8 gained "
        "3 mAP over a single rate.",
    )
    freeze: Probability = Field(
        default=0,
        description="Fraction of a backbone's blocks that are frozen, counted from the input. "
        "Ignored for randomly initialised weights. At equal compute, freezing 4 of DINOv2-S's 12 "
        "blocks cost 2 mAP in a long run.",
    )
    momentum: ProperFraction = Field(default=0.9, description="Momentum of SGD, or β₁ of AdamW.")
    nesterov: bool = Field(default=False, description="Use Nesterov momentum with SGD.")
    weight_decay: NonNegativeFloat = Field(
        default=5e-4, description="Weight decay: an L2 penalty with SGD, decoupled with AdamW."
    )
    decay_norms: bool = Field(
        default=True,
        description="Also apply weight decay to normalisation parameters, biases and position "
        "embeddings.",
    )
    schedule: Literal["steps", "cosine", "linear"] = Field(
        default="steps",
        description="Learning-rate schedule. `steps` divides the rate by 10 at each of "
        "`optimizer.milestones`; `linear` and `cosine` decay it to 0. In a short run, `linear` "
        "gained 1.3 mAP over `cosine`.",
    )
    milestones: tuple[Probability, ...] = Field(
        default=(1 / 3, 2 / 3),
        description="When the `steps` schedule lowers the rate, as fractions of `train.steps`. "
        "The default is the GreyReID paper's epochs 100 and 200 of 300.",
    )
    warmup: ProperFraction = Field(
        default=0, description="Length of the linear warm-up, as a fraction of `train.steps`."
    )


class TrainConfig(Section):
    """Run length, numeric precision, compilation and intervals."""

    steps: PositiveInt = Field(
        default=30_300,
        description="Number of training steps. The default is the GreyReID paper's 300 epochs, "
        "at Market-1501's 101 steps per epoch.",
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = Field(
        default="auto",
        description="Numeric precision. `auto` is bf16 on a GPU and fp32 on a CPU. `bf16` applies "
        "wherever the hardware supports it natively, which on Intel CPUs requires AMX. `fp16` "
        "requires a GPU. A GPU without bf16 uses fp16 with loss scaling, or fp32 under ZeRO.",
    )
    compile: bool | Literal["auto", "fused", "cuda-graphs"] = Field(
        default="auto",
        description=(
            "How the backbones run. `false` is eager PyTorch, for scoring too. `true` uses "
            "`torch.compile`, on a CPU too. `auto` compiles on a GPU if the run is long enough to "
            "amortise compilation: from about a million images at 384×128. `fused` is `auto` with "
            "greyreid's bf16 kernels for bottleneck ResNets, and at ZeRO stage 0 runs two "
            "backbones concurrently. `cuda-graphs` is `fused`, and at ZeRO stage 0 replays the "
            "entire step as one CUDA graph."
        ),
    )
    log_every: PositiveInt = Field(
        default=50,
        description="Logging interval in steps. Losses are copied from the device only on "
        "logging steps.",
    )
    eval_every: int = Field(
        default=1000,
        ge=0,
        description="Validation interval in steps; 0 disables periodic validation. Validation "
        "requires `data.val_fraction`.",
    )
    checkpoint_every: PositiveInt = Field(default=1000, description="Checkpoint interval in steps.")
    keep_checkpoints: PositiveInt = Field(
        default=2, description="Number of most recent checkpoints to keep."
    )


class ClusterConfig(Section):
    """Distributed training."""

    zero_stage: int = Field(
        default=0,
        ge=0,
        le=3,
        description="DeepSpeed ZeRO stage: 1 shards the optimiser state, 2 also the gradients, "
        "and 3 also the weights. 0 is the fastest, and activations, not weights, dominate the "
        "memory of Re-ID models.",
    )
    sync_batchnorm: bool | None = Field(
        default=None,
        description=(
            "Compute the backbones' BatchNorm statistics over the global batch, so that any number "
            "of ranks gives the same weights, at the cost of two collective operations per layer. "
            "`null` enables it below 32 images per rank: at 16, per-rank statistics cost about 1.5 "
            "mAP."
        ),
    )
    timeout: float = Field(
        default=600,
        ge=1,
        description="Seconds to wait for an unresponsive rank before exiting with code 4. It must "
        "exceed the longest step and the time to write a checkpoint.",
    )


class TrackingConfig(Section):
    """Experiment tracking with MLflow."""

    enabled: bool = Field(
        default=True,
        description="Send the settings, metrics, test scores and library versions to MLflow.",
    )
    uri: str | None = Field(
        default=None,
        description="MLflow tracking URI. `null` uses `MLFLOW_TRACKING_URI`, or else `mlflow.db` "
        "beside the run directory. Settings are stored with the run, so a URI with credentials "
        "or a query string is accepted only from the environment variable.",
    )
    experiment: str = Field(
        default="greyreid",
        min_length=1,
        max_length=256,
        description="Name of the MLflow experiment.",
    )
    parent: str | None = Field(
        default=None,
        description="A sweep's directory. In MLflow, this run is nested under that sweep's run.",
    )
    pictures: bool = Field(
        default=False,
        description="Also upload the preview images in `RUN/pictures`. Off by default because "
        "they show people.",
    )

    @field_validator("uri")
    @classmethod
    def _reject_credentials(cls, uri: str | None) -> str | None:
        if uri and strip_secrets(uri) != uri:
            raise ValueError(
                "this URI may contain a password or a token, which would be stored with the run; "
                "pass it in MLFLOW_TRACKING_URI instead"
            )
        return uri


class Config(Section):
    """The shared settings. `method=greyreid` uses only these; other methods add a section.

    Attributes:
        unused: Shared keys or sections that the method never reads. For a built-in method,
            changing one is an error.
        model_keys: Settings that name stored models, or lists of them, to learn from. The run
            inherits their provenance.
        file_keys: Settings that name other input files. Resuming compares their contents, not
            their paths.
    """

    unused: ClassVar[tuple[str, ...]] = ()
    model_keys: ClassVar[tuple[str, ...]] = ("model.init",)
    file_keys: ClassVar[tuple[str, ...]] = ()

    method: str = Field(
        default="greyreid",
        description="The training method: a built-in method's name, or a `Method` subclass as "
        "`package.module:Class`.",
    )
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**63,
        description="Seed of the initial weights, batches, augmentation and dropout.",
    )
    data: DataConfig = DataConfig()
    batch: BatchConfig = BatchConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()
    tracking: TrackingConfig = TrackingConfig()
    options: dict[str, Any] = Field(
        default={},
        description="Untyped settings for a custom method, as `options.NAME=VALUE`. An option "
        "that the method never reads is an error.",
    )

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every setting's JSON value by dotted key, such as `optimizer.lr`."""
        return flatten_settings(self.model_dump(mode="json"))

    def get_model_paths(self) -> dict[str, str]:
        """Return the path in each of `model_keys` that is set. List items are keyed `key[0]`, …"""
        settings = self.to_flat_dict()
        model_paths: dict[str, str] = {}
        for key in self.model_keys:
            value = settings[key]
            if isinstance(value, list):
                model_paths |= {f"{key}[{index}]": path for index, path in enumerate(value)}
            elif value:
                model_paths[key] = value
        return model_paths

    def check_complete(self) -> None:
        """Check that the settings which have no usable default are set.

        A subclass extends this for its required settings. It runs before any data is read.

        Raises:
            UserError: A required setting is missing.
        """
        if self.model.init == MODEL_PLACEHOLDER:
            raise UserError(
                "set model.init to the run to start from, such as model.init=runs/market"
            )

    def check_sweepable(self) -> None:
        """Raise `UserError` if the method's runs have no mAP for a sweep to compare."""


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested dict `tree` by dotted key, each starting with `prefix`."""
    settings: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        leaves = flatten_settings(value, f"{key}.") if isinstance(value, dict) else {key: value}
        if duplicate_keys := leaves.keys() & settings.keys():
            raise UserError(f"{min(duplicate_keys)} is given twice; remove one")
        settings |= leaves
    return settings


def is_within(key: str, parent_keys: Iterable[str]) -> bool:
    """Return whether the dotted `key` equals, or is nested under, one of `parent_keys`."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parent_keys)
