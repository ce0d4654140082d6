"""Times in a CSV file or a path pattern give the right instants, or are rejected by line."""

import csv

import numpy as np
import pytest

from greyreid.core import UserError, index_folder
from greyreid.core.data.readers import read_data
from greyreid.core.data.times import (
    to_seconds,
)
from greyreid.core.data.tracks import group_tracks
from tests.support import write_random_image

NOON = 1_799_150_400  # 2027-01-05T12:00:00Z
HOUR, DAY = 3600, 86_400


def read_times(directory, cells, title="time"):
    with open(directory / "t.csv", "w", encoding="utf-8", newline="") as file:
        rows = [(f"{index}.jpg", "door", 7, cell) for index, cell in enumerate(cells)]
        csv.writer(file).writerows([("path", "camera", "track", title), *rows])
    return read_data(directory / "t.csv", quiet=True).train


@pytest.mark.parametrize(
    ("title", "cells", "expected"),
    [
        ("time", [1799150400000, 1799150405000], [NOON, NOON + 5]),
        ("time", [1799150400000000000, 1799150405], [NOON, NOON + 5]),
        ("time", ["20270105145959", "20270105150000"], [NOON + 3 * HOUR - 1, NOON + 3 * HOUR]),
        ("time", ["46392.5", "46392.5000578704"], [NOON, NOON + 5]),
        ("time", ["15/01/2027 12:00:00", "NaT"], [NOON + 10 * DAY, np.nan]),
        ("time", ["1/15/2027 12:00 AM", "1/15/2027 12:01 a.m."], [1799971200, 1799971260]),
        ("time", ["2027/01/05 12:00:00", ""], [NOON, np.nan]),
        ("time", ["1200,25", "1,200"], [1200.25, 1.2]),
        ("time", ["2027-01-05 21:00 JST", "2027-01-05 07:00 America/New_York"], [NOON, NOON]),
        ("time", ["0 days 00:20:00.250000", "0:20:01"], [1200.25, 1201]),
        ("time", ["45000.04", "45000.08"], [45000.04, 45000.08]),
        ("time", ["45000.000", "45001.000"], [45000, 45001]),
        ("time", ["20270105", "20270105"], [NOON - 12 * HOUR] * 2),
        ("time_s", ["46392", "46393"], [46392, 46393]),
        ("time", ["46392.5000578704", "46392.5208333333"], [NOON + 5, NOON + 1800]),
        ("time_excel", ["46392.5"], [NOON]),
        ("Timestamp (ms)", ["0", "40", "3000000"], [0, 0.04, 3000]),
        ("time_ns", ["0", "1200250000000"], [0, 1200.25]),
    ],
)
def test_table_times_have_the_right_instants_and_form_one_track(tmp_path, title, cells, expected):
    rows = read_times(tmp_path, cells, title)
    np.testing.assert_allclose(to_seconds(rows.times), expected, 0, 1e-6)
    assert len(group_tracks(rows)[1]) == 1


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["05/01/2027 12:00"], "line 2: .* 2027-01-05T12:00:00 with .* or 2027-05-01T12:00:00"),
        (["13/01/2027", "01/13/2027"], "line 3: .* day/month/year of earlier rows"),
        (["999", "1,200"], "line 3: .* ambiguous: 1200 .* or 1.200"),
        (["45000.0333333333", "45000.0666666667"], "line 2: .* time_s or time_excel"),
        (["46392,5"], "line 2: .* time_s or time_excel"),
        (["12.5", "", "2027-01-05T12:00"], "line 4: .* mix dates with no zone and elapsed"),
        (["2027-01-05T12:00", "2027-01-05T12:00Z"], "line 3: .* mix dates with a zone and dates"),
        (["0", "40000000", "120000000"], "line 4: .* time_ms"),
        (["1.79915E+12"], "line 2: .* rounded by a spreadsheet"),
        (["59:58.0"], "line 2: .* cannot be read"),
        (["270105145958"], "line 2: .* neither a valid YYYYMMDDhhmmss"),
        (["2701051459"], "line 2: .* Unix time, or the digits of a date"),
        (["2027-01-05", "2027-02-30"], "line 3: .* cannot be read"),
        (["2027-01-05 12:00 CST"], "line 2: .* zone 'CST' is unknown or ambiguous"),
        (["2027-10-31 02:30 Europe/Berlin"], "line 2: .*daylight saving"),
        (["5", "inf"], "line 3: .* cannot be read"),
    ],
)
def test_ambiguous_or_invalid_table_times_are_rejected_by_line(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        read_times(tmp_path, cells)


@pytest.mark.parametrize(
    ("time_cells", "expected"),
    [(["12:00:05", "", "1:00 PM"], [NOON + 5, np.nan, NOON + HOUR]), (["1", "2", "3"], [1, 2, 3])],
)
def test_date_column_joins_only_times_of_day(tmp_path, time_cells, expected):
    lines = [f"{index}.jpg,2027/01/05,{cell}" for index, cell in enumerate(time_cells)]
    (tmp_path / "t.csv").write_text("\n".join(["path,Date,Time", *lines]))
    np.testing.assert_array_equal(to_seconds(read_data(tmp_path / "t.csv").train.times), expected)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("1/20270105{}.jpg", "{track}/{time}.jpg"),
        ("2027-01-05/1/{}.jpg", "{date}/{track}/{time}.*"),
    ],
)
def test_pattern_times_cross_the_hour_within_one_track(tmp_path, name, pattern):
    for time_of_day in ("145959", "150000"):
        write_random_image(tmp_path / "crops" / name.format(time_of_day))
    index_folder(tmp_path / "crops", pattern, tmp_path / "t.csv")
    rows = read_data(tmp_path / "t.csv").train
    assert to_seconds(rows.times).tolist() == [NOON + 3 * HOUR - 1, NOON + 3 * HOUR]
    assert len(group_tracks(rows)[1]) == 1

    write_random_image(tmp_path / "crops" / name.format("late"))
    with pytest.raises(UserError, match=r"late\.jpg: the time"):
        index_folder(tmp_path / "crops", pattern, tmp_path / "t.csv")
