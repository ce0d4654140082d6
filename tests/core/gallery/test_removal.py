"""`gallery remove` removes exactly the selected rows, or rejects the ambiguity with options."""

import shlex
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from greyreid.core import Embeddings, Track, UserError, build_gallery, remove_from_gallery, search
from greyreid.core.gallery.query import list_query_images
from tests.core.gallery.galleries import (
    MODEL,
    both_gallery_types,
    list_rows,
    read_files,
    write_format_1,
    write_table,
    write_tracks,
)

pytestmark = both_gallery_types

DAYS = ("monday", "tuesday")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def append_days(gallery):
    for day in DAYS:
        write_tracks(f"{day}/cam1/7", f"{day}/cam2/8")
        build_gallery(MODEL, day, gallery, append=True)


def append_table(gallery, path, header, rows):
    return build_gallery(MODEL, write_table(path, header, rows), gallery, append=True)


def get_choices(cli, gallery, *options):
    """Return the options that the refusal of `options` lists for each candidate."""
    paths = list_rows(gallery)
    message = cli("gallery", "remove", gallery, *options, code=2)
    assert list_rows(gallery) == paths
    return [shlex.split(line) for line in message.splitlines() if line.startswith("  --")]


def assert_choices_select(cli, gallery, choices, expected_paths):
    """Each choice removes its own rows, and repeating it removes no other candidate."""
    assert len(choices) == len(expected_paths)
    for options, paths in zip(choices, expected_paths, strict=True):
        previous_paths = set(Embeddings.load(gallery).labels.paths)
        cli("gallery", "remove", gallery, *options)
        removed_paths = previous_paths - set(Embeddings.load(gallery).labels.paths)
        assert removed_paths == {str(Path(path).absolute()) for path in paths}
        assert "nothing was removed" in cli("gallery", "remove", gallery, *options, code=2)


@pytest.mark.parametrize("is_one_source", [False, True])
def test_track_name_of_two_days_is_refused_with_choices(cli, gallery, is_one_source):
    append_days(gallery)
    if is_one_source:
        rows = [(path, *path.parts[1:3]) for path in sorted(Path().glob("*day/*/*/*"))]
        append_table(gallery, "week.csv", "camera,track", rows)
    choices = get_choices(cli, gallery, "--camera", "cam1", "--track", 7)
    assert_choices_select(cli, gallery, choices, [write_tracks(f"{d}/cam1/7") for d in DAYS])
    assert remove_from_gallery(gallery, track="8", directory="tuesday") == 3


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("time", "2027-01-05T12:00:00", "2027-01-06T12:00:00"),
        ("time", "12.5", "9000"),
        ("identity", "Ana", "Ben"),
    ],
)
def test_track_name_is_split_by_time_and_by_identity(cli, gallery, header, first, second):
    rows = [("a.jpg", "door", 7, first), ("b.jpg", "door", 7, second), ("c.jpg", "door", 8, first)]
    append_table(gallery, "t.csv", f"camera,track,{header}", rows)
    choices = get_choices(cli, gallery, "--camera", "door", "--track", 7)
    assert_choices_select(cli, gallery, choices, [["a.jpg"], ["b.jpg"]])


def test_track_continues_across_sources_only_by_its_dates(cli, gallery):
    for name, time in [("a", "2027-01-05T12:59:59"), ("b", "2027-01-05T13:00:01")]:
        rows = [(f"{name}7.jpg", "door", 7, time), (f"{name}8.jpg", "door", 8, "")]
        append_table(gallery, f"{name}.csv", "camera,track,time", rows)
    assert remove_from_gallery(gallery, camera="door", track="7", dry_run=True) == 2
    choices = get_choices(cli, gallery, "--track", 8)
    assert_choices_select(cli, gallery, choices, [["a8.jpg"], ["b8.jpg"]])


def test_junk_image_does_not_make_its_track_ambiguous(gallery):
    rows = [("a.jpg", "Ana", "door", 7), ("b.jpg", -1, "door", 7), ("c.jpg", "Ben", "door", 8)]
    append_table(gallery, "t.csv", "identity,camera,track", rows)
    assert remove_from_gallery(gallery, camera="door", track="7") == 2


