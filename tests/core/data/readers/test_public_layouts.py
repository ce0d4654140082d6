"""The conventions of the public benchmarks: distractors, junk, and labels in file names."""

import shutil

import pytest

from greyreid.core.data.readers import read_data
from tests.core.data.readers.datasets import (
    IDENTITY_CAMERA_PAIRS,
    count_splits,
    create_data_set,
    create_files,
)


def test_mars_has_identities_cameras_tracks_and_distractors(tmp_path):
    name = "/{id:04}/{id:04}C{camera}T000{camera}F00{n}.jpg"
    create_data_set(tmp_path, "bbox_train" + name, "bbox_test" + name)
    extras = ["00-1/00-1C1T0001F001.jpg", "0000/0000C1T0001F001.jpg", "0000/0000C2T0002F001.jpg"]
    create_files(tmp_path / "bbox_test", extras)
    data = read_data(tmp_path)
    assert count_splits(data) == [(72, 12, 3), (24, 8, 3), (26, 9, 3)]
    assert (len(set(data.train.tracks)), len(data.junk)) == (36, 1)


@pytest.mark.parametrize("source", ["", "campus"])
def test_cuhk01_has_identities_and_two_cameras(tmp_path, source):
    names = [f"{identity:04}{n:03}.png" for identity in (1, 2) for n in (1, 2, 3, 4)]
    create_files(tmp_path / "campus", [*names, "Thumbs.db"])
    rows = read_data(tmp_path / source).train
    assert list(rows.identities) == ["0001"] * 4 + ["0002"] * 4
    assert list(rows.cameras) == list("11221122")


def test_identity_0_is_distinct_in_training_and_test(tmp_path):
    for identity, camera in IDENTITY_CAMERA_PAIRS:
        split_name = "query" if camera == 1 else "bounding_box_test"
        create_files(tmp_path / split_name, [f"{identity - 1:04}_c{camera}s1_0.jpg"])
    assert len(read_data(tmp_path).query) == 10  # with a query, 0 is not the distractor label
    # In MSMT17 under Market-1501's names, both splits are numbered from 0.
    names = [f"{identity - 1:04}_c{camera}_0.jpg" for identity, camera in IDENTITY_CAMERA_PAIRS[:8]]
    create_files(tmp_path / "bounding_box_train", names)
    data = read_data(tmp_path)
    assert data.train.get_counts()["identities"] == 4
    assert not set(data.train.identities) & set(data.gallery.identities)


def test_junk_is_excluded_and_distractors_stay_in_the_gallery(synthetic_dataset, tmp_path):
    root = shutil.copytree(synthetic_dataset, tmp_path / "data")
    create_files(root / "bounding_box_test", ["-1_c1s1_1_00.jpg", "0000_c1s1_1_00.jpg"])
    create_files(root / "images", ["0000_c2s1_1_00.jpg"])
    assert read_data(root).gallery.get_counts() == {"images": 74, "identities": 9, "cameras": 6}
