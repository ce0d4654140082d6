"""Locates the header row of a CSV file, and maps its titles to column names."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from greyreid.core.data.readers.traversal import IMAGE_SUFFIXES
from greyreid.core.data.times.numbers import Unit
from greyreid.core.runtime.errors import UserError

IMAGE_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?![^\s,;|\"'])", re.I)

_DELIMITERS = ",;\t| "
_ID_SUFFIX = "(id|no|nr|num|number|name|idx|index|label)?"
_UNIT_NAMES: dict[Unit, str] = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "us|[µμ]s|usecs?|micros|microseconds?",
    "ns": "ns|nsecs?|nanos|nanoseconds?",
    "excel": "excel",
}
_TIME_WITH_UNIT = rf"time(?:stamp)?[(\[]?({'|'.join(_UNIT_NAMES.values())})[)\]]?"
# Patterns for each column's normalised titles, in descending priority.
_ALIASES = {
    "path": ["(file|image|img|crop|f)(path|name|file|filename)|file|relpath", "image|img|crop"],
    "identity": [
        f"(person|identity|subject|vehicle){_ID_SUFFIX}|identities|pid|globalid",
        "label",
        "id",
    ],
    "camera": [f"(cam|camera|channel){_ID_SUFFIX}|cid", f"(view|sensor){_ID_SUFFIX}"],
    "track": [f"(track|tracklet|tracker){_ID_SUFFIX}|tid", "sequence"],
    "time": ["timestamp|datetime", _TIME_WITH_UNIT],
    "labelled_by": ["labeledby"],
    "split": ["subset|partition|set"],
    "upper_color": ["(up|top|upperbody)color"],
    "lower_color": ["(down|bottom|lowerbody)color"],
}


@dataclass(frozen=True)
class Header:
    """The header row of a CSV file."""

    line_number: int  # 1-based; 0 for a headerless list
    delimiter: str
    titles: list[str]

    @property
    def has_digests(self) -> bool:
        """Whether there is a `digest` column, which marks a table that a run wrote."""
        return bool(self.find_columns("digest"))

    def find_columns(self, name: str) -> list[int]:
        """Return the indices of the titles that match `name`, or else its best alias."""
        titles = [_normalize_title(title) for title in self.titles]
        for pattern in [_normalize_title(name), *_ALIASES.get(name, ())]:
            indices = [i for i, title in enumerate(titles) if re.fullmatch(f"({pattern})s?", title)]
            if indices:
                return indices
        return []

    def get_column_indices(self, names: Sequence[str], path: Path) -> dict[str, int]:
        """Return the index of each of the columns `names` that exists.

        Raises `UserError`, naming the file `path`, if several titles match one name equally well.
        """
        column_indices = {}
        for name in names:
            indices = self.find_columns(name)
            if len(indices) > 1:
                titles = " and ".join(repr(self.titles[index]) for index in indices)
                raise UserError(
                    f"{path} has several columns that may be the {name}: {titles}; name exactly "
                    f"one of them {name}"
                )
            if indices:
                column_indices[name] = indices[0]
        return column_indices


def parse_time_unit(title: str) -> Unit | None:
    """Return the unit that a time column's `title` states, as `time_ms` and `Time (s)` do."""
    match = re.fullmatch(_TIME_WITH_UNIT, _normalize_title(title))
    if not match or (_normalize_title(title) in ("times", "timestamps") and title.isalpha()):
        return None
    return next(unit for unit, names in _UNIT_NAMES.items() if re.fullmatch(names, match[1]))


def find_header(lines: Iterable[str], key_column: str) -> Header | None:
    """Return the one of `lines` with `key_column` and the most recognised columns, or None.

    Free text, such as a title, may precede the header.
    """
    best, best_count = None, 1
    for line_number, line in enumerate(lines, 1):
        if IMAGE_SUFFIX.search(line) and best:
            break  # the data rows have begun
        for delimiter in reversed(_DELIMITERS):  # on a tie, the last one tried wins
            header = Header(line_number, delimiter, split_line(line, delimiter))
            if not header.find_columns(key_column):
                continue
            count = sum(bool(header.find_columns(name)) for name in _ALIASES)
            is_prose = delimiter == " " and count < len(header.titles)
            # One recognised title is too little evidence to displace an earlier line.
            can_replace = count > 1 or not best or best.line_number == line_number
            if count >= best_count and can_replace and not is_prose:
                best, best_count = header, count
    return best


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells of the start of `line`, split at `delimiter`."""
    cells = csv.reader([line.strip("\r\n")[:10_000]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(cells, [])]


def _normalize_title(title: str) -> str:
    """Return `title` in lower case and US spelling, without spaces and punctuation."""
    return re.sub(r"[\s_.#*:\u200b\ufeff-]", "", title.lower()).replace("colour", "color")
