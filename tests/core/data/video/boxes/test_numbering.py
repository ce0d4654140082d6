"""A tracker's frame numbers are mapped to the video's frames."""

from types import SimpleNamespace

import pytest

from greyreid.core import UserError
from tests.core.data.video.boxes.formats import (
    FRAME_COUNT,
    PEDESTRIANS,
    VIDEO,
    Box,
    assert_boxes_equal,
    read_file,
    write_box_rows,
    write_ultralytics,
)


def test_zero_based_frames_are_recognised_by_frame_0_or_by_the_option(tmp_path):
    rows = [box.to_mot_row(first_frame=0) for box in PEDESTRIANS]
    assert_boxes_equal(read_file(write_box_rows(path := tmp_path / "boxes.txt", rows)), PEDESTRIANS)
    with pytest.raises(UserError, match="has frame 0, before --first-frame 1"):
        read_file(path, first_frame=1)
    assert "frames count from 1" in read_file(write_box_rows(path, rows[20:])).description
    assert_boxes_equal(boxes := read_file(path, first_frame=0), PEDESTRIANS[20:])
    assert "frames count from 0" in boxes.description


def test_frame_numbers_may_be_those_of_the_image_files(tmp_path):
    def get_images(numbers):
        return SimpleNamespace(**vars(VIDEO) | {"file_names": [f"{n:06}.jpg" for n in numbers]})

    images, path = get_images(range(21, 21 + FRAME_COUNT)), tmp_path / "boxes.txt"
    rows = [box.to_mot_row(first_frame=21) for box in PEDESTRIANS]
    assert_boxes_equal(read_file(write_box_rows(path, rows), images), PEDESTRIANS)
    with pytest.raises(UserError, match=r"--first-frame 21 for the names, or --first-frame 1 for"):
        read_file(write_box_rows(path, rows[:18]), images)
    assert_boxes_equal(read_file(path, images, first_frame=21), PEDESTRIANS[:18])
    assert read_file(path, images, first_frame=1).frame_indices[0] == 20
    assert_boxes_equal(
        read_file(write_box_rows(path, map(Box.to_mot_row, PEDESTRIANS)), images), PEDESTRIANS
    )

    labels = write_ultralytics(tmp_path, PEDESTRIANS[:18], get_name=lambda i: f"{i + 21:06}.txt")
    assert_boxes_equal(read_file(labels, images), PEDESTRIANS[:18])
    write_box_rows(path, [[5 * box.index, *box[1:]] for box in PEDESTRIANS[:8]])
    assert_boxes_equal(read_file(path, get_images(range(0, 5 * FRAME_COUNT, 5))), PEDESTRIANS[:8])
