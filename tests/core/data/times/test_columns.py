"""A column of times in any format gives the right instants, or is rejected."""

import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from greyreid.core.data.times import (
    ClockType,
    TimeError,
    get_clock,
    get_clocks,
    parse_times,
    to_seconds,
)

HOUR, DAY = 3600, 86_400
MISSING_CELLS = ["", "NaT", "nan", "NULL", "#N/A", "<NA>"]


def format_serial_date(date_time):
    return f"{(date_time - datetime(1899, 12, 30)) / timedelta(days=1):.15g}"


def format_unix_time(date_time, exponent):
    return str(round(date_time.timestamp() * 1000) * 10**exponent // 1000)


# Formats that are never rejected, and those that may be.
NAIVE_FORMATS = [
    *("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S.%f", "%Y/%m/%d %H:%M:%S", "%Y:%m:%d %H:%M:%S"),
    *("%Y%m%d%H%M%S", "%Y%m%d%H%M%S%f", "%Y%m%d_%H%M%S", "%Y%m%d-%H%M%S", "%Y-%m-%d_%H-%M-%S"),
    *("%d.%m.%Y %H:%M:%S", "%d-%b-%Y %H:%M:%S", "%B %d, %Y %I:%M:%S %p", "%a %b %e %H:%M:%S %Y"),
    *("%Y-%m-%d %H:%M:%S,000", "%Y-%m-%d %H.%M.%S", "%Y年%-m月%-d日 %H:%M:%S"),
]
AMBIGUOUS_FORMATS = [
    *("%d/%m/%Y %H:%M:%S", "%-m/%-d/%Y %-I:%M:%S %p", "%d-%m-%Y %H:%M:%S", "%m/%d/%y %H:%M:%S"),
    *("%d/%m/%y %H:%M:%S", "%y-%m-%d %H:%M:%S", "%y%m%d%H%M%S", format_serial_date),
    lambda date_time: format_serial_date(date_time).replace(".", ","),
]
ZONED_FORMATS = [
    *("%Y-%m-%dT%H:%M:%S%:z", "%Y-%m-%d %H:%M:%S %z", "%a, %d %b %Y %H:%M:%S %z"),
    *("%Y-%m-%d %H:%M:%S %Z", "%a %b %d %Y %H:%M:%S GMT%z (Local Time)", "%Y%m%dT%H%M%S%z"),
    lambda date_time: f"{date_time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
    lambda date_time: f"{date_time.timestamp():.18e}",
    lambda date_time: f"{date_time.timestamp():,.0f}",
    lambda date_time: f"{date_time.timestamp() * 1000:.1f}",
    *(lambda date_time, e=exponent: format_unix_time(date_time, e) for exponent in (0, 3, 6, 9)),
]
ELAPSED_FORMATS = [
    str,
    "{:.3f}".format,
    "{:,.2f}".format,
    "{:.8E}".format,
    lambda seconds: f"{seconds:.2f}".replace(".", ","),
    lambda seconds: f"{seconds:,.2f}".translate(str.maketrans(",.", ".,")),
    lambda seconds: f"{seconds:,.2f}".translate(str.maketrans(",.", "\u202f,")),
    lambda seconds: str(timedelta(seconds=seconds)),
]


def format_column(values, time_format):
    return [time_format(v) if callable(time_format) else v.strftime(time_format) for v in values]


def check_column(rng, texts, expected_seconds, expected_types):
    missing_index = rng.randint(0, len(texts))
    parsed = parse_times(
        [*texts[:missing_index], rng.choice(MISSING_CELLS), *texts[missing_index:]]
    )
    expected = np.insert(np.array(expected_seconds, float), missing_index, np.nan)
    np.testing.assert_allclose(to_seconds(parsed), expected, 0, 1e-6, err_msg=str(texts))
    assert {clock.clock_type for clock in get_clocks(parsed)} <= expected_types, texts
    assert parse_times(parsed, "s") == parsed
    # A gallery converts its rows in chunks, so no text may depend on its neighbours.
    np.testing.assert_array_equal([to_seconds([text])[0] for text in parsed], to_seconds(parsed))


@pytest.mark.parametrize("seed", range(10))
def test_any_format_of_dates_gives_one_result_or_is_rejected(seed):
    rng, accepted_count = random.Random(seed), 0
    for _ in range(10):
        start = datetime(2021, 1, 1) + timedelta(seconds=rng.randrange(10 * 365 * DAY))
        span = rng.choice([60, HOUR, 3 * DAY, 90 * DAY])
        date_times = [
            start + timedelta(seconds=rng.randrange(span)) for _ in range(rng.randint(1, 9))
        ]
        expected = [date_time.replace(tzinfo=UTC).timestamp() for date_time in date_times]
        for time_format in NAIVE_FORMATS + AMBIGUOUS_FORMATS:
            try:
                check_column(
                    rng, format_column(date_times, time_format), expected, {ClockType.NAIVE}
                )
                accepted_count += time_format in AMBIGUOUS_FORMATS
            except TimeError:
                assert time_format in AMBIGUOUS_FORMATS

        zone = timezone(timedelta(minutes=rng.choice([-480, -210, 0, 60, 345, 540, 840])))
        zoned = [datetime.fromtimestamp(seconds, zone) for seconds in expected]
        for time_format in ZONED_FORMATS:
            texts = format_column(zoned, time_format)
            check_column(rng, texts, expected, {ClockType.ZONED, ClockType.UNIX})
    assert accepted_count >= 20


@pytest.mark.parametrize("seed", range(5))
def test_any_format_of_elapsed_seconds_gives_one_result(seed):
    rng = random.Random(seed)
    for limit in (10, 2000, 200_000):
        expected = [rng.randrange(4 * limit) / 4 for _ in range(rng.randint(5, 9))]
        for time_format in ELAPSED_FORMATS:
            check_column(rng, format_column(expected, time_format), expected, {ClockType.ELAPSED})


def test_corrupt_text_is_parsed_or_rejected_without_a_crash():
    rng, date_time = random.Random(0), datetime(2027, 1, 15, 12, 30, 45, tzinfo=UTC)
    for _ in range(3000):
        (text,) = format_column([date_time], rng.choice(NAIVE_FORMATS + ZONED_FORMATS))
        characters = list(text)
        for _ in range(rng.randint(1, 3)):
            characters[rng.randrange(len(text))] = rng.choice(["", "99", *"09-+.,:/_ eETZ\n\0٣"])
        try:
            (parsed,) = parse_times(["".join(characters)], rng.choice([None, "ms", "excel"]))
        except TimeError as error:
            assert error.text == "".join(characters)
        else:
            assert get_clock(parsed) and np.isfinite(to_seconds([parsed])[0])
