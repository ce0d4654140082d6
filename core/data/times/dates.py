"""Parses the date formats of spreadsheets, pandas, loggers and file names."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

type FieldOrder = Literal["day/month/year", "month/day/year", "year/month/day"]

FIELD_ORDERS: tuple[FieldOrder, ...] = ("day/month/year", "month/day/year", "year/month/day")

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
# Hours from UTC. CST, IST, BST and others that name several common zones are omitted.
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2},
    **{"EET": 2, "EEST": 3, "MSK": 3, "HKT": 8, "SGT": 8, "AWST": 8, "JST": 9, "KST": 9},
    **{"AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "EDT": -4, "EST": -5, "CDT": -5},
    **{"MDT": -6, "MST": -7, "PDT": -7, "PST": -8, "AKDT": -8, "AKST": -9, "HST": -10},
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY_FORMATS = (
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<year>\d{4})[-/._:年] ?(?P<month>\d\d?|[a-z]{3,9})[-/._:月] ?(?P<day>\d\d?)[.日]?",
    r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- /]?(?P<month>[a-z]{3,9})\.?,?[- /]?(?P<year>\d{4}|\d\d)",
    r"(?P<month>[a-z]{3,9})\.?[- ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[- ](?P<year>\d{4})",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",  # no locale has month.day.year
    r"(?P<first>\d\d?)[-/._](?P<second>\d\d?)[-/._](?P<third>\d{4}|\d\d)",
)
# One separator throughout, so that neither 14-59-58 nor 14:59-05 is misread.
_TIME_FORMAT = (
    r"(?:(?:,? (?:at |- )?|[T_:-])(?P<hour>\d\d?)(?P<separator>[-:._]|(?<=\d\d))(?P<minute>\d\d)"
    r"(?:(?P=separator)(?P<seconds>\d\d)"
    r"(?:(?:[.,]|(?:[:_]|(?<=-\d\d)-|(?<=\d{6})-?)(?=\d{3}(?:\d{3})?(?!\d)))(?P<fraction>\d+))?)?"
    r"(?: ?(?P<meridiem>[ap])\.? ?m\b\.?)?(?: ?(?P<zone>[-+a-z\[].*))?)?"
)
_FORMATS = [re.compile(_WEEKDAY + day + _TIME_FORMAT, re.I | re.ASCII) for day in _DAY_FORMATS]
# C's ctime and the `date` command put the year last: Tue Jan 5 14:59:58 JST 2027.
_YEAR_LAST = re.compile(rf"^({_WEEKDAY}[a-z]{{3}} \d\d?)( \d\d:.*)( \d{{4}})$", re.I)
_UTC_OFFSET = re.compile(
    r"(?:UTC|GMT)? ?([-+])(0?\d|1[0-4])(?::?([0-5]\d))?(?: ?[\[(].*| [A-Z]+)?", re.I
)


def parse_date(text: str, field_order: FieldOrder) -> str | None:
    """Return `text` in ISO 8601, or None if it is not a date.

    Args:
        text: A date, with an optional time of day and zone.
        field_order: Applies only where `text` does not show its order, as in 05/01/2027.

    Raises:
        ValueError: `text` has the form of a date, but a field or its zone is invalid.
    """
    text = _YEAR_LAST.sub(r"\1\3\2", text)
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _FORMATS)), None)
    if not match:
        return None
    fields = match.groupdict("")
    if "first" in fields:
        values = fields["first"], fields["second"], fields["third"]
        fields |= zip(field_order.split("/"), values, strict=True)
    if len(fields["year"]) == 1:
        raise ValueError("its year has one digit")
    year = int(fields["year"]) + (2000 if len(fields["year"]) == 2 else 0)
    date_time = datetime(year, _parse_month(fields["month"]), int(fields["day"]))
    if not fields["hour"]:
        return date_time.date().isoformat()
    date_time = date_time.replace(
        hour=_parse_hour(fields["hour"], fields["meridiem"]),
        minute=int(fields["minute"]),
        second=int(fields["seconds"] or 0),
        microsecond=int(fields["fraction"][:6].ljust(6, "0")),
    )
    return (_attach_zone(date_time, fields["zone"]) if fields["zone"] else date_time).isoformat()


def _parse_month(text: str) -> int:
    if text.isdecimal():
        return int(text)
    for number, name in enumerate(_MONTHS, 1):
        if name.startswith(text.lower()):
            return number
    raise ValueError(f"{text!r} is not an English month name")


def _parse_hour(text: str, meridiem: str) -> int:
    if not meridiem:
        return int(text)
    if not 1 <= int(text) <= 12:
        raise ValueError("with AM or PM, the hour must be in 1..12")
    return int(text) % 12 + (12 if meridiem.lower() == "p" else 0)


def _attach_zone(date_time: datetime, zone: str) -> datetime:
    """Return naive `date_time` in `zone`: an offset, an abbreviation, or a name like Asia/Tokyo."""
    if match := _UTC_OFFSET.fullmatch(zone):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return date_time.replace(tzinfo=timezone(-offset if match[1] == "-" else offset))
    name = zone.strip("[]").removeprefix("Z[")
    if (hours := _ZONE_HOURS.get(name.upper())) is not None:
        return date_time.replace(tzinfo=timezone(timedelta(hours=hours)) if hours else UTC)
    if re.fullmatch(r"[A-Za-z]+(/[\w+-]+){1,2}", name):
        with suppress(ZoneInfoNotFoundError, OSError):
            zoned = date_time.replace(tzinfo=ZoneInfo(name))
            if zoned.utcoffset() != zoned.replace(fold=1).utcoffset():
                raise ValueError(f"daylight saving time skips or repeats it in {name}")
            return zoned
    raise ValueError(f"the zone {zone!r} is unknown or ambiguous, unlike an offset such as +09:00")
