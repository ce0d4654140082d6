"""Parses time-valued options: `--start`, and the bounds `--before`, `--since` and `--until`."""

import math
import re
import time
from collections.abc import Collection
from datetime import UTC, datetime, timedelta, timezone

from greyreid.core.data.times.canonical import (
    Clock,
    ClockType,
    get_clock,
    require_comparable,
    to_seconds,
)
from greyreid.core.data.times.columns import TimeError, parse_times
from greyreid.core.data.times.numbers import SECONDS_PER_DAY
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_AGE = re.compile(r"(\d{1,4}(?:\.\d+)?) ?(s|min|h|d|w|seconds?|minutes?|hours?|days?|weeks?)", re.I)
_AGE_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": SECONDS_PER_DAY, "w": 7 * SECONDS_PER_DAY}
_DATE_ONLY = re.compile(r"\d{4}-(\d\d-\d\d|W\d\d-\d)")
_MIN_UTC_OFFSET, _MAX_UTC_OFFSET = -12 * 3600, 14 * 3600  # of any zone
_MAX_FUTURE_SECONDS = 366 * SECONDS_PER_DAY


def parse_time(value: object, option: str) -> str:
    """Return the canonical text of `value`, or raise a `UserError` that names `option`."""
    text = str(value).strip()
    if re.fullmatch(r"\d{12}(\.0)?", text):
        raise UserError(
            f"{option} {text} may be YYYYMMDDhhmm, YYMMDDhhmmss or Unix milliseconds; write a "
            "date such as 2027-01-05T14:30"
        )
    try:
        # An option is typed, so it is never a spreadsheet's serial date.
        (canonical,) = parse_times([text], None if re.fullmatch(r"\d{8,}", text) else "s")
    except TimeError as error:
        raise UserError(f"{option}: {error}") from None
    if not canonical:
        raise UserError(f"{option} {text!r} is not a time; pass seconds, or a date like 2027-01-05")
    return canonical


def parse_bound(
    value: object,
    clocks: Collection[Clock],
    option: str,
    *,
    is_end: bool = False,
    now: float | None = None,
) -> float:
    """Return the bound `value` on the scale that `to_seconds` gives the data's times.

    Args:
        value: A time in any supported format, or an age such as 30d. A date with no zone is read
            in the data's zone, which for Unix time is UTC.
        clocks: Those of the data's times; with none, any valid `value` is accepted.
        option: The option's name, for messages.
        is_end: The bound is the last time included, so a day with no hour means its end.
        now: The Unix time that an age counts back from; by default the present.

    Raises:
        UserError: `value` is invalid or ambiguous, or cannot be compared with `clocks`.
    """
    require_comparable(clocks, "the data")
    now = time.time() if now is None else now
    clock_types = {clock.clock_type for clock in clocks}
    if age := _AGE.fullmatch(str(value).strip()):
        seconds = now - float(age[1]) * _AGE_UNIT_SECONDS[age[2][0].lower()]
        return _convert_age_bound(seconds, clock_types, f"{option} {value}", is_end)
    if re.fullmatch(r"-?[\d.]+ ?[a-z]+", str(value).strip(), re.IGNORECASE):
        raise UserError(f"{option} {value} is not an age; use 90min, 12h, 30d, 2w or similar")

    text = parse_time(value, option)
    clock, seconds = get_clock(text), float(to_seconds([text])[0])
    assert clock is not None
    if clock.clock_type is ClockType.UNIX and not is_end and seconds > now + _MAX_FUTURE_SECONDS:
        raise UserError(
            f"{option} {value} is Unix time for {datetime.fromtimestamp(seconds, UTC):%Y-%m-%d}, "
            "over a year from now; write a date such as 2027-01-05T14:30"
        )
    if clock.clock_type is ClockType.NAIVE and clock_types & {ClockType.UNIX, ClockType.ZONED}:
        seconds -= _get_single_offset(clocks, text, option)
    elif seconds and not all(map(clock.clock_type.is_comparable, clock_types)):
        raise UserError(
            f"{option} {value} cannot be compared with the data's times, which are "
            f"{' and '.join(sorted(clock_types))}, not {clock.clock_type}; "
            f"{_suggest_bound(clock_types)}"
        )
    if is_end and _DATE_ONLY.fullmatch(text):
        return math.nextafter(seconds + SECONDS_PER_DAY, -math.inf)
    return seconds


def _convert_age_bound(
    seconds: float, clock_types: set[ClockType], subject: str, is_end: bool
) -> float:
    """Return the bound for the Unix time `seconds`, on a clock of `clock_types`."""
    if ClockType.ELAPSED in clock_types:
        raise UserError(
            f"{subject} is an age, but the data's times are elapsed seconds and not dates; "
            f"{_suggest_bound(clock_types)}"
        )
    if ClockType.NAIVE not in clock_types:
        return seconds
    # Whatever their zone, no row that is too recent is erased, and no row in range is missed.
    seconds += _MAX_UTC_OFFSET if is_end else _MIN_UTC_OFFSET
    logger.warning(
        f"the data's times have no zone, so {subject} is read as "
        f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M}, the "
        f"{'latest' if is_end else 'earliest'} that it can be in any zone; pass a date "
        "for an exact bound."
    )
    return seconds


def _get_single_offset(clocks: Collection[Clock], text: str, option: str) -> int:
    """Return the UTC offset that all `clocks` share, in which the date `text` is then read."""
    offsets = sorted({clock.utc_offset for clock in clocks})
    if len(offsets) > 1:
        zones = [timezone(timedelta(seconds=offset)) for offset in offsets]
        date_time = datetime.fromtimestamp(to_seconds([text])[0], UTC).replace(tzinfo=zones[-1])
        raise UserError(
            f"{option} {text} has no zone, and the data's times have several "
            f"({', '.join(map(str, zones))}); add the zone, as in {date_time.isoformat()}"
        )
    return offsets[0]


def _suggest_bound(clock_types: set[ClockType]) -> str:
    if ClockType.ELAPSED in clock_types:
        return "pass seconds, such as 90.5"
    zone = " with no zone" if ClockType.NAIVE in clock_types else ""
    return f"pass a date{zone}, such as 2027-01-05T14:30"
