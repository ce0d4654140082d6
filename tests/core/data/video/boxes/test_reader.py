"""The reader states its interpretation, and rejects ambiguous or invalid files."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from greyreid.core import UserError
from greyreid.core.data.readers import read_data
from greyreid.core.data.video.selection import select_boxes
from tests.core.data.video.boxes.formats import (
    COLORS,
    FRAME_COUNT,
    HEIGHT,
    OBJECTS,
    PEDESTRIANS,
    VIDEO,
    WIDTH,
    assert_boxes_equal,
    read_file,
    write_box_rows,
)
from tests.core.data.videos import encode_video, write_file


def render_objects(index):
    pixels = np.full((HEIGHT, WIDTH, 3), 128, np.uint8)
    for box in OBJECTS[3 * index : 3 * index + 3]:
        left, top, right, bottom = box.corners
        pixels[top:bottom, left:right] = COLORS[box.track]
    return pixels


def test_command_crops_the_pedestrians_and_states_its_interpretation(tmp_path, cli):
    video = encode_video(indices=range(FRAME_COUNT), render=render_objects)
    rows = [
        [b.index // 5, b.track, *b.corners, 1, 2 - b.is_car, 1] for b in OBJECTS if b[0] % 5 == 0
    ]
    write_box_rows(tmp_path / "labels.txt", [["car"], ["shopper"]])
    boxes = write_box_rows(tmp_path / "boxes.txt", [*rows[3:], rows[-2]])
    command = ["data", "crop", write_file(tmp_path / "door.mp4", video), "--boxes", boxes]
    command += ["--camera", "door", "--out", tmp_path / "site", "--box-format", "xyxy"]
    command += ["--first-frame", 0, "--frame-stride", 5]
    assert "classes 1 car, 2 shopper" in cli(*command, code=2)
    assert "Cut 10 crops of 2 tracks" in cli(*command, "--class", "Shopper")
    crops = read_data(tmp_path / "site").train
    for path, track in zip(crops.paths, crops.tracks, strict=True):
        assert abs(np.asarray(Image.open(path), int) - COLORS[int(track)]).max() < 70
    assert (
        "(xyxy): columns frame, track, left, top, right, bottom; frames count from 0, one for "
        "every 5 of the video; class 2 shopper is kept; 10 boxes; rows dropped: 5 of other "
        "classes, 1 duplicated."
    ) in cli(*command, "--class", "2", "--per-track", 2, code=2)


@pytest.mark.parametrize(
    ("rows", "message", "options", "expected"),
    [
        (
            [[b.index + 1, b.track, *b.corners] for b in PEDESTRIANS],
            "--box-format xyxy",
            {"box_format": "xyxy"},
            PEDESTRIANS,
        ),
        (
            [[b.index // 5 + 1, *b[1:]] for b in PEDESTRIANS if b.index % 5 == 0],
            "exactly 1/5.*--frame-stride 5",
            {"frame_stride": 5},
            [box for box in PEDESTRIANS if box.index % 5 == 0],
        ),
        (
            [[3, b.track, b.index, *b[2:], -1, -1] for b in PEDESTRIANS[20:]],
            "--first-frame 0 or --first-frame 1",
            {"first_frame": 0},
            PEDESTRIANS[20:],
        ),
        (
            [b.to_mot_row(1, 2 - b.is_car, 1) for b in OBJECTS],  # CVAT's, without labels.txt
            "classes 1, 2.*--class",
            {"class_name": "2"},
            PEDESTRIANS,
        ),
        (
            [[4 + b.is_car, b.track, b.index, *b[2:], -1, -1] for b in OBJECTS],
            "cameras 4, 5; pass one of them as --camera",
            {"camera": "camera_0004"},
            PEDESTRIANS,
        ),
    ],
    ids=["corners", "stride", "ai-city-numbering", "class", "camera"],
)
def test_ambiguous_file_is_rejected_until_an_option_resolves_it(
    tmp_path, rows, message, options, expected
):
    path = write_box_rows(tmp_path / "boxes.txt", rows)
    with pytest.raises(UserError, match=message):
        read_file(path)
    assert_boxes_equal(read_file(path, **options), expected)


def test_duplicate_row_is_dropped_and_counted(tmp_path):
    rows = [box.to_mot_row() for box in [*PEDESTRIANS, PEDESTRIANS[30]._replace(top=12)]]
    assert_boxes_equal(boxes := read_file(write_box_rows(tmp_path / "b.txt", rows)), PEDESTRIANS)
    assert "rows dropped: 1 duplicated" in boxes.description


def test_large_file_takes_under_2_5_times_its_size_in_memory(tmp_path, monkeypatch):
    """That fits the limit of 1 GiB in 3 GB. The shortest rows take the most memory per byte."""
    monkeypatch.setattr("greyreid.core.data.video.selection.CHUNK_SIZE", 64)
    monkeypatch.setattr("greyreid.core.data.video.boxes.table.CHUNK_SIZE", 64)
    monkeypatch.setattr("greyreid.core.data.video.boxes.text_file.SAMPLED_ROW_COUNT", 64)
    rows = ((10_000 + n // 20, 100 + n % 20, 90, 0, 16, 32) for n in range(20_000))
    path = write_box_rows(tmp_path / "b.txt", rows)
    tracemalloc.start()
    try:
        selection = select_boxes(read_file(path, box_format="mot"), VIDEO.size, 16)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(selection.corners) == 20 * 16
    assert peak_bytes < 2.5 * path.stat().st_size


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no boxes"),
        ("frame,id,x,y,w,h\n", "contains no boxes"),
        ('[{"x_min": 1}]', "has no line of frame, track"),
        (b"\xff\xfe1\0", "not UTF-8"),
        ("1,7,50,4,30\n", "line 1: expected 6 values"),
        ("1,7,50,4,30,60,1\n2,7,50,4,3", "line 2: expected 7 values"),
        ("a,b,c,d,e,f\n1,7,50,4,30,60\n", "has the columns a, b, c"),
        ("x_min,y_min,x_max,y_max,tracker_id\n1,7,50,64,3\n", "custom_data"),
        ("frame,id,x,y,w,h,W\n1,7,50,4,30,60,9\n", "two columns that may be the width"),
        ("1,7,50,4,30,60\n\n2,7,nan,4,30,60\n", "line 3: the left is not a number"),
        ("1,7,50,4,-30,60\n", "line 1: the width or the height is negative"),
        ("1.5,7,50,4,30,60\n", "frame must be an integer"),
        ("1,1.11500E+19,50,4,30,60\n", "track must be an exact integer"),
        ("1;7;1,200;4;30;60\n", "decimal mark or group thousands"),
        ("1,-1,50,4,30,60\n", "detections"),
        ("1,7,0.1,0.1,0.2,0.5\n", "fractions of the frame"),
        ("1,7,50,4,30,60\n1,7,150,4,30,60\n", "track 7 has two different boxes in frame 1"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_file(write_file(tmp_path / "b.txt", text))
