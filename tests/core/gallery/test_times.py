"""A gallery compares times by their instants, whichever release stored them."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from greyreid.core import (
    Embeddings,
    UserError,
    build_gallery,
    list_gallery,
    open_gallery,
    remove_from_gallery,
    search,
)
from tests.core.gallery.galleries import (
    MODEL,
    both_gallery_types,
    list_rows,
    read_files,
    write_format_1,
    write_table,
)

pytestmark = both_gallery_types

# Two tracks of four images, on 5 January 2027 and on a later day.
ZONED = [f"2027-01-0{start}:0{n}+09:00" for start in ("5T23:00", "6T08:30") for n in range(4)]
MILLISECONDS = [str(start + 5000 * n) for start in (1799150400000, 1799323200000) for n in range(4)]
COMPACT = [f"2027010{day}{time}" for day in "57" for time in (145958, 145959, 150000, 150001)]
COMPACT_DAYS = ["20270105"] * 4 + ["20270107"] * 4


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def append_times(gallery, times, camera="door"):
    rows = [(f"{camera}{n}.jpg", camera, n // 4, time) for n, time in enumerate(times)]
    table = write_table(f"{camera}.csv", "camera,track,time", rows)
    return build_gallery(MODEL, table, gallery, append=True)


def search_rows(gallery, **options):
    (matches,) = search(MODEL, "door0.jpg", gallery, top=99, by="image", **options)
    return sorted(match.row for match in matches)


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize("times", [ZONED, MILLISECONDS, COMPACT, COMPACT_DAYS], ids=lambda t: t[0])
def test_bounds_select_by_instant_in_each_time_format(gallery, times, is_format_1, tmp_path):
    if is_format_1:
        paths, tracks = [f"door{n}.jpg" for n in range(8)], np.arange(8) // 4
        write_format_1(gallery, paths, cameras=["door"] * 8, tracks=tracks, times=times)
    else:
        append_times(gallery, times)
    files, features = read_files(tmp_path), Embeddings.load(gallery).features
    opened = open_gallery(gallery)
    assert search_rows(opened, since="2027-01-06") == [4, 5, 6, 7]
    assert search_rows(opened, until="2027-01-05") == [0, 1, 2, 3]
    assert [match.images for match in search(MODEL, "door0.jpg", opened)[0]] == [4, 4]
    assert list_gallery(gallery)["tracks"] == 2
    assert remove_from_gallery(gallery, before="2027-01-06", dry_run=True) == 4
    assert read_files(tmp_path) == files
    with pytest.raises(UserError, match="--before 202701010000"):
        remove_from_gallery(gallery, before="202701010000")
    assert remove_from_gallery(gallery, before="2027-01-06") == 4
    np.testing.assert_equal(Embeddings.load(gallery).features, features[4:])
    assert list_gallery(gallery)["tracks"] == 1
    if gallery == "store":
        assert search_rows(opened, since="2027-01-01") == [4, 5, 6, 7]


def test_bound_needs_a_zone_only_while_the_gallery_has_several(gallery):
    append_times(gallery, ZONED)
    append_times(gallery, ["2027-01-05T20:00:00-05:00"], "yard")
    with pytest.raises(UserError, match="add the zone"):
        remove_from_gallery(gallery, before="2027-01-06")
    assert remove_from_gallery(gallery, before="2027-01-06T00:00+09:00", dry_run=True) == 4
    remove_from_gallery(gallery, camera="yard")
    assert remove_from_gallery(gallery, before="2027-01-06") == 4


def test_age_is_relative_to_now(cli, gallery):
    append_times(gallery, [(datetime.now(UTC) - timedelta(d)).isoformat() for d in (31, 29, 1)])
    assert search_rows(gallery, since="2d") == [2]
    assert cli("gallery", "remove", gallery, "--before", "30d", "--json")["removed"] == 1


def test_seconds_and_dates_do_not_mix(gallery):
    append_times(gallery, ["12.5", "80"])
    with pytest.raises(UserError, match="mix dates with a zone and elapsed seconds"):
        append_times(gallery, ZONED, "yard")
    summary = list_gallery(gallery)
    assert (summary["images"], summary["unfinished"]) == (2, False)
    append_times(gallery, ZONED[:2])  # the same images, now all with dates
    assert append_times(gallery, MILLISECONDS, "yard").total == 10


def test_format_1_mix_of_seconds_and_dates_stays_usable(cli, gallery):
    paths, times = [f"door{n}.jpg" for n in range(4)], ["12", "80", *ZONED[3:5]]
    write_format_1(gallery, paths, times=times)
    assert search_rows(gallery, since=50) == [1]
    summary = cli("gallery", "remove", gallery, "--before", 20270106, "--json")
    assert (summary["removed"], summary["skipped_without_time"]) == (1, 2)
    assert append_times(gallery, ZONED[:1], "yard").total == 4


def test_rows_with_no_time_are_counted(cli, gallery, caplog):
    append_times(gallery, [*ZONED[3:5], "", ""])
    append_times(gallery, [""], "yard")
    for cameras, count in [((), 3), ("door", 2)]:
        assert search_rows(gallery, since="2027-01-06", camera=cameras) == [1]
        assert f"{count} images have no time" in caplog.text
    output = cli("gallery", "remove", gallery, "--before", "2027-01-06")
    assert "Removed 1 images" in output and "Kept 3 images that have no time" in output
    assert list_rows(gallery, "times") == ["", "", "", ZONED[4]]


@pytest.mark.parametrize("times", [["10", ""], ["", "10"]])
def test_row_with_no_time_joins_its_track_across_appends(gallery, times):
    for index, time in enumerate(times):
        table = write_table(
            f"{index}.csv", "camera,track,time", [(f"{index}.jpg", "door", 7, time)]
        )
        build_gallery(MODEL, table, gallery, append=True)
    (matches,) = search(MODEL, "0.jpg", gallery, by="track")
    assert [match.images for match in matches] == [2]


def test_array_name_determines_the_unit_of_its_times(gallery):
    np.savez("foreign.npz", features=np.eye(2), time_ms=[1500, 90_000])
    assert list(map(float, Embeddings.load("foreign.npz").labels.times)) == [1.5, 90]
