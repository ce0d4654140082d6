"""Canonical times: their value in seconds, and the clock that they were read from.

| Text | Clock type |
|---|---|
| A number below 1e8 | Elapsed seconds |
| 9 or 10, 13, 16 or 19 digits | Unix time in s, ms, us or ns |
| ISO 8601, or digits such as 20270105145958 | A date, with or without a zone |
"""

import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from greyreid.core.runtime.errors import UserError

type Texts = Sequence[str] | np.ndarray

MIN_UNIX_SECONDS = 1e8  # 1973; a smaller number counts from the start of a recording
NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d{1,3})?", re.ASCII)
# Stricter than `fromisoformat`, which reads 2027-01-05_14-20 as 14:00 in the zone -20:00.
ISO_DATE = re.compile(
    r"(?:\d{4}-(?:\d\d-\d\d|W\d\d-\d)|\d{8}(?=[T _-]))"
    r"(?:(?:[T _]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?|[T _-]\d{6}(?:[.,]\d+)?|T\d\d(?:\d\d)?$)"
    r"(?:Z|[-+](?:0\d|1[0-4])(?::?[0-5]\d)?)?)?",
    re.ASCII,
)

# The range of Unix time in each unit, by the number of units in a second.
_UNIX_RANGES = {
    1: (MIN_UNIX_SECONDS, 1e10),
    1e3: (1e12, 1e13),
    1e6: (1e15, 1e16),
    1e9: (1e18, 1e19),
}
# YYYYMMDDhhmmss with a fraction, or YYYYMMDDhhmm. Up to 2012 the latter is also YYMMDDhhmmss.
_COMPACT_DATE = re.compile(
    r"((?:199\d|20\d\d)\d{4})(\d{6})(?:\.?(\d{3}|\d{6})|\.(\d*))?"
    r"|(20(?:1[3-9]|[2-9]\d)\d{4})(\d{4})(?:\.0*)?"
)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _NAIVE_EPOCH.replace(tzinfo=UTC)


class ClockType(StrEnum):
    """The origin and scale of a time. Each value is its name in messages."""

    ELAPSED = "elapsed seconds"
    UNIX = "Unix time"
    NAIVE = "dates with no zone"
    ZONED = "dates with a zone"

    def is_comparable(self, other: "ClockType") -> bool:
        """Return whether times of this type and of `other` can be ordered."""
        return self is other or {self, other} == {ClockType.UNIX, ClockType.ZONED}


class Clock(NamedTuple):
    """A clock type, and the zone's offset from UTC in seconds, which is 0 unless `ZONED`."""

    clock_type: ClockType
    utc_offset: int = 0


_ELAPSED, _UNIX, _NAIVE = Clock(ClockType.ELAPSED), Clock(ClockType.UNIX), Clock(ClockType.NAIVE)


def to_seconds(texts: Texts) -> np.ndarray:
    """Return float64 [N]: the seconds of canonical `texts`, or NaN for an invalid text.

    Dates count from 1970. One with no zone is counted as if in UTC, on every computer.
    """
    texts = np.asarray(texts, object)
    seconds, has_text = np.full(len(texts), np.nan), texts != ""
    non_empty = texts[has_text]
    if (numbers := _convert_numbers(non_empty)) is not None:
        seconds[has_text] = numbers[0]
    else:
        seconds_by_text = {text: _convert_to_seconds(text) for text in dict.fromkeys(non_empty)}
        seconds[has_text] = np.fromiter(map(seconds_by_text.get, non_empty), float, len(non_empty))
    return seconds


def get_clock(text: str) -> Clock | None:
    """Return the clock of one canonical `text`, or None if it is not a time."""
    value = _parse_canonical(text)
    if isinstance(value, datetime):
        offset = value.utcoffset()
        return _NAIVE if offset is None else Clock(ClockType.ZONED, int(offset.total_seconds()))
    if value is None:
        return None
    return _ELAPSED if value < MIN_UNIX_SECONDS else _UNIX