def test_search_chooses_among_tracks_of_one_name_by_row(gallery):
    rows = [(f"{n}.jpg", "door", 7, time) for n, time in enumerate([0, 1, 9000, 9001, 9002])]
    append_table(gallery, "t.csv", "camera,track,time", rows)
    with pytest.raises(UserError, match=r"(?s)--track-row 0: 2 images.*--track-row 2: 3 images"):
        search(MODEL, Track("door", "7"), gallery)
    ((match,),) = search(MODEL, Track(row=3), gallery)
    assert match.images == len(list_query_images(Track(row=1), gallery)) == 2
    (matches,) = search(MODEL, Track(row=3), gallery, by="image")
    assert sorted(match.row for match in matches) == [0, 1]
    with pytest.raises(UserError, match="no track of row"):
        search(MODEL, Track(row=10**30), gallery)


@pytest.mark.parametrize("table_name", ["{day}.csv", "people.csv"])
@pytest.mark.parametrize("identity", ["person-00001", "17"])
def test_numbered_identity_of_two_sources_is_refused(cli, gallery, table_name, identity):
    for day in DAYS:
        rows = [
            (f"{day}-{n}.jpg", identity) for n, identity in enumerate([identity, identity, "Ana"])
        ]
        append_table(gallery, table_name.format(day=day), "identity", rows)
    assert remove_from_gallery(gallery, identity=identity, all_matches=True, dry_run=True) == 4
    choices = get_choices(cli, gallery, "--identity", identity)
    assert_choices_select(cli, gallery, choices, [[f"{d}-0.jpg", f"{d}-1.jpg"] for d in DAYS])


@pytest.mark.parametrize("identity", ["Ana Müller", "person-3f9a2c1b-00001"])
def test_unique_identity_is_removed_from_all_days(cli, gallery, identity):
    for day in DAYS:
        rows = [(f"{day}/a.jpg", identity), (f"{day}/b.jpg", "Ben")]
        append_table(gallery, f"{day}.csv", "identity", rows)
    output = cli("gallery", "remove", gallery, "--identity", identity)
    assert "Removed 2 images" in output and "monday.csv (1)" in output
    assert list_rows(gallery, "identities") == ["Ben", "Ben"]


def test_identity_belongs_to_the_source_that_last_set_it(gallery):
    append_days(gallery)
    paths = sorted(Path().glob("*day/*/*/*"))
    append_table(gallery, "people.csv", "identity", [(p, f"p{p.parent.name}") for p in paths])
    append_days(gallery)  # with no identities
    assert remove_from_gallery(gallery, identity="p7") == 6


@pytest.mark.parametrize(
    ("directories", "times"),
    [
        (["monday/cam1/7", "monday/cam2/8", "tuesday/cam1/7", "tuesday/cam2/8"], [""] * 4),
        (["site/cam1/7", "site/cam2/8"] * 2, [f"2027-01-0{d}T1{h}:00" for d in "45" for h in "03"]),
    ],
)
def test_format_1_runs_are_distinguished_by_directory_or_time(cli, gallery, directories, times):
    paths = [f"{directory}/{n}.jpg" for n, directory in enumerate(directories)]
    labels = {"cameras": ["cam1", "cam2"] * 2, "tracks": ["7", "8"] * 2, "times": times}
    identities = ["person-00001"] * 4 + ["person-00002"]
    labels = {name: [*column, column[0]] for name, column in labels.items()}
    write_format_1(gallery, [*paths, "other.jpg"], identities=identities, **labels)
    assert remove_from_gallery(gallery, identity="person-00002", dry_run=True) == 1
    choices = get_choices(cli, gallery, "--identity", "person-00001")
    assert_choices_select(cli, gallery, choices, [paths[:2], paths[2:]])


