"""Parses rows of text into compact numeric columns, one chunk at a time."""

import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from itertools import batched

import numpy as np

from greyreid.core.data.video.boxes.columns import (
    CENTER_ROLES,
    CORNER_ROLES,
    SIZE_ROLES,
    get_geometry,
)
from greyreid.core.data.video.boxes.sources import BoxSource, Row
from greyreid.core.runtime.errors import UserError

CHUNK_SIZE = 2048  # rows
MAX_MAGNITUDE = 2**31  # of a frame number or a coordinate
UNTRACKED_ID = 2**64 - 1  # DeepStream's

_FLAG_ROLES = ("confidence", "ignored", "occluded", "visibility", "visibility_or_index")
_FLAG_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_MISSING = {"", "none", "nan", "null", "<na>"}
_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class BoxTable:
    """The rows of a boxes file. Columns that repeat a few texts hold indices into a list."""

    # [N] each: frame, track, left, top, right, bottom, and any of class, camera and the flags
    columns: dict[str, np.ndarray]
    track_ids: list[int]  # -1 for a detection that has no track
    classes: list[tuple[str, ...]]  # the id, the name, or both
    cameras: list[str]

    def __len__(self) -> int:
        return len(self.columns["frame"])


def read_table(source: BoxSource) -> BoxTable:
    """Parse all rows of `source`. Raises `UserError` with the location of the first bad one."""
    parser = _ChunkParser(source)
    buffers: dict[str, array] = {}
    for rows in batched(source.rows, CHUNK_SIZE):
        for role, values in parser.parse_rows(rows).items():
            buffer = buffers.setdefault(role, array(values.dtype.char))
            if values.itemsize > buffer.itemsize:
                buffer = buffers[role] = array(values.dtype.char, buffer)
            buffer.frombytes(values.astype(buffer.typecode).tobytes())
    if not buffers:
        raise UserError(f"{source.path} contains no boxes")
    columns = {role: np.frombuffer(buffer, buffer.typecode) for role, buffer in buffers.items()}
    return BoxTable(columns, *(list(parser.codes[role]) for role in ("track", "class", "camera")))


