"""Layout detection: one dataset is found, and ambiguous or unused input is reported."""

import pytest

from greyreid.core import UserError
from greyreid.core.data.readers import read_data
from tests.core.data.readers.datasets import (
    count_rows,
    create_files,
    create_link,
    write_image_tree,
)


def test_directory_with_two_data_sets_is_rejected_with_both(synthetic_dataset, tmp_path):
    for name in ("detected", "labeled"):
        create_link(tmp_path / name, synthetic_dataset)
    with pytest.raises(UserError, match=r"(?s)several ways.*detected.*labeled"):
        read_data(tmp_path)


def test_detected_table_must_list_every_image_of_its_directory(tmp_path):
    write_image_tree(tmp_path, "p{identity}/{camera}.jpg")
    (tmp_path / "notes.csv").write_bytes("Größe;Preis\n1;2".encode("cp1252"))
    assert count_rows(tmp_path) == (20, 10, 0)
    (tmp_path / "reviewed.csv").write_text("path,identity\np1/1.jpg,1\np2/1.jpg,2\n")
    with pytest.raises(UserError, match=r"(?s)several ways.*reviewed\.csv.*18 more images"):
        read_data(tmp_path)
    assert count_rows(tmp_path / "reviewed.csv") == (2, 2, 0)
    (tmp_path / "reviewed.csv").write_text("path,identity\np1/1.jpg,1\n", "utf-16")
    with pytest.raises(UserError, match="not UTF-8"):
        read_data(tmp_path)


def test_test_directory_is_split_into_queries_and_gallery(tmp_path):
    identities = ["train/p0", "train/p1", "train/p2", "test/q0", "test/q1"]
    create_files(tmp_path, [f"{name}/{index}.jpg" for name in identities for index in range(4)])
    assert list(map(len, read_data(tmp_path).splits.values())) == [12, 2, 6]


def test_unused_directories_and_similar_labels_give_warnings(tmp_path):
    directories = ("train/ana", "train/Ana", "train/ben", "train_all/ana")
    create_files(tmp_path, [f"{directory}/0.jpg" for directory in directories])
    unused_warning, spelling_warning = read_data(tmp_path).warnings
    assert "train_all" in unused_warning and "'Ana' and 'ana'" in spelling_warning


def test_link_cycles_and_run_directories_are_skipped(trained_run, tmp_path):
    create_files(tmp_path, ["ann/1.jpg", "bob/1.jpg"])
    create_link(tmp_path / "ann" / "up", tmp_path)
    create_link(tmp_path / "runs" / "first", trained_run)
    assert list(read_data(tmp_path).train.identities) == ["ann", "bob"]


@pytest.mark.parametrize("source", ["door.MP4", ""])
def test_video_is_rejected_with_a_hint_to_data_crop(tmp_path, source):
    (tmp_path / "door.MP4").write_bytes(b"\0\0\0\x20ftypisom\xff")
    with pytest.raises(UserError, match=r"door\.MP4 is a video.*greyreid data crop"):
        read_data(tmp_path / source)
