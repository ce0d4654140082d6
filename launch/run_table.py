"""Prints the table of runs for `greyreid table` and `greyreid sweep`."""

import shutil
from typing import Any

from greyreid.cluster.sweeps.tables import list_setting_keys
from greyreid.core.config.loading import format_value
from greyreid.launch.output import format_camera_rule, print_table

Column = tuple[str, ...]  # a heading, then one cell per row

_HEADINGS = ("", "runs", "scored on", "mAP", "rank1", "paper on Market-1501", "note")
_DEFAULT_TERMINAL_WIDTH = 120  # characters, where the output is not a terminal


def print_run_table(rows: list[dict[str, Any]]) -> None:
    """Print the `rows` of `tabulate`, with a column for each setting in which they differ."""
    name_column, *columns = zip(_HEADINGS, *map(_format_row, rows), strict=True)
    columns = [column for column in columns if any(column[1:])]
    for key in list_setting_keys(rows):
        columns.append((key, *(_format_setting(key, row["settings"]) for row in rows)))
    _print_wrapped(name_column, columns)


def _format_row(row: dict[str, Any]) -> tuple[str, ...]:
    """Return one cell for each of `_HEADINGS`."""
    protocol = ", ".join(filter(None, [row["split"], format_camera_rule(row["rule"])]))
    published_scores = ""
    if row["paper"]:
        published_scores = " / ".join(f"{100 * score:.1f}" for score in row["paper"].values())
    scores = _format_score(row, "mAP"), _format_score(row, "rank1")
    return row["variant"], str(row["runs"]), protocol, *scores, published_scores, row["note"]


def _format_score(row: dict[str, Any], metric: str) -> str:
    mean = row[metric]
    if mean is None:
        return "-"
    std = row[f"{metric}_std"]
    return f"{100 * mean:.1f}" if std is None else f"{100 * mean:.1f} ± {100 * std:.1f}"


def _format_setting(key: str, settings: dict[str, Any]) -> str:
    if key not in settings:
        return "-"
    value = settings[key]
    return f"{value:.4g}" if isinstance(value, float) else format_value(key, value)


def _print_wrapped(name_column: Column, columns: list[Column]) -> None:
    """Print `columns` in as many tables as the terminal's width needs, each with `name_column`."""
    max_width = shutil.get_terminal_size((_DEFAULT_TERMINAL_WIDTH, 0)).columns
    tables = [[name_column]]
    for column in columns:
        width = sum(max(map(len, cells)) + 2 for cells in [*tables[-1], column]) - 2
        if width > max_width and len(tables[-1]) > 1:
            tables.append([name_column])
        tables[-1].append(column)
    for index, table_columns in enumerate(tables):
        if index:
            print()
        print_table(list(zip(*table_columns, strict=True)))