class _ChunkParser:
    """Converts chunks of rows to arrays, with codes that are consistent across chunks."""

    def __init__(self, source: BoxSource) -> None:
        self.source = source
        self.codes: dict[str, dict] = {"track": {}, "class": {}, "camera": {}}  # by value
        self._rows: Sequence[Row] = ()
        self._has_decimal_commas = False

    def parse_rows(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        """Return the columns of `BoxTable` for `rows`."""
        self._rows = rows
        all_cells = list(zip(*(cells for _, cells in rows), strict=True))
        cells = {role: all_cells[index] for role, index in self.source.columns.items()}
        frames = self._parse_numbers(cells["frame"], "frame")
        self._require_valid_rows(
            (frames >= 0) & (frames % 1 == 0), "the frame must be an integer from 0"
        )
        columns = {"frame": frames.astype(np.int32), **self._parse_corners(cells)}
        track_ids = {text: self._parse_track_id(text, cells["track"]) for text in {*cells["track"]}}
        columns["track"] = self._encode_values(
            "track", [track_ids[text] for text in cells["track"]]
        )
        if class_cells := [cells[role] for role in ("class", "class_name") if role in cells]:
            columns["class"] = self._encode_values("class", list(zip(*class_cells, strict=True)))
        if "camera" in cells:
            columns["camera"] = self._encode_values("camera", cells["camera"])
        for role in cells.keys() & _FLAG_ROLES:
            columns[role] = self._parse_flags(cells[role], role)
        return columns

    def _parse_corners(self, cells: dict[str, tuple[str, ...]]) -> dict[str, np.ndarray]:
        """Return the corners, in float32 wherever that loses nothing."""
        geometry = get_geometry(self.source.columns)
        assert geometry is not None
        self._has_decimal_commas = self._has_decimal_commas or any(
            "," in cell and not _GROUPED_NUMBER.fullmatch(cell)
            for role in geometry
            if "," in "".join(cells[role])
            for cell in cells[role]
        )
        corners = np.array([self._parse_numbers(cells[role], role) for role in geometry])
        if geometry == CENTER_ROLES:
            corners[:2] -= corners[2:] / 2
        if geometry in (CENTER_ROLES, SIZE_ROLES):
            corners[2:] += corners[:2]
        self._require_valid_rows(
            (corners[2:] >= corners[:2]).all(0), "the width or the height is negative"
        )
        return {
            role: narrowed if np.array_equal(narrowed := edge.astype(np.float32), edge) else edge
            for role, edge in zip(CORNER_ROLES, corners, strict=True)
        }

    def _parse_numbers(self, cells: Sequence[str], role: str) -> np.ndarray:
        numbers = _convert_to_floats(cells)
        if "," in "".join(cells) and not self._has_decimal_commas:
            self._require_valid_rows(
                np.array([not _GROUPED_NUMBER.fullmatch(cell) for cell in cells]),
                f"the {role}'s comma may be a decimal mark or group thousands; remove it or use .",
            )
        self._require_valid_rows(
            abs(numbers) < MAX_MAGNITUDE, f"the {role} is not a number, or is too large"
        )
        return numbers

    def _parse_flags(self, cells: Sequence[str], role: str) -> np.ndarray:
        """Return float32 [N], with NaN for a missing value."""
        numbers = _convert_to_floats(cells)
        if np.isnan(numbers).any():
            texts = [cell.strip().lower() for cell in cells]
            numbers = _convert_to_floats([_FLAG_WORDS.get(text, text) for text in texts])
            is_missing = np.array([text in _MISSING for text in texts])
            self._require_valid_rows(is_missing | ~np.isnan(numbers), f"the {role} is not a number")
        return numbers.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32)

    def _parse_track_id(self, text: str, cells: Sequence[str]) -> int:
        """Return the exact id in `text`, which is one of `cells`, or -1 if it marks no track."""
        if text.strip().lower() in _MISSING:
            return -1
        with suppress(InvalidOperation):
            number = Decimal(text.replace(",", "."))
            # A large id that has passed through a float has lost its last digits.
            limit = UNTRACKED_ID if text.strip().isdigit() else 2**53
            has_all_digits = number.adjusted() < len(number.as_tuple().digits)
            is_exact = has_all_digits and not _GROUPED_NUMBER.fullmatch(text)
            if is_exact and -limit <= number <= limit and number % 1 == 0:
                return int(number) if 0 <= number < UNTRACKED_ID else -1
        raise self._make_error(cells.index(text), "the track must be an exact integer")

    def _encode_values(self, role: str, values: Sequence[object]) -> np.ndarray:
        codes = self.codes[role]
        for value in dict.fromkeys(values):
            codes.setdefault(value, len(codes))
        return np.fromiter(map(codes.__getitem__, values), np.int32, len(values))

    def _require_valid_rows(self, is_valid: np.ndarray, problem: str) -> None:
        if not is_valid.all():
            raise self._make_error(int(is_valid.argmin()), problem)

    def _make_error(self, row_index: int, problem: str) -> UserError:
        location, cells = self._rows[row_index]
        return UserError(
            f"{self.source.format_location(location)}: {problem}. It is read as "
            + ", ".join(f"{role} {cells[i][:30]!r}" for role, i in self.source.columns.items())
        )


def _convert_to_floats(cells: Sequence[str]) -> np.ndarray:
    """Return float64 [N], with NaN for a cell that is not a number. A comma is a decimal mark."""
    with suppress(ValueError):
        return np.fromiter(map(float, cells), float, len(cells))
    numbers = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        with suppress(ValueError):
            numbers[index] = float(cell.replace(",", "."))
    return numbers
