"""The settings that a sweep varies: a search over ranges, or a grid of named variants."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from greyreid.core.config.loading import format_overrides
from greyreid.core.config.schema import Section
from greyreid.core.config.yaml_files import read_yaml
from greyreid.core.runtime.errors import UserError

MAX_TRIALS = 10_000

Choices = Annotated[list[Any], Field(min_length=1)]
PublishedScores = tuple[float, float]  # the paper's mAP and rank-1 on Market-1501, in percent


class SearchRange(Section):
    """The distribution of one setting. Exactly one field is set; integer bounds are inclusive."""

    uniform: tuple[float, float] | None = None
    log_uniform: tuple[Annotated[float, Field(gt=0)], float] | None = None
    integer: tuple[int, int] | None = None
    choice: Choices | None = None

    @property
    def boundary_values(self) -> list[Any]:
        """Both bounds, or every choice."""
        return list(self.uniform or self.log_uniform or self.integer or self.choice or ())

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("set exactly one of uniform, log_uniform, integer and choice")
        if not self.choice and self.boundary_values[0] >= self.boundary_values[1]:
            raise ValueError(f"{self.boundary_values} is empty; put the lower bound first")
        return self


class Variant(Section):
    """A named point of a grid: its overrides, and the published scores to show beside it."""

    settings: dict[str, Any] = {}
    paper: PublishedScores | None = None


class Scoring(Section):
    """An extra row of the result table, which evaluates trained variants with other options.

    Attributes:
        of: The variants' names. The features of several are concatenated.
        branches: As `eval --branches`.
        grey: As `eval --grey`.
        paper: The published scores to show beside the row.
    """

    of: Annotated[list[str], Field(min_length=1)]
    branches: list[str] | None = None
    grey: bool = False
    paper: PublishedScores | None = None


class SweepSpace(Section):
    """The contents of a `--space` file. `search` and `grid` are keyed by dotted setting."""

    search: dict[str, SearchRange] = {}
    grid: dict[str, Choices] = {}
    variants: dict[str, Variant] = {}
    scorings: dict[str, Scoring] = {}

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read and validate the YAML file at `path`."""
        contents = read_yaml(path)
        try:
            return cls.model_validate(contents)
        except ValidationError as error:
            details = error.errors()[0]
            key_path = "".join(f"{key}: " for key in details["loc"])
            raise UserError(
                f"{path}: {key_path}{details['msg'].removeprefix('Value error, ')}. A space looks "
                "like `search: {KEY: {uniform: [0.1, 0.6]}}` or `grid: {KEY: [0.1, 0.3]}`"
            ) from None

    def expand_grid(self) -> dict[str, Variant]:
        """Return each variant at each combination of the grid's values, by label."""
        points = {}
        for name, variant in (self.variants or {"": Variant()}).items():
            for values in itertools.product(*self.grid.values()):
                overrides = dict(zip(self.grid, values, strict=True))
                label = " ".join([name, *format_overrides(overrides)]).strip()
                paper = None if overrides else variant.paper
                points[label] = Variant(settings=variant.settings | overrides, paper=paper)
                if len(points) > MAX_TRIALS:
                    raise UserError(f"the grid has more than {MAX_TRIALS:,} points, the limit")
        return points

    @model_validator(mode="after")
    def _validate_space(self) -> Self:
        if bool(self.search) == bool(self.grid or self.variants):
            raise ValueError("set either `search`, or `grid` and `variants`")
        for name, scoring in self.scorings.items():
            if unknown_names := set(scoring.of) - set(self.expand_grid()):
                raise ValueError(
                    f"the scoring {name} refers to the unknown variant {min(unknown_names)}"
                )
        return self
