"""Write a sweep's results: `trials.csv`, `trials.png` and `best.yaml`."""

from pathlib import Path

from matplotlib.figure import Figure

from greyreid.cluster.runs import records
from greyreid.cluster.sweeps.plan import Sweep
from greyreid.cluster.sweeps.space import SearchRange
from greyreid.cluster.sweeps.tables import Row, build_result_table, list_setting_keys, make_row
from greyreid.cluster.sweeps.trial_records import TrialRecord, list_started_trials
from greyreid.core.config.flat_settings import Settings
from greyreid.core.config.loading import format_recipe, format_value, load_recipe
from greyreid.core.config.registry import get_builtin_methods
from greyreid.core.data.readers.csv_files import write_table
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.outputs import write_atomically, write_text

_COLUMNS = ("variant", "runs", "split", "rule", "mAP", "mAP_std", "rank1", "rank1_std", "note")


def write_summary(sweep: Sweep) -> list[Row]:
    """Write the result files of `sweep`, and return the rows of its table."""
    trials = list_started_trials(sweep.directory)
    if not any(trial.outcome == "finished" for trial in trials):
        raise UserError(_format_failure(sweep.directory / "notes"))
    if sweep.space.search:
        rows = sorted(map(_summarize_trial, trials), key=_get_sort_key, reverse=True)
        overrides = {trial.name: trial.settings for trial in trials}
    else:
        # Every trial has already run a custom method's code.
        trust_code = (
            sweep.base_config.model.trust_code
            or sweep.base_config.method not in get_builtin_methods()
        )
        data = sweep.data if sweep.reports_test else None
        rows = build_result_table([sweep.directory], data=data, trust_code=trust_code)
        overrides = {name: variant.settings for name, variant in sweep.space.expand_grid().items()}
    _write_trials_csv(sweep.directory / "trials.csv", rows)
    _write_plot(sweep, [row for row in rows if row["runs"]], overrides)
    if not sweep.reports_test:
        best_row = max((row for row in rows if row["variant"] in overrides), key=_get_sort_key)
        _write_best_recipe(sweep, best_row, overrides[best_row["variant"]])
    return rows


def _format_failure(log_directory: Path) -> str:
    message = f"no trial finished; their logs are in {log_directory}"
    if log_paths := sorted(log_directory.glob("*.log")):
        last_line = log_paths[0].read_text(errors="replace").strip().split("\n")[-1]
        message += f". The first ends with: {last_line}"
    return message


def _summarize_trial(trial: TrialRecord) -> Row:
    """Return the row of a search's `trial`, with its last validation scores."""
    scores = []
    if entries := trial.read_validation_metrics():
        record = records.load_record(trial.run_directory)
        rule = record.metadata.get("rule") if record else None
        scores = [{"mAP": entries[-1]["val/mAP"], "rank1": entries[-1]["val/rank1"], "rule": rule}]
    note = "" if trial.outcome == "finished" else trial.outcome
    row = make_row(trial.name, scores, "validation", None, note)
    return row | {"run_names": [trial.name], "settings": trial.settings}


def _is_complete(row: Row) -> bool:
    return row["runs"] > 0 and row["note"] not in ("stopped early", "failed")


def _get_sort_key(row: Row) -> tuple[bool, float]:
    """Rank finished trials above stopped and failed ones, and then by mAP."""
    return _is_complete(row), row["mAP"] or 0


def _write_trials_csv(path: Path, rows: list[Row]) -> None:
    """Write `rows` as CSV, with one column per setting."""
    setting_keys = list_setting_keys(rows)
    csv_rows = []
    for row in rows:
        cells = {
            key: value if type(value) in (int, float) else format_value(key, value)
            for key, value in row["settings"].items()
        }
        scores = [row[column] for column in _COLUMNS]
        csv_rows.append([*scores, " ".join(row["run_names"]), *map(cells.get, setting_keys)])
    write_table(path, [*_COLUMNS, "run_names", *setting_keys], csv_rows)


def _write_best_recipe(sweep: Sweep, row: Row, overrides: Settings) -> None:
    protocol = "validation identities"
    if row["rule"] not in (None, "camera"):
        protocol += ", not across cameras"
    heading = f"# The best of this sweep: mAP {100 * row['mAP']:.1f} on {protocol}.\n"
    write_text(
        sweep.directory / "best.yaml",
        heading + format_recipe(load_recipe(sweep.base_config, overrides)),
    )


def _write_plot(sweep: Sweep, rows: list[Row], overrides: dict[str, Settings]) -> None:
    score_label = f"{'test' if sweep.reports_test else 'validation'} mAP (%)"
    if sweep.space.search:
        figure = _plot_search(sweep.space.search, rows, overrides, score_label)
    else:
        figure = _plot_grid(rows, score_label)
    with write_atomically(sweep.directory / "trials.png") as temporary:
        figure.savefig(temporary, dpi=120)


def _plot_search(
    ranges: dict[str, SearchRange],
    rows: list[Row],
    overrides: dict[str, Settings],
    score_label: str,
) -> Figure:
    """Plot mAP against each searched setting."""
    figure = Figure((1 + 2.8 * len(ranges), 3.2), layout="constrained")
    panels = figure.subplots(1, len(ranges), sharey=True, squeeze=False)[0]
    for axes, (key, search_range) in zip(panels, ranges.items(), strict=True):
        for is_complete, marker, label in [(True, "o", "finished"), (False, "x", "cut short")]:
            series_rows = [row for row in rows if _is_complete(row) == is_complete]
            x_values = [overrides[row["variant"]][key] for row in series_rows]
            if search_range.choice:
                x_values = [_escape_mathtext(str(value)) for value in x_values]
            axes.plot(x_values, [100 * row["mAP"] for row in series_rows], marker, label=label)
        axes.set_xlabel(key)
        if search_range.log_uniform:
            axes.set_xscale("log")
    panels[0].set_ylabel(score_label)
    panels[0].legend()
    return figure


def _plot_grid(rows: list[Row], score_label: str) -> Figure:
    """Plot each variant's mean mAP and its standard deviation over seeds."""
    figure = Figure((8, 1.2 + 0.3 * min(len(rows), 200)), layout="constrained")
    axes = figure.subplots()
    deviations = [100 * (row["mAP_std"] or 0) for row in rows]
    axes.errorbar([100 * row["mAP"] for row in rows], range(len(rows)), xerr=deviations, fmt="o")
    axes.set_yticks(range(len(rows)), [_escape_mathtext(row["variant"]) for row in rows])
    axes.set(xlabel=score_label, ylim=(len(rows) - 0.5, -0.5))
    return figure


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")
