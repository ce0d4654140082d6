"""Format benchmark results. `python -m benchmarks.page` writes them into `docs/speed.md`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

Case = dict[str, Any]  # one measurement: its name, and the timings of each implementation
Report = dict[str, Any]  # one file of `benchmarks/results`: the device, versions and suites

_ROOT = Path(__file__).parent.parent
PAGE_PATH = _ROOT / "docs" / "speed.md"
_MARKER = "<!-- `python -m benchmarks.page` generates everything below this line. -->\n"
_GREYREID = "greyreid"
_HEADER = ["Case", "greyreid", "Compared with", "Speed-up", "Peak memory", "Of hardware peak"]
# The source does not parse on an older Python, so results from one describe older code.
_MIN_PYTHON_VERSION = (3, 12)
# Half the range of the samples, relative to their median, above which no speed-up is stated.
_MAX_RELATIVE_SPREAD = 1


def format_case(case: Case) -> str:
    """Return `case` as one line of text."""
    return " | ".join(filter(None, _format_cells(case)))


def render_page() -> str:
    """Return the text of `PAGE_PATH`, with the stored results after its marker, current first."""
    paths = sorted(_ROOT.glob("benchmarks/results/*.json"))
    reports = [json.loads(path.read_text()) for path in paths]
    blocks = []
    for report in sorted(reports, key=_is_outdated):
        versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
        blocks += [f"## Results on {report['device']}", f"Measured with {versions}."]
        blocks += _format_summary(report) if _is_outdated(report) else _format_suites(report)
    introduction = PAGE_PATH.read_text().split(_MARKER)[0]
    return "\n\n".join([introduction + _MARKER.strip(), *blocks]) + "\n"


def _is_outdated(report: Report) -> bool:
    major, minor, *_ = report["versions"]["python"].split(".")
    return (int(major), int(minor)) < _MIN_PYTHON_VERSION


def _format_suites(report: Report) -> list[str]:
    """Return Markdown blocks with every case of `report`."""
    blocks = []
    for name, suite in report["suites"].items():
        blocks.append(f"### {name}")
        if suite["cases"]:
            blocks.append(_format_table(_HEADER, [_format_cells(case) for case in suite["cases"]]))
        if any(case["share_of_limit"] for case in suite["cases"]):
            blocks.append("The hardware peak is the rate of a large matrix product or memory copy.")
        if "error" in suite:
            blocks.append(f"This suite is incomplete: {suite['error']}.")
    return blocks


def _format_summary(report: Report) -> list[str]:
    """Return Markdown blocks with the range of speed-ups over each baseline of `report`."""
    speedups = defaultdict(list)
    for suite_name, suite in report["suites"].items():
        for case in suite["cases"]:
            for baseline, speedup in _get_speedups(case).items():
                speedups[suite_name, baseline].append(speedup)
    rows = [
        [f"`{suite_name}`", baseline, str(len(values)), f"{min(values):.2f}× to {max(values):.2f}×"]
        for (suite_name, baseline), values in speedups.items()
    ]
    return [
        "**These results are from an earlier release, on a Python that is no longer supported.**\n"
        "The table summarises them, and the results file has every case.",
        _format_table(["Suite", "Baseline", "Cases", "Speed-up"], rows),
    ]


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, without the columns that are empty in all `rows`."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    lines.insert(1, "|---" * len(columns) + "|")
    return "\n".join(lines)


def _get_speedups(case: Case) -> dict[str, float]:
    """Return the speed-up over each baseline, leaving out greyreid's own variants."""
    return {name: ratio for name, ratio in case["ratios"].items() if not name.startswith(_GREYREID)}


def _format_cells(case: Case) -> list[str]:
    """Return the cells of `case`, in the order of `_HEADER`."""
    timings, peak_fraction = case["sides"], case["share_of_limit"]
    duration = _format_duration(timings[_GREYREID])
    if "images" in case:
        duration += f"; {case['images'] / timings[_GREYREID]['median']:,.1f} images/s"
    comparisons = [
        f"{name}: {_format_duration(timing)}"
        for name, timing in timings.items()
        if name != _GREYREID
    ]
    speedups = "; ".join(f"{speedup:.2f}×" for speedup in _get_speedups(case).values())
    if speedups and max(map(_get_relative_spread, timings.values())) > _MAX_RELATIVE_SPREAD:
        speedups = "Too noisy to state"
    return [
        case["case"],
        duration,
        "; ".join(comparisons),
        speedups,
        _format_memory(case),
        f"{peak_fraction:.0%}" if peak_fraction else "",
    ]


def _format_memory(case: Case) -> str:
    peaks = [timing["peak_bytes"] for timing in case["sides"].values() if "peak_bytes" in timing]
    if not peaks:
        return ""
    text = " / ".join(f"{peak / 1e6:,.0f}" for peak in peaks) + " MB"
    if "process_bytes" in case:
        text += (
            f"; process total {case['process_bytes'] / 1e6:,.0f} MB, "
            f"of which embeddings {case['feature_bytes'] / 1e6:,.0f} MB"
        )
    return text


def _get_relative_spread(timing: dict[str, float]) -> float:
    return (timing["most"] - timing["least"]) / 2 / timing["median"]


def _format_duration(timing: dict[str, float]) -> str:
    """Return the median with its relative spread, or with its range if the spread is too large."""
    median, spread = _format_seconds(timing["median"]), _get_relative_spread(timing)
    if spread > _MAX_RELATIVE_SPREAD:
        return f"{median} ({_format_seconds(timing['least'])} to {_format_seconds(timing['most'])})"
    return f"{median} ±{spread:.0%}" if timing["samples"] > 1 else median


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
