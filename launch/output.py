"""Prints results on standard output, with control characters escaped."""

import json
from collections.abc import Sequence
from typing import Any

from greyreid.core.runtime.errors import escape_control_characters

_METRIC_NAMES = ("mAP", "rank1", "rank5", "rank10", "mINP", "mAP_trapezoid")


def print_line(text: str) -> None:
    """Print `text`, which may hold users' file names and labels."""
    print(escape_control_characters(text))


def print_json(value: Any) -> None:
    """Print `value` as indented ASCII JSON."""
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]], left_aligned_count: int = 1) -> None:
    """Print `rows`, with the first `left_aligned_count` columns aligned left and the rest right."""
    cells = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    column_widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded_cells = (
            text.ljust(width) if index < left_aligned_count else text.rjust(width)
            for index, (text, width) in enumerate(zip(row, column_widths, strict=True))
        )
        print("  ".join(padded_cells).rstrip())


def print_scores(scores_by_name: dict[str, dict[str, Any]]) -> None:
    """Print results of `evaluate` in percent: a row for each name, and for each data source."""
    from greyreid.core.data.ground_truth import EXCLUSION_RULES

    scores_by_label: dict[str, dict[str, Any]] = {}
    for name, scores in scores_by_name.items():
        if "sources" in scores:
            scores_by_label |= scores["sources"] | {name or "mean": scores}
        else:
            scores_by_label[name] = scores
    rows = [
        [
            label,
            *(f"{100 * scores[metric]:.1f}" for metric in _METRIC_NAMES),
            scores.get("identities", "?"),
            format_camera_rule(scores["rule"]),
        ]
        for label, scores in scores_by_label.items()
    ]
    print_table([["", *_METRIC_NAMES, "identities", ""], *rows])
    last = list(scores_by_name.values())[-1]
    rule = EXCLUSION_RULES[last["rule"]]
    print(f"{last['queries']} queries, {last['skipped_queries']} skipped; {rule}.")


def format_camera_rule(rule: str | None) -> str:
    """Return whether the exclusion `rule` of an evaluation counts only cross-camera matches."""
    if rule is None:
        return ""
    return "across cameras" if rule == "camera" else "not across cameras"