def test_joined_galleries_keep_separate_sources(cli, gallery):
    for day in DAYS:
        write_format_1(f"{day}.npz", [f"{day}-1.jpg", f"{day}-2.jpg"], identities=["p1", "p2"])
    append_table("wednesday.npz", "wednesday.csv", "identity", [("wednesday-1.jpg", "p1")])
    for day in ("wednesday", *DAYS):
        build_gallery(MODEL, f"{day}.npz", gallery, append=True)
    choices = get_choices(cli, gallery, "--identity", "p1")
    assert_choices_select(cli, gallery, choices, [[f"{d}-1.jpg"] for d in ("wednesday", *DAYS)])


def test_spellings_of_a_name_are_listed(cli, gallery):
    identities = ["Ana", "ana", "Ana", unicodedata.normalize("NFD", "José"), "José", "Ben"]
    cameras = ["door", "DOOR", "door", "yard", "yard", "yard"]
    write_format_1(gallery, [f"{n}.jpg" for n in range(6)], identities=identities, cameras=cameras)
    assert len(search(MODEL, "0.jpg", gallery, camera="door")[0]) == 3
    assert len(search(MODEL, "0.jpg", gallery, not_camera="DOOR")[0]) == 3
    assert get_choices(cli, gallery, "--identity", "ben") == [["--identity", "Ben", "--exact"]]
    assert len(get_choices(cli, gallery, "--camera", "door")) == 2
    assert remove_from_gallery(gallery, identity="Ana", all_matches=True, dry_run=True) == 3
    for name in identities[3:5]:
        assert remove_from_gallery(gallery, identity=name, dry_run=True) == 2
    choices = get_choices(cli, gallery, "--identity", "Ana")
    assert_choices_select(cli, gallery, choices, [["0.jpg", "2.jpg"], ["1.jpg"]])


@pytest.mark.parametrize("layout", ["two sources", "one table", "format 1", "one camera each"])
def test_missing_refuses_a_source_that_has_moved(cli, gallery, layout):
    paths = write_tracks(*(f"{day}/{track}" for day in DAYS for track in ("cam1/7", "cam2/8")))
    cameras, tracks = zip(*(path.parts[1:3] for path in paths), strict=True)
    moved = "tuesday"
    if layout == "two sources":
        append_days(gallery)
    elif layout == "one table":
        append_table(gallery, "t.csv", "camera,track", zip(paths, cameras, tracks, strict=True))
    elif layout == "format 1":
        write_format_1(gallery, paths, cameras=cameras, tracks=tracks)
    else:
        moved = "tuesday/cam2"
        for index in range(0, 12, 3):
            rows = [(path, cameras[index], tracks[index]) for path in paths[index : index + 3]]
            append_table(gallery, f"{index}.csv", "camera,track", rows)
    Path(moved).rename("elsewhere")
    paths[0].unlink()
    (choice,) = get_choices(cli, gallery, "--missing")
    assert remove_from_gallery(gallery, missing=True, directory="monday") == 1
    removed_count = cli("gallery", "remove", gallery, *choice, "--json")["removed"]
    assert removed_count == len(list(Path("elsewhere").rglob("*.jpg")))


def test_missing_removes_deleted_tracks_and_single_images(gallery):
    append_days(gallery)
    shutil.copy("monday/cam2/8/0.jpg", extra := "monday/cam2/8/extra.jpg")
    build_gallery(MODEL, extra, gallery, append=True)
    Path(extra).unlink()
    shutil.rmtree("monday/cam1/7")
    assert remove_from_gallery(gallery, missing=True) == 4


def test_dry_run_reports_the_removal_and_changes_no_byte(cli, gallery, tmp_path):
    append_days(gallery)
    features, files = Embeddings.load(gallery).features, read_files(tmp_path)
    command = ["gallery", "remove", gallery, "--camera", "cam1"]
    assert "Would remove 6 images" in cli(*command, "--dry-run")
    preview = cli(*command, "--dry-run", "--json")
    assert read_files(tmp_path) == files
    assert preview["sources"] == {str(tmp_path / day): 3 for day in DAYS}
    assert cli(*command, "--json") == preview | {"dry_run": False}
    np.testing.assert_equal(Embeddings.load(gallery).features, features[[3, 4, 5, 9, 10, 11]])
