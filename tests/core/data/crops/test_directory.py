"""A crop directory grows by cameras and videos, keeps deletions, and shows if it is unfinished."""

import json
import multiprocessing
import os
import shutil
import signal

import pytest
from PIL import Image

from greyreid.core import Embeddings, UserError, crop_tracks
from greyreid.core.data.crops.directory import erase_crops
from greyreid.core.data.crops.records import find_crop_directory
from greyreid.core.data.readers import read_data
from greyreid.core.data.video import cropping
from tests.core.data.videos import encode_video, read_verified_crops, write_file, write_mot_file

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture
def site(tmp_path):
    return tmp_path / "data" / "site"


@pytest.fixture
def add_crops(tmp_path, site):
    """A function that crops 16 boxes of track 7 and 5 of track 12 into `site`."""
    boxes = write_mot_file(tmp_path / "boxes.txt")
    write_file(tmp_path / "door.mp4", encode_video())
    write_file(tmp_path / "later.mp4", encode_video(b_frames=2))

    def crop_video(camera="door", video="door.mp4", **options):
        return crop_tracks(tmp_path / video, boxes, camera, site, **options)

    return crop_video


def list_crops(directory):
    return sorted(directory.rglob("*.jpg"))


def run_until_killed(function, owner, name, call_count):
    """Run `function` in a process that gets SIGKILL at that call of `owner.name`."""

    def run_with_kill():
        original, calls = getattr(owner, name), iter(range(1, call_count))

        def count_call(*arguments, **options):
            if next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        setattr(owner, name, count_call)
        function()

    process = multiprocessing.get_context("fork").Process(target=run_with_kill)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_cameras_and_their_later_videos_accumulate(add_crops, site):
    add_crops()
    add_crops("=yard 2")
    with pytest.raises(UserError, match=r"crops of door\.mp4.*--start"):
        add_crops(video="later.mp4")
    with pytest.raises(UserError, match="other frames, boxes or settings"):
        add_crops(per_track=4)
    for _ in range(2):
        add_crops(video="later.mp4", start="3600")
    rows = read_verified_crops(site)[0]
    assert len(set(zip(rows.cameras, rows.tracks, strict=True))) == 6
    assert rows.times[rows.tracks == "video2-7"].astype(float).min() == 3600
    shutil.rmtree(site / "door")
    assert set(read_data(site).train.cameras) == {"=yard 2"}
    add_crops(per_track=4)
    assert len(read_verified_crops(site)[0]) == 21 + 8


@pytest.mark.parametrize("camera", ["", "..", "a/b", "a\nb", "tracks.csv", "taken"])
def test_camera_cannot_overwrite_other_files(add_crops, site, camera):
    write_file(site / "taken/notes.txt", "")
    with pytest.raises(UserError, match=r"not a valid directory name|not empty"):
        add_crops(camera)
    assert not list_crops(site.parent)


@pytest.mark.parametrize(("first", "second"), [("door", "DOOR"), ("cam1", "cam_01")])
def test_second_spelling_of_a_camera_is_rejected(add_crops, site, first, second):
    add_crops(first)
    with pytest.raises(UserError, match=f"pass --camera {first} if '{second}' is the same"):
        add_crops(second)
    assert not (site / second).exists()


@pytest.mark.parametrize("start", [None, "90", "2027-01-05T10:00+09:00"])
def test_start_on_another_clock_is_rejected(add_crops, site, start):
    add_crops(start="2027-01-05T10:00")
    with pytest.raises(UserError, match=r"--start.* mix .*dates with no zone"):
        add_crops("yard", start=start)
    assert not (site / "yard").exists()
    assert add_crops("yard", start="5 Jan 2027 11:00").crops == 21


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_track": 10**22}, "--per-track must be from 2"),
        ({"per_track": 1}, "--per-track must be from 2"),
        ({"first_frame": 10**22}, "--first-frame must be"),
        ({"frame_stride": 0}, "--frame-stride must be"),
        ({"box_format": "coco"}, "--box-format must be one of mot, xyxy"),
        ({"start": "202701010000"}, "--start 202701010000 may be"),
        ({"class_name": "car"}, "none is car"),
    ],
)
def test_invalid_option_is_rejected_before_anything_is_written(add_crops, site, options, message):
    with pytest.raises(UserError, match=message):
        add_crops(**options)
    assert not site.exists()


def test_boxes_of_another_video_are_rejected(tmp_path, add_crops, site):
    write_file(tmp_path / "boxes.txt", "1,7,900,400,30,60\n")
    with pytest.raises(UserError, match=r"1 are outside.*160×96"):
        add_crops()
    assert not site.exists()


