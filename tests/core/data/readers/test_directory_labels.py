"""Directory names give the right identities, cameras and tracks, or the tree is rejected."""

import pytest

from greyreid.core import Embeddings, UserError, index_folder
from greyreid.core.data.readers import read_data
from tests.core.data.readers.datasets import (
    IDENTITY_CAMERA_PAIRS,
    count_rows,
    count_splits,
    create_data_set,
    create_files,
    read_rows,
    write_image_tree,
)
from tests.support import make_train_arguments, write_random_identities, write_random_image


@pytest.mark.parametrize(
    ("source", "track_directory"),
    [
        ("", "cam1/{}"),
        ("", "site/cam1/{}"),
        ("", "cam1/person/{}"),
        ("", "cam1/exp/crops/person/{}"),
        ("", "cam1/2027-01-06/{}"),
        ("", "camera_exports/cam1/{}"),
        ("cam1", "cam1/{}"),
    ],
)
def test_single_camera_directory_is_a_camera_label(tmp_path, source, track_directory):
    create_files(tmp_path, [f"{track_directory.format(track)}/0.jpg" for track in (3, 4)])
    rows = read_data(tmp_path / source).train
    assert [list(column) for column in rows.labels[:3]] == [["", ""], ["cam1"] * 2, ["3", "4"]]


def test_wrapper_named_like_a_camera_does_not_override_file_names(tmp_path):
    name = "camera_exports/images/{id:04}/{id:04}_c{camera}_{n}.jpg"
    assert count_splits(read_data(create_data_set(tmp_path, name, name)))[0] == (120, 20, 3)


@pytest.mark.parametrize("group", ["{letter}", "cam{camera}", "{camera:03}"])
def test_split_with_a_level_above_its_identities_is_rejected(tmp_path, group):
    root = create_data_set(
        tmp_path / "prcc", "train/{id:03}/{letter}_{n}.jpg", f"test/{group}/{{id:03}}/{{n}}.jpg"
    )
    if group == "{camera:03}":  # these would otherwise be training identities too
        for camera in ("001", "002", "003"):
            (root / "test" / camera).rename(root / "test" / f"9{camera}")
    with pytest.raises(UserError, match=r"differ in depth.*data index.*\{split\}/\*\{identity:3\}"):
        read_data(root)


def test_suggested_pattern_reads_prcc(tmp_path):
    root = create_data_set(
        tmp_path / "prcc", "train/{id:03}/{letter}_{n}.jpg", "test/{letter}/{id:03}/{n}.jpg"
    )
    index_folder(root, "{split}/*{identity:3}/*", tmp_path / "t.csv")
    assert count_splits(read_data(tmp_path / "t.csv")) == [(72, 12, 0), (16, 8, 0), (32, 8, 0)]


def test_split_with_tracks_below_its_identities_is_read(tmp_path):
    create_data_set(tmp_path, "train/{id:03}/{letter}_{n}.jpg", "test/{id:03}/{camera}/{n}.jpg")
    assert count_splits(read_data(tmp_path)) == [(72, 12, 0), (24, 8, 0), (24, 8, 0)]


@pytest.mark.parametrize(
    "name",
    ["image/{id:05}{camera}{n}.jpg", "shots/{id}-{camera}-{n}.jpg", "a/{id}/{camera}{n}.jpg"],
)
def test_unknown_naming_is_rejected_with_data_index(tmp_path, name):
    create_data_set(tmp_path, name, name.replace("a/", "b/"))
    with pytest.raises(UserError, match="greyreid data index"):
        read_data(tmp_path).require_identities()


@pytest.mark.parametrize(
    "template",
    [
        "{split}/{identity:04}/{market}",
        "{split}/{market}",
        "{market}",
        "cam{camera}/{market}",
        "person {identity}/{market}",
        "p{identity}/cam{camera}/0.jpg",
        "wrapper/p{identity}/Camera {camera}/7/0.jpg",
    ],
)
def test_directory_and_file_names_give_identities_and_cameras(tmp_path, template):
    assert count_rows(write_image_tree(tmp_path, template)) == (20, 10, 2)


def test_directory_names_that_conflict_with_file_names_are_rejected(tmp_path):
    with pytest.raises(UserError, match="conflicting identities"):
        read_data(write_image_tree(tmp_path, "day{camera}/{market}"))


def test_date_in_a_file_name_is_not_an_identity(tmp_path):
    root = write_image_tree(tmp_path, "202401{identity:02}_c{camera}_x.jpg")
    assert count_rows(root) == (20, 0, 0)


@pytest.mark.parametrize(
    "template",
    [
        "cam{camera}/person/{identity}/0.jpg",
        "cam{camera}/{identity}/0.jpg",
        "door {camera}x/{identity}/0.jpg",
        "camera_a/crops/person/{identity}/{camera}.jpg",
        "track_{identity}/{camera}.jpg",
    ],
)
def test_tracker_output_has_tracks_and_no_identities(tmp_path, cli, template):
    rows = read_rows(root := write_image_tree(tmp_path / "out", template))
    assert not any(rows.identities) and all(rows.tracks)
    assert "tracks, not identities" in cli(*make_train_arguments(root, tmp_path / "run"), code=2)


def test_embed_stores_the_labels_that_the_reader_infers(trained_run, tmp_path, cli):
    tracked = write_image_tree(tmp_path / "tracks", "p{identity}/t{camera}/0.jpg")
    mixed = write_random_identities(tmp_path / "mixed", 3, 2)
    write_random_image(mixed / "p1" / "later" / "0.jpg")
    for source, expected in [
        (tracked, {(f"p{identity}", f"t{camera}") for identity, camera in IDENTITY_CAMERA_PAIRS}),
        (tracked / "p1", {("p1", "t1"), ("p1", "t2")}),
        (mixed, {("p0", ""), ("p1", ""), ("p2", ""), ("p1", "later")}),
    ]:
        cli("embed", trained_run, source, "--out", out := tmp_path / f"{source.name}.npz")
        for rows in (Embeddings.load(out).labels, read_rows(source)):
            assert set(zip(rows.identities, rows.tracks, strict=True)) == expected
