"""One set of boxes, and writers for it in every supported tracker format."""

import itertools
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from greyreid.core.data.video.boxes.reader import BoxOptions, read_boxes
from tests.core.data.videos import write_file

WIDTH, HEIGHT, FRAME_COUNT = 320, 240, 30
VIDEO = SimpleNamespace(
    path=Path("door.mp4"), size=(HEIGHT, WIDTH), frame_count=FRAME_COUNT, file_names=[]
)
SUPERVISION_HEADER = "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_index"
CAR = 3  # its track id
COLORS = {1: (220, 30, 30), 2: (30, 30, 220), CAR: (30, 200, 30)}


class Box(NamedTuple):
    index: int  # of the frame
    track: int
    left: float
    top: float
    width: float
    height: float

    @property
    def corners(self):
        return self.left, self.top, self.left + self.width, self.top + self.height

    @property
    def center(self):
        return self.left + self.width / 2, self.top + self.height / 2

    @property
    def is_car(self):
        return self.track == CAR

    def to_mot_row(self, *extra_cells, first_frame=1):
        return [self.index + first_frame, *self[1:], *extra_cells]


OBJECTS = [
    box
    for index in range(FRAME_COUNT)
    for box in (
        Box(index, 1, 10 + 8 * index, 10, 24, 60),
        Box(index, 2, 280 - 8 * index, 90, 24, 60),
        Box(index, CAR, 20 + 6 * index, 170, 90, 50),
    )
]
PEDESTRIANS = [box for box in OBJECTS if not box.is_car]


def get_pedestrians(boxes):
    return [box for box in boxes if not box.is_car]


# Each returns the rows of a file that holds the pedestrians of `boxes`, and the cars where it can.
TABLE_FORMATS = {
    "plain": lambda boxes: [b.to_mot_row() for b in get_pedestrians(boxes)],
    "bytetrack": lambda boxes: [b.to_mot_row(0.9, -1, -1, -1) for b in get_pedestrians(boxes)],
    "mot15": lambda boxes: [b.to_mot_row(1, 4.25, b.index, 0) for b in get_pedestrians(boxes)],
    "boxmot": lambda boxes: [b.to_mot_row(0.9, 2 * b.is_car, b.track - 1) for b in boxes],
    "mot17": lambda boxes: [b.to_mot_row(1 - b.is_car, 1 + 2 * b.is_car, 0.75) for b in boxes],
    "visdrone": lambda boxes: [b.to_mot_row(1, 1 + 3 * b.is_car, 0, 1) for b in boxes],
    "ignore-flag": lambda boxes: [b.to_mot_row(1 - b.is_car, -1, -1, -1) for b in boxes],
    "zero-confidence": lambda boxes: [b.to_mot_row(0, -1, -1, -1) for b in get_pedestrians(boxes)],
    "zero-visibility": lambda boxes: [b.to_mot_row(1, 1, 0) for b in get_pedestrians(boxes)],
    "untracked": lambda boxes: [[b.index + 1, -1 if b.is_car else b.track, *b[2:]] for b in boxes],
    "class-header": lambda boxes: [
        ["frame", "id", "left", "top", "width", "height", "conf", "class"],
        *(b.to_mot_row(0.9, 2 * b.is_car) for b in boxes),
    ],
    "centers": lambda boxes: [
        ["frame", "id", "cx", "cy", "w", "h"],
        *([b.index + 1, b.track, *b.center, *b[4:]] for b in get_pedestrians(boxes)),
    ],
    "top-left": lambda boxes: [
        ["Label", "Track_ID", "Frame", "Top", "Left", "Height", "Width"],
        *(
            ["Car" if b.is_car else "Person", b.track, b.index + 1, b.top, b.left, b[5], b[4]]
            for b in boxes
        ),
    ],
    "named-corners": lambda boxes: [
        ["frame_id", "track_id", "x0", "y0", "x1", "y1"],
        *([b.index + 1, b.track, *b.corners] for b in get_pedestrians(boxes)),
    ],
    "supervision": lambda boxes: [
        SUPERVISION_HEADER.split(","),
        *(
            [*b.corners, 1 - b.is_car, 0.9, b.track, "car" if b.is_car else "person", b.index]
            for b in boxes
        ),
    ],
    "ai-city": lambda boxes: [
        [4 if b.is_car else 3, b.track, b.index + 1, *b[2:], -1, -1] for b in boxes
    ],
    "kitti": lambda boxes: [
        [*b[:2], "Car" if b.is_car else "Pedestrian", 0, 0, -10, *b.corners, *[-1] * 7]
        for b in boxes
    ],
}


def write_box_rows(path, rows, delimiter=","):
    return write_file(path, "".join(delimiter.join(map(str, row)) + "\n" for row in rows))


def write_frame_files(directory, boxes, get_name, get_row):
    for index, frame_boxes in itertools.groupby(sorted(boxes), lambda box: box.index):
        write_box_rows(directory / get_name(index), map(get_row, frame_boxes), " ")
    return directory


def write_ultralytics(directory, boxes, extra_cells=(), get_name=lambda i: f"door_{i + 1}.txt"):
    def get_row(box):
        normalized = np.divide([*box.center, *box[4:]], [WIDTH, HEIGHT] * 2).round(6)
        return [2 * box.is_car, *normalized, *extra_cells, box.track]

    write_frame_files(directory / "labels", boxes, get_name, get_row)
    return directory


def write_deepstream(directory, boxes, stream=0):
    def get_row(box):
        label = "road sign" if box.is_car else "Person"
        return [label, box.track, 0.0, 0, 0.0, *box.corners, *[0.0] * 7, 0.9]

    return write_frame_files(directory, boxes, lambda i: f"00_{stream:03}_{i:06}.txt", get_row)


def write_cvat_mot(directory, boxes):
    write_box_rows(directory / "gt/labels.txt", [["car"], ["person"]])
    rows = [box.to_mot_row(1, 2 - box.is_car, 1.0) for box in boxes]
    write_box_rows(directory / "gt/gt.txt", [["# frame_id, track_id, x, y, w, h, ..."], *rows])
    return directory


def write_cvat_xml(directory, boxes):
    element = '<box frame="{}" outside="{}" occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    tracks = [
        f'<track id="{track}" label="{"car" if track == CAR else "person"}">'
        + "".join(element.format(b.index, 0, *b.corners) for b in boxes if b.track == track)
        + element.format(FRAME_COUNT - 1, 1, 0, 0, 50, 50)
        + "</track>"
        for track in {box.track for box in boxes}
    ]
    write_file(directory / "annotations.xml", f"<annotations>{''.join(tracks)}</annotations>")
    return directory


DIRECTORY_FORMATS = {
    "ultralytics": write_ultralytics,
    "ultralytics-confidence": lambda directory, boxes: write_ultralytics(directory, boxes, [0.9]),
    "ultralytics-pose": lambda directory, boxes: write_ultralytics(directory, boxes, [0.5] * 51),
    "deepstream": write_deepstream,
    "second-label": write_cvat_mot,
    "cvat-xml": write_cvat_xml,
}


def read_file(path, video=VIDEO, camera="cam3", **options):
    return read_boxes(path, video, BoxOptions(camera, **options))


def assert_boxes_equal(actual, expected):
    track_ids = [actual.track_ids[index] for index in actual.track_indices]
    expected = sorted(expected)
    assert list(zip(actual.frame_indices, track_ids, strict=True)) == [b[:2] for b in expected]
    corners = actual.get_corners(slice(None))
    np.testing.assert_allclose(corners, [box.corners for box in expected], atol=1e-3)
