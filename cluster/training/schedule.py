"""When a phase runs, and with which optimiser settings and learning rate."""

from dataclasses import dataclass
from typing import Self

from pydantic import ValidationError

from greyreid.core.config.schema import Config, OptimizerConfig
from greyreid.core.methods import Phase
from greyreid.core.methods.optimizers import get_lr_multiplier
from greyreid.core.runtime.errors import UserError


@dataclass(frozen=True)
class PhaseSchedule:
    """A phase's settings, resolved against the run's. Steps count from the start of the run.

    Every method is a function of the step alone, so resuming needs no scheduler state.
    """

    steps: range
    every: int
    optimizer: OptimizerConfig

    @classmethod
    def from_phase(cls, phase: Phase, config: Config) -> Self:
        """Raise `UserError` if the `steps`, `every` or `optimizer` of `phase` is invalid."""
        steps = range(config.train.steps) if phase.steps is None else phase.steps
        if not isinstance(steps, range) or steps.step != 1 or steps.start < 0:
            raise UserError(
                f"phase {phase.name} has steps={steps!r}; pass range(start, stop) with start >= 0, "
                "and use `every` to skip steps"
            )
        if phase.every < 1:
            raise UserError(f"phase {phase.name} has every={phase.every}; the minimum is 1")
        steps = range(steps.start, min(steps.stop, config.train.steps))
        return cls(steps, phase.every, _resolve_optimizer_config(phase, config.optimizer))

    def is_due(self, step: int) -> bool:
        return step in self.steps and (step - self.steps.start + 1) % self.every == 0

    def count_updates(self, step: int) -> int:
        """Return the number of optimiser updates that are due before `step`."""
        return len(range(self.steps.start, min(step, self.steps.stop))) // self.every

    def get_multiplier(self, step: int) -> float:
        """Return the fraction of the base learning rate to use at `step`."""
        return get_lr_multiplier(self.optimizer, step - self.steps.start, len(self.steps))


def _resolve_optimizer_config(phase: Phase, run_config: OptimizerConfig) -> OptimizerConfig:
    if phase.optimizer is None:
        return run_config
    if isinstance(phase.optimizer, OptimizerConfig):
        config = phase.optimizer
        freeze = config.freeze or run_config.freeze  # 0 is the field's default, not a request
    else:
        try:
            config = OptimizerConfig.model_validate({**dict(run_config), **phase.optimizer})
        except ValidationError as error:
            detail = error.errors()[0]
            setting = ".".join(map(str, ["optimizer", *detail["loc"][:1]]))
            raise UserError(
                f"phase {phase.name} has {setting}={detail['input']!r}: {detail['msg']}"
            ) from None
        freeze = config.freeze
    if freeze != run_config.freeze:
        raise UserError(
            f"phase {phase.name} has optimizer.freeze={freeze}, but layers are frozen once for the "
            "whole run; set the run's optimizer.freeze, or list fewer modules in the phase"
        )
    return config
