"""Time-valued options are parsed on the clock of the data, or rejected."""

from datetime import UTC, datetime

import pytest

from greyreid.core import UserError
from greyreid.core.data.times import (
    add_seconds,
    get_clocks,
    parse_bound,
    parse_time,
    to_seconds,
)

NOON = 1_799_150_400  # 2027-01-05T12:00:00Z
HOUR, DAY = 3600, 86_400


ELAPSED, UNIX, NAIVE = ["12.5"], ["1799150400000"], ["2027-01-05T12:00"]
TOKYO, BERLIN = ["2027-01-05T23:00+09:00"], ["2027-01-05T12:00+01:00", "2027-07-05T12:00+02:00"]


@pytest.mark.parametrize(
    ("value", "times", "expected"),
    [
        (90.5, ELAPSED, 90.5),
        ("46392", ELAPSED, 46392),
        ("0:01:30", ELAPSED, 90),
        (0, NAIVE, 0),
        (NOON, TOKYO, NOON),
        ("1799150400000", UNIX, NOON),
        ("2027-01-05T12:00", UNIX, NOON),
        ("20270105120000", NAIVE, NOON),
        ("2027-01-06", TOKYO, NOON + 3 * HOUR),
        ("2027-01-05T13:00+01:00", BERLIN, NOON),
        (datetime(2027, 1, 5, 12, tzinfo=UTC), BERLIN, NOON),
        ("30d", BERLIN, NOON - 30 * DAY),
        ("90 min", UNIX, NOON - 90 * 60),
        ("12h", NAIVE, NOON - 24 * HOUR),  # at -12:00, the clock that is furthest behind
        ("2027-01-05T12:00", [], NOON),
    ],
)
def test_bound_is_read_on_the_clock_of_the_data(value, times, expected):
    assert parse_bound(value, get_clocks(times), "--before", now=NOON) == expected


def test_end_bound_includes_the_full_day_in_the_zone_of_the_data():
    bound = parse_bound("2027-01-05", get_clocks(TOKYO), "--until", is_end=True)
    last, following = to_seconds(["2027-01-05T23:59:59.999+09:00", "2027-01-06T00:00+09:00"])
    assert last < bound < following


@pytest.mark.parametrize(
    ("value", "times", "message"),
    [
        ("202701010000", ELAPSED, "may be YYYYMMDDhhmm"),
        ("202701010000", NAIVE, "may be YYYYMMDDhhmm"),
        ("2027010100", UNIX, "digits of a date"),
        ("9999999999", UNIX, "over a year from now"),
        ("20270101", ELAPSED, "which are elapsed seconds"),
        ("2027-01-01", ELAPSED, "which are elapsed seconds"),
        (NOON, ELAPSED, "which are elapsed seconds"),
        ("30d", ELAPSED, "is an age"),
        ("2027", TOKYO, "not elapsed seconds"),
        ("2027-01-06", BERLIN, r"add the zone, as in 2027-01-06T00:00:00\+02:00"),
        ("2027-01-06T00:00Z", NAIVE, "pass a date with no zone"),
        ("05/01/2027", NAIVE, "ambiguous"),
        ("6m", UNIX, "is not an age"),
        ("-3d", UNIX, "is not an age"),
        ("nan", UNIX, "is not a time"),
        ("yesterday", UNIX, "cannot be read"),
        ("2027-01-06", ELAPSED + NAIVE, "mix"),
    ],
)
def test_ambiguous_or_invalid_bound_is_rejected(value, times, message):
    with pytest.raises(UserError, match=message):
        parse_bound(value, get_clocks(times), "--before", now=NOON)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("1200,25", "1201.750"),
        ("1799150400000", "1799150401.500"),
        ("20270105235959", "2027-01-06T00:00:00.500"),
        ("5 Jan 2027 9:30 pm JST", "2027-01-05T21:30:01.500+09:00"),
    ],
)
def test_start_keeps_its_clock(start, expected):
    assert add_seconds(parse_time(start, "--start"), 1.5) == expected
