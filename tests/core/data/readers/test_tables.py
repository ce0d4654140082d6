"""A CSV file's columns give the labels, splits and times, or the file is rejected."""

import pytest

from greyreid.core import UserError, index_folder
from greyreid.core.data.readers import read_data
from tests.core.data.readers.datasets import (
    IDENTITY_CAMERA_PAIRS,
    count_splits,
    create_data_set,
    write_label_table,
)
from tests.support import make_train_arguments


def test_data_check_states_used_and_ignored_columns(tmp_path, cli):
    path = write_label_table(tmp_path, "file,pid,cam,score", ",{identity},{camera},0.9")
    output = cli("data", "check", path)
    assert "camera from 'cam'" in output and "ignored columns 'score'" in output


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("path,id", ",{identity}{camera}", "row number"),
        ("path,label", ",person", "detector's class"),
    ],
)
def test_ambiguous_identity_column_is_rejected(tmp_path, header, cells, message):
    with pytest.raises(UserError, match=message):
        read_data(write_label_table(tmp_path, header, cells))


def test_missing_identity_error_lists_the_ignored_columns(tmp_path, cli):
    path = write_label_table(tmp_path, "path,wer,cam")
    message = cli(*make_train_arguments(path, tmp_path / "run"), code=2)
    assert "has no identity label" in message and "'wer'" in message


def test_open_metric_learning_table_has_splits_and_cameras(tmp_path):
    lines = ["label,path,split,is_query,is_gallery"]
    for identity, camera in IDENTITY_CAMERA_PAIRS:
        split_cells = "train,," if identity < 5 else f"validation,{camera == 1},True"
        lines.append(f"{identity},{identity:04}_c{camera}s1_000000_00.jpg,{split_cells}")
    (tmp_path / "df.csv").write_text("\n".join(lines))
    assert count_splits(read_data(tmp_path / "df.csv")) == [(8, 4, 2), (6, 6, 1), (12, 6, 2)]


@pytest.mark.parametrize("test_split", ["{role}", "test", "VAL", "bounding_box_test"])
def test_table_accepts_the_split_names_of_directories(tmp_path, test_split):
    name = "/{id:03}_{n}_c{camera}_{n:06}.png"
    root = create_data_set(tmp_path / "ltcc", "train" + name, test_split + name)
    index_folder(root, "{split}/{identity}_*_c{camera}_*", tmp_path / "t.csv")
    assert count_splits(read_data(tmp_path / "t.csv")) == [(72, 12, 3), (24, 8, 3), (24, 8, 3)]


def test_second_test_split_is_excluded_with_a_warning(tmp_path):
    (tmp_path / "t.csv").write_text("path,split\na.jpg,train\nb.jpg,val\nc.jpg,test\n")
    data = read_data(tmp_path / "t.csv")
    assert list(data.gallery.paths) == [f"{tmp_path}/c.jpg"]
    assert "1 rows of the split val are excluded" in data.warnings[0]


def test_times_are_preserved_in_search_results(trained_run, tmp_path, cli):
    cells = ",{camera},2027-01-{identity:02}T09:30:00"
    path, gallery = write_label_table(tmp_path, "path,camera,timestamp", cells), tmp_path / "g.npz"
    cli("embed", trained_run, path, "--out", gallery)
    (result,) = cli(
        "search", trained_run, tmp_path / "images/p3/1.jpg", "--gallery", gallery, "--json"
    )
    best_match = result["matches"][0]
    assert (best_match["time"], best_match["identity"]) == ("2027-01-03T09:30:00", None)
    path.write_text(path.read_text().replace("2027-01-03T", "3/1/27 "))
    with pytest.raises(UserError, match=r"line 6: the time .* is ambiguous"):
        read_data(path)