def get_clocks(texts: Texts) -> set[Clock]:
    """Return the distinct clocks of canonical `texts`. Invalid texts are skipped."""
    return {clock for clock in scan_clocks(texts) if clock}


def scan_clocks(texts: Texts) -> set[Clock | None]:
    """Return the distinct clocks of `texts`, with None if one is neither empty nor canonical."""
    non_empty = list(filter(None, texts))
    if (numbers := _convert_numbers(non_empty)) is not None:
        return {_UNIX if is_unix else _ELAPSED for is_unix in np.unique(numbers[1])}
    if all(map(ISO_DATE.fullmatch, non_empty)):
        with suppress(ValueError):  # one text of each zone is enough
            zones = map(datetime.utcoffset, map(datetime.fromisoformat, non_empty))
            non_empty = list(dict(zip(zones, non_empty, strict=True)).values())
    return set(map(get_clock, set(non_empty)))


def require_comparable(clocks: Collection[Clock], subject: str) -> None:
    """Raise `UserError` unless the times of all `clocks` can be ordered.

    Args:
        clocks: Those of all times that would be compared.
        subject: What holds the times, for the message: "the gallery and site.csv".
    """
    clock_types = sorted({clock.clock_type for clock in clocks})
    if not all(clock_types[0].is_comparable(other) for other in clock_types):
        raise UserError(
            f"the times of {subject} mix {' and '.join(clock_types)}, which cannot be compared; "
            "write all as seconds from one start, as dates with no zone, or as dates with a zone"
        )


def add_seconds(start: str, seconds: float) -> str:
    """Return the time `seconds` after canonical `start`, on its clock, to a millisecond."""
    value = _parse_canonical(start)
    assert value is not None, start
    if isinstance(value, datetime):
        return (value + timedelta(seconds=round(seconds, 3))).isoformat(timespec="milliseconds")
    return f"{value + seconds:.3f}"


def _convert_numbers(texts: Texts) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the seconds [N] and an is-Unix mask [N], if all `texts` are elapsed or Unix times."""
    try:
        numbers = np.fromiter(map(float, texts), float, len(texts))
    except ValueError:
        return None
    # `float` accepts more than `NUMBER`, but one test of the joined texts clears most columns.
    joined = "," + ",".join(texts)
    is_plain = not joined.encode(errors="replace").translate(None, b"0123456789.,")
    if (not is_plain or ",." in joined) and not all(map(NUMBER.fullmatch, texts)):
        return None
    is_elapsed = abs(numbers) < MIN_UNIX_SECONDS
    seconds = np.where(is_elapsed, numbers, np.nan)
    for units_per_second, (low, high) in _UNIX_RANGES.items():
        np.divide(numbers, units_per_second, seconds, where=(low <= numbers) & (numbers < high))
    return None if np.isnan(seconds).any() else (seconds, ~is_elapsed)


def _convert_to_seconds(text: str) -> float:
    value = _parse_canonical(text)
    if isinstance(value, datetime):
        return (value - (_UTC_EPOCH if value.tzinfo else _NAIVE_EPOCH)).total_seconds()
    return math.nan if value is None else value


def _parse_canonical(text: str) -> datetime | float | None:
    """Return `text` as a date, as seconds, or None if it is not canonical."""
    if not ISO_DATE.fullmatch(text):
        if not NUMBER.fullmatch(text):
            return None
        if abs(number := float(text)) < MIN_UNIX_SECONDS:
            return number
        for units_per_second, (low, high) in _UNIX_RANGES.items():
            if low <= number < high:
                return number / units_per_second
        if not (match := _COMPACT_DATE.fullmatch(f"{Decimal(text):f}")):
            return None
        day, time, *fraction = filter(None, match.groups())
        text = ".".join([f"{day}T{time}", *fraction])
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None
