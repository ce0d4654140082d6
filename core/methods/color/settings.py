"""Settings, migrations and registry entries of Color-Sensitive Re-ID and CTGAN."""

from typing import Literal

from pydantic import Field

from greyreid.core.config.migrations import Migration
from greyreid.core.config.registry import MethodEntry, NetworkEntry
from greyreid.core.config.schema import (
    Architecture,
    Config,
    DataConfig,
    Location,
    NonNegativeFloat,
    PositiveInt,
    ProperFraction,
    Section,
)
from greyreid.core.runtime.errors import UserError


class ColorDataConfig(DataConfig):
    """The shared datasettings, with clothing colour labels."""

    attributes: Location | None = Field(
        default=None,
        description="Clothing colour labels: Lin et al.'s `.mat` file for Market-1501 or Duke, or "
        "a CSV with `identity`, `upper_color` and `lower_color`. `null` uses those columns of the "
        "data's table, else `colors.csv` in its directory, else an estimate from the images.",
    )


class FakeDataConfig(ColorDataConfig):
    """The shared datasettings, with clothing colour labels and generated images."""

    fakes: Location | None = Field(
        default=None,
        description=(
            "The recoloured images (fakes): the output directory of `greyreid recolor`. Required "
            "unless `color.stage=baseline`. Fakes of held-out identities are not trained on."
        ),
    )


class ColorSection(Section):
    """Color-Sensitive Re-ID, which trains on real images and on recoloured ones (fakes)."""

    stage: Literal["baseline", "real+fake", "full"] = Field(
        default="full",
        description="Which losses apply. `baseline` is cross-entropy and triplets on real images. "
        "`real+fake` adds triplets that mix real images and fakes. `full` adds the colour loss, "
        "which separates the outfits of one identity.",
    )
    fake_identities: PositiveInt = Field(
        default=4,
        description="Number of the batch's identities that get fakes. The defaults of the three "
        "`color.fake_*` counts give the paper's 4 × 7 × 4 = 112 fakes per step.",
    )
    fake_colors: int = Field(
        default=7,
        ge=1,
        le=1024,
        description="Number of outfits (pairs of upper and lower colours) per such identity.",
    )
    fake_instances: int = Field(default=4, ge=2, le=1024, description="Number of fakes per outfit.")
    fakes_show: Literal["owners", "new-people"] = Field(
        default="owners",
        description="The identity label of a fake. `owners`, as in the paper, keeps the source "
        "image's identity. `new-people` makes each outfit a new identity, except in the colour "
        "loss. With 32 training identities, `new-people` and `color.classify_fakes=true` gained "
        "5 mAP over the baseline, so `color-sensitive-cpu` sets both.",
    )
    classify_fakes: bool = Field(
        default=False,
        description="Include fakes in the cross-entropy loss. The paper does not. With "
        "`color.fakes_show=owners` it cost 6 mAP at a small scale.",
    )
    drop: Literal["unchanged", "distant"] = Field(
        default="unchanged",
        description="Which stripes of a negative pair the colour loss drops. `unchanged` drops "
        "those whose cosine similarity exceeds `color.unchanged_above`, since stripes that were "
        "not recoloured are the similar ones. `distant` applies the threshold to the cosine "
        "distance, as the paper literally states. The metric `share/color_pairs` is the fraction "
        "of pairs that remain.",
    )
    unchanged_above: float = Field(
        default=0.6,
        ge=-1,
        le=1,
        description="The threshold of `color.drop`. The default is the paper's.",
    )
    dropout: ProperFraction = Field(
        default=0.5, description="Dropout probability in each stripe's classifier."
    )


class ColorSensitiveConfig(Config):
    """The settings of `method=color-sensitive`."""

    unused = (
        "model.head",
        "model.widths",
        "model.fusion",
        "loss.triplet_on",
        "loss.branch_losses",
        "loss.global_loss",
    )
    file_keys = ("data.attributes", "data.fakes")

    data: FakeDataConfig = FakeDataConfig()
    color: ColorSection = ColorSection()

    def check_complete(self) -> None:
        super().check_complete()
        if self.color.stage != "baseline" and not self.data.fakes:
            raise UserError(
                f"color.stage={self.color.stage} needs fakes; set data.fakes to the output of "
                "`greyreid recolor`, or color.stage=baseline"
            )


class GeneratorArchitecture(Section):
    """The settings that define the structure of CTGAN's generator. Its model stores them."""

    migration_section = "ctgan"

    garments: Literal["upper", "lower", "both"] = Field(
        default="both",
        description="The garments to recolour. With `both`, a third of each batch's identities "
        "keep their upper colour, and a third their lower colour.",
    )
    channels: int = Field(
        default=64,
        ge=4,
        le=512,
        description="Base number of channels of the generator and the discriminator.",
    )
    blocks: int = Field(
        default=6, ge=0, le=32, description="Depth of the generator, in residual blocks."
    )