def test_track_deleted_manually_stays_deleted_and_commands_keep_working(
    add_crops, site, tmp_path, trained_run, cli
):
    add_crops()
    add_crops("yard")
    shutil.rmtree(site / "door/7")
    cli("embed", trained_run, site, "--out", tmp_path / "gallery", "--append")
    assert len(Embeddings.load(tmp_path / "gallery")) == 26
    cli("link", trained_run, "--data", site, "--out", tmp_path / "people.csv", "--threshold", 0.9)
    assert len(read_data(tmp_path / "people.csv").train) == 26

    result = add_crops()
    assert (result.crops, result.tracks, result.deleted) == (5, 1, 16)
    with pytest.raises(UserError, match="would restore them"):
        add_crops(per_track=4, start="3600")
    assert len(list_crops(site)) == 26 and "door/7" not in (site / "tracks.csv").read_text()


def test_complete_video_does_not_extend_a_deleted_track(tmp_path, add_crops, site):
    video = encode_video(indices=range(60), parameters="crf=1")
    write_file(tmp_path / "door.mp4", video[: len(video) * 4 // 5])
    with pytest.raises(UserError, match="truncated"):
        add_crops()
    shutil.rmtree(site / "door/7")
    write_file(tmp_path / "door.mp4", video)
    assert add_crops().deleted == 16
    assert not (site / "door/7").exists()


def test_erased_crops_leave_no_file_row_or_time(tmp_path, add_crops, site):
    add_crops(start="5000")
    paths = list_crops(site / "door/12")
    assert find_crop_directory(paths[0]) == site
    with pytest.raises(UserError, match="not written by `data crop`"):
        erase_crops([*paths, write_file(tmp_path / "a/b/c/000001.jpg", "")])
    run_until_killed(lambda: erase_crops(paths), os, "unlink", 3)
    assert (erase_crops(paths), erase_crops(paths)) == (3, 0)
    assert add_crops(start="5000").deleted == 5
    assert not (site / "door/12").exists() and "door/12" not in (site / "tracks.csv").read_text()
    assert "5002.100" not in (site / "door/.clip-1.json").read_text()


@pytest.mark.parametrize("is_first_video", [True, False])
@pytest.mark.parametrize(
    "kill_point",
    [(Image, "fromarray", 12), (cropping, "write_track_table", 1)],
    ids=["crop", "table"],
)
def test_killed_command_leaves_the_directory_unfinished_until_it_is_repeated(
    add_crops, site, is_first_video, kill_point
):
    if not is_first_video:
        add_crops()
    run_until_killed(lambda: add_crops(video="later.mp4", start="3600"), *kill_point)
    with pytest.raises(UserError, match="is unfinished"):
        read_data(site)
    add_crops("yard")  # another camera's command does not clear the mark
    for path in (site, site / "tracks.csv", site / "door", site.parent):
        with pytest.raises(UserError, match=r"is unfinished: `data crop` of later\.mp4"):
            read_data(path)
    add_crops(video="later.mp4", start="3600")
    assert len(read_verified_crops(site)[0]) == (42 if is_first_video else 63)


def test_directory_of_format_1_opens_resumes_and_grows(tmp_path, add_crops, site):
    """The record is as format 1's writer left it, when killed after the first of these frames."""
    (images := tmp_path / "images").mkdir()
    for index in range(4):
        Image.new("RGB", (160, 96), (4 * index,) * 3).save(images / f"{index + 1}.png")
    boxes = write_file(
        tmp_path / "old.txt",
        "1,7,50.3,4,30.2,60\n4,12,90,4,30,60\n4,7,50.5,4,30,60\n3,12,90,4,30,60\n",
    )
    record = {"format": 1, "number": 1, "name": "images", "start": "0"}
    record |= {
        "video": "842ea368e73d280b8e5c5d92b8c995bf",
        "plan": "1d98cd526f16bbc846a75be25d084f05",
    }
    write_file(
        site / "door/.clip-1.json", json.dumps(record | {"times": {"7/000001.jpg": "0.000"}})
    )
    shutil.copy(images / "1.png", write_file(site / "door/7/000001.jpg", ""))
    with pytest.raises(UserError, match="is unfinished"):
        read_data(site)
    assert crop_tracks(images, boxes, "door", site).crops == 4
    assert (site / "door/7/000001.jpg").read_bytes() == (images / "1.png").read_bytes()
    add_crops(start="3600")
    assert set(read_verified_crops(site)[0].tracks) == {"7", "12", "video2-7", "video2-12"}
