"""Derive a sweep's trials from its recipe and space. Each trial is an ordinary run."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from greyreid.cluster.sweeps.space import MAX_TRIALS, SweepSpace
from greyreid.cluster.tracking.uri import get_tracking_uri
from greyreid.core.config.flat_settings import Settings
from greyreid.core.config.loading import Overrides, format_overrides, load_recipe, parse_overrides
from greyreid.core.config.schema import Config
from greyreid.core.runtime.errors import UserError, escape_control_characters
from greyreid.core.runtime.files import StrPath

_DEFAULT_TRIAL_COUNT = 20
_DEFAULT_VAL_FRACTION = 0.1
_MIN_EVALUATIONS_PER_TRIAL = 8
_SPLIT_KEYS = ("data.val_fraction", "data.test_fraction", "data.split_seed", "data.use_test")


@dataclass(frozen=True)
class Sweep:
    """A validated sweep.

    Attributes:
        recipe_arguments: The recipe and its overrides, as arguments of `greyreid train`.
        base_config: The settings that each trial overrides.
        data: The absolute path of each dataset.
        directory: The output directory.
        space: The settings that vary.
        trial_count: The number of trials of a search.
        seeds: The seeds at each point of a grid; None for the recipe's seed.
        reports_test: Whether a grid reports test scores. No best trial is selected from those.
    """

    recipe_arguments: list[str]
    base_config: Config
    data: list[str]
    directory: Path
    space: SweepSpace
    trial_count: int
    seeds: list[int] | None
    reports_test: bool

    @classmethod
    def from_arguments(
        cls,
        recipe: StrPath,
        data: Sequence[StrPath],
        out: StrPath,
        space: SweepSpace,
        overrides: Overrides = (),
        trials: int | None = None,
        seeds: list[int] | None = None,
        reports_test: bool = False,
    ) -> Self:
        """Build a sweep from the arguments of `greyreid sweep`.

        The settings of every grid point, or of both bounds of every search range, are validated
        here, before any trial starts.
        """
        settings = dict(overrides) if isinstance(overrides, dict) else parse_overrides(overrides)
        base = load_recipe(recipe, settings)
        base.check_sweepable()
        if space.search and reports_test:
            raise UserError("--test and --print are for grids; a search never reads the test split")
        if (seeds and space.search) or (trials is not None and not space.search):
            raise UserError("--trials is for a search, and --seeds for a grid")
        if trials is not None and not 1 <= trials <= MAX_TRIALS:
            raise UserError(f"--trials must be from 1 to {MAX_TRIALS:,}, not {trials}")
        recipe_name = os.path.abspath(recipe) if os.path.isfile(recipe) else str(recipe)
        sweep = cls(
            recipe_arguments=[recipe_name, *format_overrides(settings)],
            base_config=base,
            data=list(map(os.path.abspath, data)),
            directory=Path(out).absolute(),
            space=space,
            trial_count=trials or _DEFAULT_TRIAL_COUNT,
            seeds=seeds,
            reports_test=reports_test,
        )
        sweep._validate_trials()
        return sweep

    @property
    def has_tracking_server(self) -> bool:
        """Whether MLflow is a server. Unlike an SQLite file, several nodes can share one."""
        return not get_tracking_uri(self.directory, self.base_config.tracking.uri).startswith(
            "sqlite:"
        )

    def list_grid_trials(self) -> dict[str, Settings]:
        """Return each grid trial's overrides, by the name of its run directory."""
        trials = {}
        for number, (name, variant) in enumerate(self.space.expand_grid().items(), 1):
            slug = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII).strip("-")[:80]
            for seed in self.seeds or [variant.settings.get("seed", self.base_config.seed)]:
                trials[f"{number:02}-{slug}-seed{seed}"] = variant.settings | {"seed": seed}
        return trials

    def resolve_trial(self, point: Settings) -> tuple[str, Settings]:
        """Return the name and the overrides of the trial at a `point` that Tune proposes."""
        if not self.space.search:
            return point["trial"], self.list_grid_trials()[point["trial"]]
        return hashlib.sha256(json.dumps(point, sort_keys=True).encode()).hexdigest()[:8], point

    def build_trial_config(self, overrides: Settings) -> Config:
        """Return `base` with a trial's `overrides`, and with the settings that a sweep requires."""
        config = load_recipe(self.base_config, overrides)
        required_settings = self._get_tracking_settings()
        if not self.reports_test:
            val_fraction = config.data.val_fraction or _DEFAULT_VAL_FRACTION
            required_settings |= {"data.use_test": False, "data.val_fraction": val_fraction}
            if self.space.search:  # ASHA needs intermediate scores
                max_interval = max(1, config.train.steps // _MIN_EVALUATIONS_PER_TRIAL)
                interval = min(config.train.eval_every or max_interval, max_interval)
                required_settings["train.eval_every"] = interval
        return load_recipe(config, required_settings)

    def list_train_commands(self) -> list[list[str]]:
        """Return the `greyreid` arguments of each grid trial. The commands are independent."""
        data_arguments = [argument for source in self.data for argument in ("--data", source)]
        commands = []
        for name, settings in self.list_grid_trials().items():
            if not self.has_tracking_server:
                settings = settings | {"tracking.enabled": False}
            command = ["train", *self.recipe_arguments, *format_overrides(settings)]
            command += [*data_arguments, "--out", str(self.directory / "trials" / name)]
            for argument in command:
                if escape_control_characters(argument) != argument:
                    raise UserError(f"{argument} cannot be printed as one line of text; rename it")
            commands.append(command)
        return commands

    def _validate_trials(self) -> None:
        search_points = [
            {key: value}
            for key, search_range in self.space.search.items()
            for value in search_range.boundary_values
        ]
        for overrides in search_points or self.list_grid_trials().values():
            split_keys = set(overrides) & set(_SPLIT_KEYS)
            if split_keys and not self.reports_test:
                raise UserError(
                    f"{min(split_keys)} cannot vary, because trials must share their validation "
                    "set; remove it from the space"
                )
            self.build_trial_config(overrides).check_complete()

    def _get_tracking_settings(self) -> Settings:
        # A URI from the environment may contain a password, so it is not copied into the settings.
        uri = self.base_config.tracking.uri
        if not uri and "MLFLOW_TRACKING_URI" not in os.environ:
            uri = get_tracking_uri(self.directory, None)
        return {"tracking.uri": uri, "tracking.parent": str(self.directory)}
