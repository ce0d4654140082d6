"""Build result tables: one row per variant, with the mean and standard deviation over seeds."""

import itertools
import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from greyreid.cluster.runs import records
from greyreid.cluster.sweeps.space import PublishedScores, Scoring, SweepSpace
from greyreid.core.config.flat_settings import Settings, merge_settings
from greyreid.core.config.migrations import migrate_record_settings
from greyreid.core.config.schema import flatten_settings
from greyreid.core.runtime.errors import UserError

Row = dict[str, Any]  # one object of `greyreid table --json`

_MAX_LABEL_LENGTH = 48


@dataclass(frozen=True)
class RunResult:
    """One run's final scores. `split` is `test`, `validation`, or None if it has no scores yet."""

    directory: Path
    record: records.RunRecord
    split: str | None
    scores: dict[str, Any]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the test scores in `directory`, or else a finished run's last validation scores."""
        record = records.require_record(directory)
        if not isinstance(record, records.RunRecord):
            raise UserError(f"the sweep {directory} has no trials yet")
        last_entry = (records.read_metrics(directory) or [{}])[-1]
        if scores := records.read_scores(directory):
            return cls(directory, record, "test", scores)
        if record.status == "finished" and "val/mAP" in last_entry:
            scores = {key: last_entry[f"val/{key}"] for key in ("mAP", "rank1")}
            scores["rule"] = record.metadata.get("rule")
            return cls(directory, record, "validation", scores)
        return cls(directory, record, None, {})

    @cached_property
    def experiment_settings(self) -> Settings:
        """The settings and input digests that determine the result, except for the seed."""
        settings = records.get_resume_invariants(self.record.settings)
        settings |= {key: digest[:8] for key, digest in self.record.inputs.items()}
        del settings["seed"]
        return settings

    def matches_overrides(self, overrides: Settings) -> bool:
        """Return whether applying `overrides` would leave the run's settings unchanged."""
        overridden = merge_settings(self.record.settings, flatten_settings(overrides))
        return migrate_record_settings(overridden) == self.record.settings


def build_result_table(
    directories: Sequence[Path],
    space: SweepSpace | None = None,
    data: Sequence[str] | None = None,
    trust_code: bool = False,
) -> list[Row]:
    """Return one row per group of runs that differ only in their seed.

    Args:
        directories: Run or sweep directories.
        space: The grid that names and orders the rows; by default, that of the first sweep.
        data: The datasets on which to evaluate the space's `scorings`.
        trust_code: Whether that evaluation may import a model's custom network class.
    """
    run_directories: list[Path] = []
    for directory in directories:
        run_directories += records.list_trial_directories(directory) or [directory]
        if space is None and isinstance(
            record := records.load_record(directory), records.SweepRecord
        ):
            space = SweepSpace.model_validate(record.space)
    groups = _group_runs(run_directories)
    summarize_group = partial(_summarize_group, _name_runs(groups), _find_varying_keys(groups))

    rows, unmatched_groups = [], groups
    results_by_variant: dict[str, list[RunResult]] = {}
    variants = space.expand_grid() if space and not space.search else {}
    for name, variant in variants.items():
        matches = [group for group in groups if group[0].matches_overrides(variant.settings)]
        unmatched_groups = [group for group in unmatched_groups if group not in matches]
        for group in matches:
            row = summarize_group(group, variant.paper)
            label = name if len(matches) == 1 else f"{name} ({row['variant']})"
            rows.append(row | {"variant": label, "settings": row["settings"] | variant.settings})
        if not matches:
            row = make_row(name, [], None, variant.paper, "not run")
            rows.append(row | {"settings": variant.settings})
        results_by_variant[name] = matches[0] if len(matches) == 1 else []
    rows += [summarize_group(group, None) for group in unmatched_groups]
    if space:
        for name, scoring in space.scorings.items():
            rows.append(_evaluate_scoring(name, scoring, results_by_variant, data, trust_code))
    return rows


