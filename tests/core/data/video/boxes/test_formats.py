"""Every format and dialect of the same boxes gives the same result."""

import numpy as np
import pytest

from greyreid.core import UserError
from greyreid.core.data.video.selection import select_boxes
from tests.core.data.video.boxes.formats import (
    CAR,
    DIRECTORY_FORMATS,
    FRAME_COUNT,
    OBJECTS,
    PEDESTRIANS,
    TABLE_FORMATS,
    VIDEO,
    Box,
    assert_boxes_equal,
    get_pedestrians,
    read_file,
    write_box_rows,
    write_deepstream,
    write_ultralytics,
)
from tests.core.data.videos import write_file


@pytest.mark.parametrize("name", [*TABLE_FORMATS, *DIRECTORY_FORMATS])
def test_each_format_gives_the_pedestrians_with_no_option(tmp_path, name):
    if name in TABLE_FORMATS:
        path = write_box_rows(tmp_path / "boxes.txt", TABLE_FORMATS[name](OBJECTS))
    else:
        path = DIRECTORY_FORMATS[name](tmp_path, OBJECTS)
    boxes = read_file(path)
    assert_boxes_equal(boxes, PEDESTRIANS)
    assert len(select_boxes(boxes, VIDEO.size, FRAME_COUNT).corners) == len(PEDESTRIANS)


def generate_boxes(rng):
    """Return tracks of random lengths, positions and ids, which end by the last frame."""
    boxes = []
    for track in {1, CAR, *rng.integers(4, 900, 2).tolist()}:
        first_index, last_index = sorted(rng.choice(FRAME_COUNT, 2, replace=False).tolist())
        size = (80, 40) if track == CAR else (rng.integers(80, 160) / 4, rng.integers(200, 400) / 4)
        origin, velocity = rng.integers(0, 500, 2) / 4, rng.integers(0, 9, 2) / 4
        for index in range(first_index, last_index + 1):
            boxes.append(
                Box(index, track, *(origin + index * velocity).tolist(), *map(float, size))
            )
    return boxes


def format_table(rows, rng):
    """Return `rows` as text, in a random dialect and number format."""
    delimiter = rng.choice([",", ", ", ";", "\t", " ", "   ", "|"])
    number_format = rng.choice(["{}", "{:.3f}", "{:.18e}"])
    decimal_mark = rng.choice([".", ","]) if delimiter in ";\t" else "."
    quote = rng.choice(["", '"'])

    def format_cell(cell):
        if not isinstance(cell, str):
            cell = number_format.format(cell).replace(".", decimal_mark)
        return quote + cell + quote

    lines = [delimiter.join(map(format_cell, row)) + rng.choice(["", delimiter]) for row in rows]
    header_count = int(isinstance(rows[0][0], str))
    body = [*lines[header_count:], lines[-1], *rng.choice(["", "# a note", lines[0]], 2)]
    title = rng.choice(["", "Tracks of camera 3, run 2", "# written by a script"])
    lines = [title, *lines[:header_count], *rng.permutation(body)]
    return rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines)


@pytest.mark.parametrize("name", [*TABLE_FORMATS, *DIRECTORY_FORMATS])
def test_any_dialect_gives_one_result_or_names_the_option_that_does(tmp_path, name):
    for seed in range(20 if name in TABLE_FORMATS else 4):
        boxes = generate_boxes(rng := np.random.default_rng(seed))
        if name in TABLE_FORMATS:
            path = write_file(tmp_path / "boxes.txt", format_table(TABLE_FORMATS[name](boxes), rng))
        else:
            path = DIRECTORY_FORMATS[name](tmp_path / f"seed-{seed}", boxes)
        options = {}
        for option, value in [("first_frame", 1), ("frame_stride", 1), ("box_format", "mot")] * 2:
            try:
                read_file(path, **options)
                break
            except UserError as error:
                if f"--{option.replace('_', '-')} {value}" in str(error):
                    options[option] = value
        assert_boxes_equal(read_file(path, **options), get_pedestrians(boxes))


def test_header_that_numpy_commented_out_is_read_by_name(tmp_path):
    rows = [[box.index + 1, box.track, box.top, box.left, *box[4:]] for box in PEDESTRIANS]
    np.savetxt(tmp_path / "boxes.txt", rows, header="frame id top left w h")
    assert_boxes_equal(read_file(tmp_path / "boxes.txt"), PEDESTRIANS)


def test_one_video_is_selected_from_a_directory_of_several(tmp_path):
    write_ultralytics(tmp_path, PEDESTRIANS)
    write_ultralytics(tmp_path, PEDESTRIANS[:2], get_name=lambda i: f"door_2_{i + 1}.txt")
    assert_boxes_equal(read_file(tmp_path), PEDESTRIANS)
    write_deepstream(kitti := tmp_path / "kitti", PEDESTRIANS[:2])
    write_deepstream(kitti, PEDESTRIANS, stream=1)
    with pytest.raises(UserError, match=r"boxes of 00_000, 00_001.*--boxes .*kitti/00_000"):
        read_file(kitti)
    assert_boxes_equal(read_file(kitti / "00_001"), PEDESTRIANS)


def test_ultralytics_detections_have_no_track(tmp_path):
    write_ultralytics(tmp_path, PEDESTRIANS[2:], [0.9])
    write_file(path := tmp_path / "labels/door_1.txt", "0 0.5 0.5 0.1 0.3 1\n")
    assert read_file(tmp_path).skipped_row_counts == {"with no track": 1}
    with pytest.raises(UserError, match="one file per frame"):
        read_file(path)
    write_file(tmp_path / "predict/door_1.txt", "0 0.5 0.5 0.1 0.3 0.9\n")
    with pytest.raises(UserError, match="detections with no track"):
        read_file(tmp_path / "predict")


def test_uint64_ids_are_exact(tmp_path):
    expected = [box._replace(track=(0x9ABCDEF0 << 32) + box.track) for box in PEDESTRIANS]
    rows = [box.to_mot_row() for box in [*expected, PEDESTRIANS[0]._replace(track=2**64 - 1)]]
    assert_boxes_equal(read_file(write_box_rows(tmp_path / "b.txt", rows)), expected)
