"""Settings, migrations and registry entry of self-training."""

from pydantic import Field

from greyreid.core.config.migrations import Migration
from greyreid.core.config.registry import MethodEntry
from greyreid.core.config.schema import Config, PositiveInt, Section


class SelfTrainSection(Section):
    """Self-training on pseudo-labels, which come from linking tracks with the current model."""

    rounds: PositiveInt = Field(
        default=5,
        description="Number of rounds of linking and training. They divide `train.steps`, which "
        "is 350 in the `self-train` recipe; raise that for thousands of tracks.",
    )
    images_per_track: PositiveInt = Field(
        default=4, description="Number of images per track that each round embeds for linking."
    )


class SelfTrainConfig(Config):
    """The settings of `method=self-train`."""

    self_train: SelfTrainSection = SelfTrainSection()


METHODS = {"self-train": MethodEntry(f"{__package__}.method:SelfTrain", SelfTrainConfig)}
MIGRATIONS = (Migration("0.3.0", added={"self_train.rounds": 5, "self_train.images_per_track": 4}),)