def make_row(
    name: str,
    scores: list[dict[str, Any]],
    split: str | None,
    published_scores: PublishedScores | None,
    note: str = "",
) -> Row:
    """Return the row `name`, with the mean and standard deviation of `scores`, one per seed."""
    row: Row = {"variant": name, "runs": len(scores), "split": split if scores else None}
    row["rule"] = scores[0].get("rule") if scores else None
    for key in ("mAP", "rank1"):
        values = [score[key] for score in scores]
        row[key] = statistics.fmean(values) if values else None
        row[f"{key}_std"] = statistics.stdev(values) if len(values) > 1 else None
    row["paper"] = None
    if published_scores:
        mean_ap, rank1 = published_scores
        row["paper"] = {"mAP": round(mean_ap / 100, 4), "rank1": round(rank1 / 100, 4)}
    return row | {"note": note, "run_names": [], "settings": {}}


def list_setting_keys(rows: list[Row]) -> list[str]:
    """Return the settings that any of `rows` has, each of which becomes a column."""
    return list(dict.fromkeys(key for row in rows for key in row["settings"]))


def _group_runs(run_directories: list[Path]) -> list[list[RunResult]]:
    groups: dict[str, list[RunResult]] = {}
    for directory in dict.fromkeys(path.resolve() for path in run_directories):
        result = RunResult.from_directory(directory)
        groups.setdefault(json.dumps(result.experiment_settings, sort_keys=True), []).append(result)
    return list(groups.values())


def _summarize_group(
    run_names: dict[Path, str],
    setting_keys: list[str],
    group: list[RunResult],
    published_scores: PublishedScores | None,
) -> Row:
    split = "test" if any(result.split == "test" for result in group) else "validation"
    scores = [result.scores for result in group if result.split == split]
    note = f"{len(group) - len(scores)} without scores" if len(scores) < len(group) else ""
    names = [run_names[result.directory] for result in group]
    label = ", ".join(names)
    if len(names) > 2 and len(label) > _MAX_LABEL_LENGTH:
        label = f"{names[0]} and {len(names) - 1} more"
    group_settings = group[0].experiment_settings
    settings = {key: group_settings[key] for key in setting_keys if key in group_settings}
    row = make_row(label, scores, split, published_scores, note)
    return row | {"run_names": names, "settings": settings}


def _name_runs(groups: Iterable[list[RunResult]]) -> dict[Path, str]:
    """Name each run by the shortest suffix of its path that is unique among the runs."""
    paths = [result.directory for group in groups for result in group]
    for depth in itertools.count(1):
        names = {path: str(Path(*path.parts[-depth:])) for path in paths}
        if len(set(names.values())) == len(paths):
            break
    return names


def _find_varying_keys(groups: list[list[RunResult]]) -> list[str]:
    """Return the settings and inputs in which `groups` differ."""
    settings = [group[0].experiment_settings for group in groups]
    keys = dict.fromkeys(itertools.chain(*settings))
    return [key for key in keys if any(s.get(key) != settings[0].get(key) for s in settings)]


def _evaluate_scoring(
    name: str,
    scoring: Scoring,
    results_by_variant: dict[str, list[RunResult]],
    data: Sequence[str] | None,
    trust_code: bool,
) -> Row:
    """Return the row of `scoring`, over the seeds at which all of its variants have scores."""
    if data is None:
        return make_row(name, [], None, scoring.paper, "needs `table --data`")
    from greyreid.core import evaluate

    directories_by_seed = [
        {r.record.settings["seed"]: r.directory for r in results_by_variant[variant] if r.split}
        for variant in scoring.of
    ]
    scores = [
        evaluate(
            [directories[seed] for directories in directories_by_seed],
            data,
            branches=scoring.branches,
            grey=scoring.grey,
            trust_code=trust_code,
        )
        for seed in sorted(set.intersection(*map(set, directories_by_seed)))
    ]
    return make_row(name, scores, "test", scoring.paper, "" if scores else "not run")
