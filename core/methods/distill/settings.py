"""Settings, migrations and registry entry of distillation."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from greyreid.core.config.migrations import Migration
from greyreid.core.config.registry import MethodEntry
from greyreid.core.config.schema import Config, Location, NonNegativeFloat, Probability, Section
from greyreid.core.runtime.errors import UserError


def _wrap_scalar(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class DistillSection(Section):
    """Distillation of one or more teachers. The shared settings define the student."""

    teacher: Annotated[tuple[Location, ...], BeforeValidator(_wrap_scalar)] = Field(
        default=(),
        max_length=16,
        description="Required: a trained model, or a list of up to 16, as `[runs/a,runs/b]`.",
    )
    splice: Probability = Field(
        default=0.5,
        description="Probability that an image's lower part is replaced by that of another "
        "identity in the batch. Splicing, blending and recolouring synthesise identities that the "
        "data lacks; without mixing, a student lost 5 mAP.",
    )
    blend: Probability = Field(
        default=0.2,
        description="Probability that an image is blended with another identity's. A spliced "
        "image is not blended.",
    )
    recolor: Probability = Field(
        default=0.2, description="Probability that an image's colour channels are permuted."
    )
    passes: int = Field(
        default=4,
        ge=1,
        le=1000,
        description=(
            "Number of steps that use each batch of cached teacher features, flipped horizontally "
            "on alternate passes. A teacher needs several times the student's compute."
        ),
    )
    feature_weight: NonNegativeFloat = Field(
        default=10, description="Weight of the cosine distance to the teachers' features."
    )
    similarity_weight: NonNegativeFloat = Field(
        default=1,
        description="Weight of the KL divergence between the teachers' and the student's "
        "similarities within the batch.",
    )
    temperature: float = Field(
        default=0.1, ge=1e-3, description="Softmax temperature of the similarity loss."
    )


class DistillConfig(Config):
    """The settings of `method=distill`. `cluster.zero_stage` is at most 2."""

    unused = ("loss", "data.early_size", "data.early_share")
    model_keys = (*Config.model_keys, "distill.teacher")

    distill: DistillSection = DistillSection()

    def check_complete(self) -> None:
        super().check_complete()
        if not self.distill.teacher:
            raise UserError(
                "set distill.teacher to a trained model, such as distill.teacher=runs/vit, "
                "or to several, as [runs/a,runs/b]"
            )
        if not (self.distill.feature_weight or self.distill.similarity_weight):
            raise UserError(
                "distill.feature_weight=0 and distill.similarity_weight=0 disable every loss; "
                "set one above 0"
            )


METHODS = {"distill": MethodEntry(f"{__package__}.method:Distill", DistillConfig)}
MIGRATIONS = (
    Migration(
        "0.3.0",
        added={
            "distill.teacher": [],
            "distill.splice": 0.5,
            "distill.blend": 0.2,
            "distill.recolor": 0.2,
            "distill.passes": 4,
            "distill.feature_weight": 10.0,
            "distill.similarity_weight": 1.0,
            "distill.temperature": 0.1,
        },
    ),
)
