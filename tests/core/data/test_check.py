"""`data check` reports every problem of a dataset before training starts."""

import shutil

import numpy as np
import pytest
from PIL import Image

from greyreid.core.data.hashes import hash_files
from tests.support import make_train_arguments, write_random_image


@pytest.fixture
def data(synthetic_dataset, tmp_path):
    return shutil.copytree(synthetic_dataset, tmp_path / "data")


def test_json_has_the_counts_of_each_split(synthetic_dataset, cli):
    result = cli("data", "check", synthetic_dataset, "--json")
    assert result["train"] == {"images": 96, "identities": 8, "cameras": 6}
    assert (result["query"]["images"], result["gallery"]["images"]) == (24, 72)
    assert result["problems"] == []
    assert "set batch.identities=8 or less" in result["warnings"][0]


def test_all_unreadable_files_are_listed_before_training(data, tmp_path, cli):
    paths = truncated, empty, text, dangling, oversized = sorted(data.glob("*/*.jpg"))[::40]
    truncated.write_bytes(truncated.read_bytes()[:-200])
    empty.write_bytes(b"")
    text.write_text("<html>")
    dangling.unlink()
    dangling.symlink_to("nowhere")
    Image.new("1", (9000, 9000)).save(oversized, "PNG")
    for command in (["data", "check", data], make_train_arguments(data, tmp_path / "run")):
        message = cli(*command, code=2)
        assert all(str(path) in message for path in paths)
    assert not (tmp_path / "run").exists()


def test_identity_and_image_leakage_are_errors(data, cli):
    training_image = min(data.glob("bounding_box_train/*"))
    shutil.copy(training_image, data / "bounding_box_test" / "0016_c1s1_999999_00.jpg")
    min(data.glob("query/*")).rename(data / "query" / "0001_c1s1_999999_00.jpg")
    message = cli("data", "check", data, code=2)
    assert "1 identities are in both training and test" in message
    assert (
        f"1 images are in both training and test; remove one copy:\n  {training_image}" in message
    )


def test_unmatched_queries_are_a_warning_unless_all_are_unmatched(data, cli):
    for path in data.glob("bounding_box_test/0009_*"):
        path.unlink()
    assert "3 of 24 queries cannot be scored" in cli("data", "check", data, "--json")["warnings"][0]
    for path in data.glob("query/001*"):
        path.unlink()
    assert "3 of 3 queries cannot be scored" in cli("data", "check", data, code=2)


def test_batch_with_more_identities_than_the_data_is_rejected(synthetic_dataset, tmp_path, cli):
    message = cli(*make_train_arguments(synthetic_dataset, tmp_path, "batch.identities=9"), code=2)
    assert "set batch.identities=8 or less" in message


def test_parallel_hashing_preserves_the_order_of_paths(synthetic_dataset):
    paths = np.array([str(path) for path in sorted(synthetic_dataset.glob("query/*"))], object)
    assert hash_files(np.tile(paths, 20)).tolist() == hash_files(paths).tolist() * 20


def test_track_with_two_identities_is_reported(tmp_path, cli):
    labels = [
        *(("Ana", "door", 1, 0), ("Bob", "door", 1, 1)),
        *(("Ana", "door", 2, 0), ("Bob", "yard", 2, 0)),  # another camera's track
        *(("Ana", "door", 3, 0), ("Bob", "door", 3, 9000)),  # a reused number
    ]
    lines = [
        ",".join(map(str, [write_random_image(tmp_path / f"{index}.jpg"), *row]))
        for index, row in enumerate(labels)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["path,identity,camera,track,time", *lines]))
    report = cli("data", "check", tmp_path / "t.csv", "--json", "data.test_fraction=0")
    (warning,) = [warning for warning in report["warnings"] if "more than one identity" in warning]
    assert warning.splitlines()[1:] == ["  track 1 of camera door: 'Ana', 'Bob'"]
