"""A delimited text file with one box per line: MOT, AI City, KITTI, or any with a header."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from greyreid.core.data.video.boxes.columns import (
    detect_format,
    find_named_columns,
    find_positional_columns,
    is_column_name,
    normalize_name,
)
from greyreid.core.data.video.boxes.sources import BoxSource, Row, read_lines
from greyreid.core.runtime.errors import UserError

MAX_TITLE_LINES = 50
SAMPLED_ROW_COUNT = 4096
DELIMITERS = ";\t|, "

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+|\.)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FIRST_FRAME_CANDIDATES = {"mot": (1, 0), "xyxy": (1, 0), "kitti": (0, 1), "ai-city": ()}


def open_text_file(path: Path, box_format: str | None) -> BoxSource:
    """Return the rows of `path`. A header overrides `box_format`; None detects the format."""
    line_number, delimiter, cells = _find_first_row(path)
    header = None if _count_numbers(cells) >= 4 else cells
    rows = _split_lines(path, line_number + 1 if header else line_number, delimiter, header)
    if not (sampled_rows := list(islice(rows, SAMPLED_ROW_COUNT))):
        raise UserError(f"{path} contains no boxes")
    rows = chain(sampled_rows, rows)
    if header:
        return _open_named_table(path, header, rows)

    if box_format in ("ultralytics", "supervision") or _is_frame_file(path, cells):
        expected = "a header" if box_format == "supervision" else "one file per frame"
        raise UserError(
            f"{path} has no frame numbers: {box_format or 'this format'} has {expected}. Pass the "
            "tracker's complete output as --boxes"
        )
    sample = [row_cells[: len(cells)] for _, row_cells in sampled_rows]
    detected_format = box_format or detect_format(sample)
    columns = find_positional_columns(detected_format, sample)
    cell_count = max(len(cells), max(columns.values()) + 1)
    return BoxSource(
        path,
        detected_format,
        columns,
        _require_cell_count(path, rows, cell_count, ", ".join(columns)),
        _FIRST_FRAME_CANDIDATES[detected_format],
        has_header=box_format is not None or detected_format != "mot",
    )


def _open_named_table(path: Path, header: list[str], rows: Iterable[Row]) -> BoxSource:
    columns = find_named_columns(header, path)
    is_supervision = {"x_min", "tracker_id"} <= set(header)
    is_index = normalize_name(header[columns["frame"]]).endswith(("idx", "index"))
    candidates: tuple[int, ...] = (1, 0)
    if is_supervision:  # its frame column is user-defined, by convention from `enumerate`
        candidates = (0, 1) if is_index else ()
    elif is_index or "camera" in columns:
        candidates = ()
    rows = _require_cell_count(path, rows, len(header), ", ".join(header))
    box_format = "supervision" if is_supervision else "named columns"
    return BoxSource(path, box_format, columns, rows, candidates)


def _find_first_row(path: Path) -> tuple[int, str, list[str]]:
    """Return the line number, delimiter and cells of the header or else of the first box."""
    first_line, previous_line, previous_line_number = "", "", 0
    for line_number, line in enumerate(islice(read_lines(path), MAX_TITLE_LINES), 1):
        if not (line := line[:10_000]).strip():
            continue
        first_line = first_line or line.strip()
        splits = {delimiter: _split_line(line, delimiter) for delimiter in DELIMITERS}
        delimiter = max(splits, key=lambda delimiter: _score_cells(splits[delimiter]))
        cells = splits[delimiter]
        if not line.startswith("#") and _count_names(cells) >= 4:
            return line_number, delimiter, cells
        if not line.startswith("#") and 2 * _score_cells(cells) > max(len(cells), 7):
            # The line before may be a header with unknown names, or one that NumPy commented out.
            titles = _split_line(previous_line.lstrip("# "), delimiter)
            is_comment = previous_line.startswith("#") and _count_names(titles) < 6
            if len(titles) == len(cells) and not is_comment and not _count_numbers(titles):
                return previous_line_number, delimiter, titles
            return line_number, delimiter, cells
        previous_line, previous_line_number = line, line_number
    if not first_line:
        raise UserError(f"{path} contains no boxes")
    raise UserError(
        f"{path} has no line of frame, track, left, top, width, height, and no header that names "
        f"such columns; it starts with {first_line[:80]!r}"
    )


def _score_cells(cells: list[str]) -> float:
    """Return how well a delimiter has split a line into numbers and column names."""
    return _count_numbers(cells) + _count_names(cells) - cells.count("") / 100


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _count_names(cells: list[str]) -> int:
    return sum(map(is_column_name, cells))


def _split_line(line: str, delimiter: str) -> list[str]:
    return _trim_cells(next(_split_cells([line], delimiter)))


def _trim_cells(cells: list[str]) -> list[str]:
    """Return `cells` without surrounding spaces, and without the empty ones at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_cells(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _split_lines(
    path: Path, first_line_number: int, delimiter: str, header: list[str] | None
) -> Iterator[Row]:
    """Yield the rows from `first_line_number` on, without blanks, comments and repeated headers."""
    lines = islice(read_lines(path), first_line_number - 1, None)
    line_number = first_line_number
    try:
        for line_number, cells in enumerate(_split_cells(lines, delimiter), first_line_number):
            if cells and (cells[0][:1].isdigit() or _is_data_row(cells, header)):
                yield line_number, cells
    except csv.Error:
        raise UserError(f"{path}, line {line_number + 1}: a quote is not closed") from None


def _is_data_row(cells: list[str], header: list[str] | None) -> bool:
    return not cells[0].startswith("#") and _trim_cells(cells) not in ([], header)


def _require_cell_count(
    path: Path, rows: Iterable[Row], cell_count: int, names: str
) -> Iterator[Row]:
    for line_number, cells in rows:
        if len(cells) != cell_count:
            if len(cells) < cell_count or len(_trim_cells(cells)) > cell_count:
                raise UserError(
                    f"{path}, line {line_number}: expected {cell_count} values, starting with "
                    f"{names:.200}; got {len(cells)}: {' '.join(cells)[:80]!r}"
                )
            cells = cells[:cell_count]
        yield line_number, cells


def _is_frame_file(path: Path, cells: list[str]) -> bool:
    """Return whether `cells` are those of Ultralytics' file for one frame."""
    is_normalized = all(re.fullmatch(r"0\.\d+", cell) for cell in cells[1:5])
    return is_normalized and bool(re.search(r"\d$", path.stem))
