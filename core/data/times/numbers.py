"""Parses numeric times: digit grouping, units, durations, and spreadsheet serial dates."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

import numpy as np

from greyreid.core.data.times.canonical import MIN_UNIX_SECONDS, NUMBER

type DecimalMark = Literal[".", ","]
type Unit = Literal["s", "ms", "us", "ns", "excel"]

DECIMAL_MARKS: tuple[DecimalMark, ...] = (".", ",")
SECONDS_PER_DAY = 86_400

_UNIT_EXPONENTS = {"ms": -3, "us": -6, "ns": -9}
_SERIAL_EPOCH = datetime(1899, 12, 30)
_SERIAL_RANGE = (40_179, 54_789)  # 2010 to 2049; as seconds, 11.2 to 15.2 hours
_MAX_SERIAL_SPAN = 1000  # days
_MAX_SERIAL_STEP = 0.002  # 3 minutes as days; as seconds, 500 frames a second
_GROUPED_NUMBERS = {
    mark: re.compile(
        rf"([-+]?)([1-9]\d{{0,2}}([{separator} '\u2019])\d{{3}}(?:\3\d{{3}})*|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}](\d*))?([eE][-+]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, separator in [(".", ","), (",", ".")]
}
_DURATION = re.compile(r"(?:(\d{1,4}) days?,? )?(\d{1,4}):([0-5]\d):([0-5]\d)(?:[.,](\d+))?")
_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d{1,8})?E\+\d\d")  # fewer digits than whole seconds take


def parse_number(text: str, decimal_mark: DecimalMark) -> str | None:
    """Return `text` with a decimal point and no grouping, or None if it is not a number."""
    if not (match := _GROUPED_NUMBERS[decimal_mark].fullmatch(text)):
        return None
    sign, digits, _, fraction, exponent = match.groups("")
    if decimal_mark == "." and NUMBER.fullmatch(text):
        return text
    integer_part = sign.strip("+") + (re.sub(r"\D", "", digits) or "0")
    return f"{integer_part}.{fraction}{exponent}" if fraction else integer_part + exponent


def parse_duration(text: str) -> str | None:
    """Return the seconds in `text`, such as 0:20:00.25 or pandas' 0 days 00:20:00, or None."""
    if not (match := _DURATION.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (int(field or 0) for field in match.groups()[:4])
    total = days * SECONDS_PER_DAY + hours * 3600 + minutes * 60 + seconds
    return f"{total}.{match[5]}" if match[5] else str(total)


def is_rounded(text: str) -> bool:
    """Return whether a spreadsheet has rounded `text` to a few digits, as in 1.79915E+12."""
    if not _ROUNDED_NUMBER.fullmatch(text):
        return False
    return float(text.replace(",", ".")) >= MIN_UNIX_SECONDS


def convert_unit(number: str, unit: Unit) -> str:
    """Return the canonical time for `number` of `unit`. A serial date is rounded to 1 ms."""
    if unit == "excel":
        milliseconds = round(Decimal(number) * SECONDS_PER_DAY * 1000)
        date_time = _SERIAL_EPOCH + timedelta(milliseconds=milliseconds)
        return date_time.isoformat(timespec="milliseconds" if date_time.microsecond else "seconds")
    return number if unit == "s" else f"{Decimal(number).scaleb(_UNIT_EXPONENTS[unit]):f}"


def infer_unit(texts: Sequence[str]) -> Unit | None:
    """Return whether canonical `texts`, none empty, are serial dates ("excel") or not ("s").

    Returns None where both interpretations are plausible.
    """
    low, high = _SERIAL_RANGE
    if not texts or not all(NUMBER.fullmatch(text) and low <= float(text) < high for text in texts):
        return "s"
    values = np.array(texts, float)
    # `data crop` writes three decimals, which as days would resolve only 86 seconds.
    if np.ptp(values) > _MAX_SERIAL_SPAN or all(text[-4:-3] == "." for text in texts):
        return "s"
    are_integer_hours = np.array_equal(values * 24, (values * 24).round())
    if np.array_equal(values, values.round(3)) and not are_integer_hours:
        return "s"
    steps = np.diff(np.unique(values))
    if len(steps) and np.median(steps) < _MAX_SERIAL_STEP:
        return "excel"
    # As days, frame times such as k/30 are whole seconds too, but on a much coarser grid.
    seconds = values * SECONDS_PER_DAY
    grid = np.gcd.reduce(seconds.round().astype(np.int64), initial=SECONDS_PER_DAY)
    are_integer_seconds = np.allclose(seconds, seconds.round(), rtol=0, atol=1e-4)
    return "excel" if are_integer_seconds and grid < _MAX_SERIAL_STEP * SECONDS_PER_DAY else None