class CtganSection(GeneratorArchitecture):
    """CTGAN recolours clothing. `translator` is its generator, and `critic` its discriminator."""

    translator: Literal["dyer", "painter"] = Field(
        default="dyer",
        description="The generator. `dyer` segments each garment and shifts its mean colour, "
        "which preserves folds, prints and outlines. `painter` is StarGAN's generator with a "
        "learned mask; at a small size it erases patterns.",
    )
    reid_model: Location | None = Field(
        default=None,
        description="Any trained Re-ID model, which is frozen for the identity consistency loss. "
        "Required unless `ctgan.identity_weight=0`.",
    )
    critic_layers: int = Field(
        default=5,
        ge=1,
        le=8,
        description="Number of downsampling layers of the patch discriminator.",
    )
    critic_steps: PositiveInt = Field(
        default=5, description="Number of discriminator updates per generator update."
    )
    penalty_weight: NonNegativeFloat = Field(
        default=10,
        description="Weight of the discriminator's gradient penalty. The adversarial loss has "
        "weight 1.",
    )
    color_weight: NonNegativeFloat = Field(
        default=1,
        description=(
            "Weight of the cross-entropy of the discriminator's colour classifier: on real images "
            "for the discriminator, and on fakes for the generator. 10 made lower garments' "
            "colours more accurate, but moved the garment masks twice as far from their untrained "
            "values."
        ),
    )
    cycle_weight: NonNegativeFloat = Field(
        default=10,
        description="Weight of the L1 distance between an image and its fake translated back.",
    )
    identity_weight: NonNegativeFloat = Field(
        default=1,
        description=(
            "Weight of the identity consistency loss: the cosine distance, under "
            "`ctgan.reid_model`, between two fakes of one identity in one colour. 0 gives the "
            'ablation that the paper names "CTGAN-".'
        ),
    )
    guide_weight: NonNegativeFloat = Field(
        default=30,
        description=(
            "For `dyer` only, and not in the paper: the weight of the squared distance between its "
            "masks and the untrained masks. Without it, leaving the image unchanged would satisfy "
            "the adversarial and cycle losses."
        ),
    )


class CtganConfig(Config):
    """The settings of `method=ctgan`. `cluster.zero_stage` is at most 2."""

    # `model.backbone` is accepted, so that one list of overrides serves CTGAN and the Re-ID runs.
    unused = (
        "loss",
        "data.early_size",
        "data.early_share",
        "optimizer.freeze",
        "optimizer.layer_decay",
        "optimizer.norm_lr",
        *(f"model.{name}" for name in Architecture.model_fields if name != "backbone"),
    )
    model_keys = (*Config.model_keys, "ctgan.reid_model")
    file_keys = ("data.attributes",)

    data: ColorDataConfig = ColorDataConfig()
    ctgan: CtganSection = CtganSection()

    def check_complete(self) -> None:
        super().check_complete()
        if isinstance(self.model.pretrained, str):
            raise UserError("method=ctgan does not use model.pretrained; remove that setting")
        if self.ctgan.identity_weight and not self.ctgan.reid_model:
            raise UserError(
                "set ctgan.reid_model to a trained Re-ID model, or ctgan.identity_weight=0"
            )

    def check_sweepable(self) -> None:
        raise UserError(
            "method=ctgan has no mAP to compare; sweep the Re-ID model that trains on its fakes"
        )


METHODS = {
    "color-sensitive": MethodEntry(f"{__package__}.sensitive:ColorSensitive", ColorSensitiveConfig),
    "ctgan": MethodEntry(f"{__package__}.ctgan:CTGAN", CtganConfig),
}
NETWORKS = {
    "stripes": NetworkEntry(
        f"{__package__}.stripes:StripeNetwork",
        finetuning={"method": "color-sensitive", "color.stage": "baseline"},
    ),
    "dyer": NetworkEntry(f"{__package__}.color_shift:ColorShiftGenerator", finetuning=None),
    "translator": NetworkEntry(f"{__package__}.stargan:StarGanGenerator", finetuning=None),
}
MIGRATIONS = (
    Migration(
        "0.1.0",
        added={
            "data.attributes": None,
            "data.fakes": None,
            "color.stage": "full",
            "color.fake_identities": 4,
            "color.fake_colors": 7,
            "color.fake_instances": 4,
            "color.unchanged_above": 0.6,
            "color.dropout": 0.5,
            "ctgan.garments": "both",
            "ctgan.channels": 64,
            "ctgan.blocks": 6,
            "ctgan.reid_model": None,
            "ctgan.critic_layers": 5,
            "ctgan.critic_steps": 5,
            "ctgan.penalty_weight": 10.0,
            "ctgan.color_weight": 1.0,
            "ctgan.cycle_weight": 10.0,
            "ctgan.identity_weight": 1.0,
        },
    ),
    Migration(
        "0.3.0",
        added={
            "color.fakes_show": "owners",
            "color.classify_fakes": False,
            "color.drop": "unchanged",
            "ctgan.translator": "painter",
            "ctgan.guide_weight": 30.0,
        },
    ),
    Migration("0.4.0", changed_defaults={"ctgan.translator": "dyer"}),
)
