"""docs/tracking.md runs as written, with the real tracker and a detector of coloured rectangles."""

import re
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import supervision as sv
from PIL import Image

from greyreid.core.data.readers import read_data
from tests.core.data.videos import encode_video, write_file
from tests.support import ROOT

FRAME_COUNT = 20
OBJECTS = [("person", (220, 30, 30)), ("person", (30, 30, 220)), ("car", (30, 200, 30))]


def render_objects(index):
    pixels = np.full((240, 320, 3), 128, np.uint8)
    for row, (_, color) in enumerate(OBJECTS):
        left = 20 + 6 * index if row % 2 else 260 - 6 * index
        if index >= 3 + row:  # Frame 0 has no box, so it does not reveal the frame numbering.
            pixels[80 * row : 80 * row + 64, left : left + 32] = color
    return pixels


def match_color(rgb_pixels, color):
    return abs(np.asarray(rgb_pixels, int) - color).max(2) < 70


def detect_objects(bgr_frame):
    masks = np.array([match_color(bgr_frame[..., ::-1], color) for _, color in OBJECTS])
    detections = sv.Detections(
        sv.mask_to_xyxy(masks).astype(float),
        confidence=np.full(len(OBJECTS), 0.9),
        class_id=np.array([1, 1, 3]),
        data={"class_name": np.array([name for name, _ in OBJECTS])},
    )
    return detections[masks.any((1, 2))]


def test_tracking_example_crops_only_pedestrian_tracks(tmp_path, monkeypatch, cli):
    page = (ROOT / "docs/tracking.md").read_text()
    _, tracking_code, command = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "detect", SimpleNamespace(detect_objects=detect_objects))
    video = encode_video(indices=range(FRAME_COUNT), render=render_objects)
    write_file(tmp_path / "door.mp4", video)
    exec(tracking_code, {})
    assert "31 crops of 2 tracks" in cli(*shlex.split(command)[1:])
    crops = read_data("site").train
    for track, (_, color) in zip(sorted(set(crops.tracks)), OBJECTS[:2], strict=True):
        for path in crops.paths[crops.tracks == track]:
            assert match_color(Image.open(path), color).mean() > 0.95
