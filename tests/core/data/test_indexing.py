"""`data index` builds a table from image paths and a pattern."""

import csv
import shutil

import pytest
from PIL import Image

from greyreid.core import UserError, index_folder
from greyreid.core.data.readers import read_data


@pytest.fixture
def write_crops(tmp_path):
    def write_images(*names):
        for name in names:
            (path := tmp_path / "crops" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 8)).save(path, "PNG")
        return tmp_path / "crops"

    return write_images


@pytest.mark.parametrize(
    ("name", "pattern", "labels"),
    [
        ("door/17/a/1.png", "{camera}/{track}/*", {"camera": "door", "track": "17"}),
        ("0012003.png", "{identity:4}{camera:3}.png", {"identity": "0012", "camera": "003"}),
        ("x/y/Ana_c2_7_1.png", "*/{identity}_c{camera}_*", {"identity": "Ana", "camera": "2"}),
        ("a_b/a_b_12.5.png", "{track}/{track}_{time}.png", {"track": "a_b", "time": "12.5"}),
        ("query/(1)+[2].png", "./{split}/({track})+*", {"split": "query", "track": "1"}),
        ("Zoe\u0308 é/1.png", "{identity} e\u0301/*", {"identity": "Zoë"}),
    ],
)
def test_pattern_fields_become_columns(write_crops, tmp_path, name, pattern, labels):
    index_folder(write_crops(name), pattern, tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        assert list(csv.DictReader(file)) == [{"path": f"crops/{name}"} | labels]


def test_table_round_trips_at_any_location_with_formulas_escaped(write_crops, tmp_path, cli):
    directory = write_crops("=door/1/a.png", "=door/2/a.png", "yard, left/1/a.png", "stray.png")
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "away")
    for out in (directory / "t.csv", tmp_path / "link" / "t.csv"):
        output = cli("data", "index", directory, "--pattern", "{camera}/{track}/*", "--out", out)
        assert "3 images, 2 cameras, 3 tracks" in output
        rows = read_data(out).train
        assert list(rows.cameras) == ["=door", "=door", "yard, left"] and not any(rows.identities)
        assert list(rows.paths) == sorted(map(str, directory.glob("*/*/*")))
        assert ",=door" not in out.read_text()
    moved = shutil.move(directory, tmp_path / "moved")
    assert read_data(moved / "t.csv").train.paths[0] == f"{moved}/=door/1/a.png"


def test_unmatched_images_are_logged(write_crops, tmp_path, caplog):
    index_folder(write_crops("a/1.png", "stray.png"), "{track}/*", tmp_path / "t.csv")
    assert "stray.png" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{person}/*", "not a valid field"),
        ("{camera/*", "not a valid field"),
        ("{camera:0}/*", "not a valid field"),
        ("*/*", "has no field"),
        ("{camera}{track}/*", "two adjacent parts"),
        ("{camera}*", "two adjacent parts"),
        ("*a" * 50 + "{track}", "the limit is 100"),
        ("{camera}/{track}/*", "a/1.png"),
    ],
)
def test_invalid_pattern_is_rejected_with_its_cause(write_crops, tmp_path, pattern, message):
    with pytest.raises(UserError, match=message):
        index_folder(write_crops("a/1.png"), pattern, tmp_path / "t.csv")
    assert not (tmp_path / "t.csv").exists()


def test_table_is_replaced_only_if_unedited(write_crops, tmp_path):
    directory, out = write_crops("a/1.png"), tmp_path / "t.csv"
    index_folder(directory, "{track}/*", out)
    index_folder(directory, "{identity}/*", out)
    out.write_text(edited := out.read_text().replace(",a", ",Ana"))
    with pytest.raises(UserError, match="not an unedited table"):
        index_folder(directory, "{identity}/*", out)
    assert out.read_text() == edited and "Ana" in edited
