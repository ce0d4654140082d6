"""`gallery remove --delete-crops` deletes the crops, and no input restores an erased identity."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from greyreid.core import UserError, build_gallery, crop_tracks, remove_from_gallery
from greyreid.core.gallery import removal
from greyreid.core.gallery.ingest import EmbedSummary
from tests.core.gallery.galleries import (
    MODEL,
    both_gallery_types,
    list_rows,
    read_files,
    write_tracks,
)
from tests.support import write_random_image

pytestmark = both_gallery_types

FRAME_COUNT = 4


def crop_site():
    crop_tracks("frames", "boxes.txt", "door", "site", start="2020-01-05T12:00:00+09:00", fps=1)


def list_crops():
    return sorted(str(path.relative_to("site/door")) for path in Path("site").rglob("*.jpg"))


def get_track_crops(track):
    return [f"{track}/{frame:06}.jpg" for frame in range(1, FRAME_COUNT + 1)]


@pytest.fixture(autouse=True)
def write_site(tmp_path, monkeypatch):
    """Write the tracks 7 and 8 of the camera `door` to `site`."""
    monkeypatch.chdir(tmp_path)
    Path("frames").mkdir()
    boxes = []
    for frame in range(1, FRAME_COUNT + 1):
        pixels = np.random.default_rng(frame).integers(256, size=(6, 10, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((160, 96)).save(f"frames/{frame}.png")
        boxes += [f"{frame},{t},{left},4,30,60,0.9,-1,-1,-1\n" for t, left in [(7, 5), (8, 90)]]
    Path("boxes.txt").write_text("".join(boxes))
    crop_site()


def test_erased_track_is_not_restored_from_any_source(cli, gallery, tmp_path):
    build_gallery(MODEL, "site", gallery)
    build_gallery(MODEL, gallery, "backup.npz")
    shutil.copytree("site", "copy")
    Path("table.csv").write_text("path\n" + "".join(f"site/door/{name}\n" for name in list_crops()))
    command = ["gallery", "remove", gallery, "--camera", "door", "--track", 7, "--delete-crops"]
    files = read_files(tmp_path)
    assert "Would delete 4 crops" in cli(*command, "--dry-run")
    assert read_files(tmp_path) == files
    assert "Deleted 4 crops" in cli(*command)
    crop_site()
    assert list_crops() == get_track_crops(8)
    for source, erased_count in [("site", 0), ("table.csv", 0), ("backup.npz", 4)]:
        assert build_gallery(MODEL, source, gallery, append=True) == EmbedSummary(
            0, 4, 0, erased_count
        )
    build_gallery(MODEL, gallery, "converted")
    growth = build_gallery(MODEL, "copy", "converted", append=True)
    assert growth.describe_dropped_images() == [
        "Skipped 4 images that `gallery remove --delete-crops` erased."
    ]
    assert set(list_rows("converted", "tracks")) == {"8"}


def test_repeat_finishes_a_removal_that_was_killed_after_the_crops(gallery, monkeypatch):
    build_gallery(MODEL, "site", gallery)
    erase_crops = removal.erase_crops

    def erase_and_exit(paths):
        erase_crops(paths)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(removal, "erase_crops", erase_and_exit)
        remove_from_gallery(gallery, track="7", delete_crops=True)
    assert len(list_rows(gallery)) == 8
    assert remove_from_gallery(gallery, track="7", delete_crops=True) == 4
    assert list_rows(gallery) == [f"site/door/{name}" for name in get_track_crops(8)]
    assert list_crops() == get_track_crops(8)


def test_crops_that_were_never_embedded_are_deleted_with_their_track(gallery):
    rows = ["7/000001.jpg,Ana", "8/000001.jpg,Ana", "8/000002.jpg,Ben"]
    Path("t.csv").write_text("path,identity\n" + "".join(f"site/door/{row}\n" for row in rows))
    build_gallery(MODEL, "t.csv", gallery)
    assert remove_from_gallery(gallery, identity="Ana", delete_crops=True) == 2
    assert list_crops() == get_track_crops(8)[1:]


def test_retention_deletes_only_old_crops(cli, gallery):
    build_gallery(MODEL, "site", gallery)
    command = ["gallery", "remove", gallery, "--delete-crops", "--json", "--before"]
    assert cli(*command, "2020-01-05T12:00:01")["deleted_crops"] == 2
    assert list_crops() == get_track_crops(7)[1:] + get_track_crops(8)[1:]
    assert cli(*command, "30d")["deleted_crops"] == 6
    assert list_crops() == []


def test_only_unchanged_files_of_data_crop_are_deleted(cli, gallery):
    external_paths = write_tracks("external/cam1/3", "external/cam2/4")
    for source in ("site", "external"):
        build_gallery(MODEL, source, gallery, append=True)
    with pytest.raises(UserError, match="that `data crop` wrote"):
        remove_from_gallery(gallery, camera="cam1", delete_crops=True)
    write_random_image("site/door/7/000002.jpg")  # overwrite it
    summary = cli("gallery", "remove", gallery, "--directory", ".", "--delete-crops", "--json")
    assert [summary[key] for key in ("removed", "deleted_crops", "kept_files")] == [14, 7, 7]
    assert list_crops() == ["7/000002.jpg"] and all(path.exists() for path in external_paths)


def test_unmounted_site_is_refused_and_deleted_crops_are_not(gallery):
    build_gallery(MODEL, "site", gallery)
    Path("site").rename("elsewhere")
    with pytest.raises(UserError, match="Mount"):
        remove_from_gallery(gallery, track="7", delete_crops=True)
    Path("elsewhere").rename("site")
    shutil.rmtree("site/door/7")
    assert build_gallery(MODEL, "site", gallery, append=True) == EmbedSummary(0, 8)
    shutil.rmtree("site/door/8")
    assert remove_from_gallery(gallery, missing=True) == 8
