"""Readers reject an unfinished crop directory, and skip deleted crops."""

import shutil

import pytest

from greyreid.core import UserError
from greyreid.core.data.crops.directory import write_track_table
from greyreid.core.data.crops.records import ClipRecord
from greyreid.core.data.readers import read_data
from tests.core.data.readers.datasets import (
    create_files,
)


@pytest.fixture
def site(tmp_path):
    times = {f"{track}/00000{n}.jpg": f"{n}.000" for track in (1, 2) for n in (1, 2)}
    camera_directory = create_files(tmp_path / "site" / "door", times)
    ClipRecord(1, "door.mp4", "", "", "0", times).write_record(camera_directory)
    write_track_table(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.parametrize("source", ["", "tracks.csv", "door", ".."])
@pytest.mark.parametrize("has_table", [True, False])
def test_unfinished_crop_directory_is_rejected(site, source, has_table):
    ClipRecord.read_records(site / "door")[0].mark_unfinished(site / "door")
    if not has_table and source != "tracks.csv":
        (site / "tracks.csv").unlink()
    with pytest.raises(UserError, match="is unfinished"):
        read_data(site / source)


@pytest.mark.parametrize("source", ["", "tracks.csv"])
def test_deleted_crops_are_excluded(site, source):
    shutil.rmtree(site / "door" / "1")
    data = read_data(site / source)
    assert (list(data.train.tracks), list(data.train.times)) == (["2", "2"], ["1.000", "2.000"])
    assert "2 deleted crops are excluded" in data.interpretation
