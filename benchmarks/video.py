"""`data crop` against an OpenCV loop that decodes every frame and writes the same crops."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from PIL import Image

from benchmarks.timing import GREYREID, Result, Workload, compare_implementations
from greyreid.core import crop_tracks
from greyreid.core.data.video.boxes.reader import BoxOptions, read_boxes
from greyreid.core.data.video.selection import select_boxes
from greyreid.core.data.video.video_file import VideoFile


class _VideoSpec(NamedTuple):
    codec: str
    codec_options: dict[str, str]
    height: int
    frame_count: int
    track_count: int


_H264_OPTIONS = {"preset": "veryfast", "g": "50", "bf": "3"}
_CASES = {
    "H.264 with B-frames": _VideoSpec("libx264", _H264_OPTIONS, 1080, 600, 12),
    "H.264 as cameras write it": _VideoSpec("libx264", _H264_OPTIONS | {"bf": "0"}, 1080, 600, 12),
    "H.264, a crowd": _VideoSpec("libx264", _H264_OPTIONS, 720, 600, 100),
    "MPEG-4 as OpenCV writes it": _VideoSpec("mpeg4", {"g": "12", "b": "4M"}, 720, 600, 12),
}
_QUICK_CASES = {"small": _VideoSpec("libx264", {}, 240, 210, 2)}
_FRAMES_PER_TRACK = 200


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    crop_paths = sorted(data_directory.glob("*/*.jpg"))
    for name, spec in (_QUICK_CASES if quick else _CASES).items():
        with tempfile.TemporaryDirectory() as directory:
            video_path, boxes_path = Path(directory, "video.mp4"), Path(directory, "boxes.txt")
            output_directory = Path(directory, "crops")
            _write_video(video_path, boxes_path, crop_paths[: spec.track_count], spec)
            implementations: dict[str, Workload] = {
                GREYREID: partial(_crop_with_greyreid, video_path, boxes_path, output_directory),
                "OpenCV": _prepare_opencv_loop(video_path, boxes_path, output_directory),
            }
            case = f"data crop, {name}, {spec.height}p"
            yield compare_implementations(case, implementations, _are_crops_close, rounds=3)


def _crop_with_greyreid(video_path: Path, boxes_path: Path, output_directory: Path) -> np.ndarray:
    shutil.rmtree(output_directory, ignore_errors=True)
    crop_tracks(video_path, boxes_path, "door", output_directory)
    return _read_last_crop(output_directory / "door")


def _prepare_opencv_loop(video_path: Path, boxes_path: Path, output_directory: Path) -> Workload:
    """Return the baseline. It uses greyreid's selection of boxes, which is not timed."""
    video = VideoFile(video_path, None)
    selection = select_boxes(read_boxes(boxes_path, video, BoxOptions()), video.size, 16)
    boxes_by_frame = defaultdict(list)
    for index, track, corners in zip(
        selection.frame_indices, selection.track_ids, selection.corners, strict=True
    ):
        boxes_by_frame[index].append((track, corners))

    def crop_with_opencv() -> np.ndarray:
        shutil.rmtree(output_directory, ignore_errors=True)
        capture = cv2.VideoCapture(str(video_path))
        for frame_index in range(selection.frame_indices[-1] + 1):
            frame = capture.read()[1]
            for track, (left, top, right, bottom) in boxes_by_frame[frame_index]:
                (output_directory / str(track)).mkdir(parents=True, exist_ok=True)
                crop_path = f"{output_directory}/{track}/{frame_index + 1:06}.jpg"
                cv2.imwrite(crop_path, frame[top:bottom, left:right])
        return _read_last_crop(output_directory)

    return crop_with_opencv


def _read_last_crop(camera_directory: Path) -> np.ndarray:
    return np.asarray(Image.open(max(camera_directory.glob("*/*.jpg"))), float)


def _are_crops_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and abs(actual - expected).mean() < 2


def _write_video(
    video_path: Path, boxes_path: Path, crop_paths: list[Path], spec: _VideoSpec
) -> None:
    """Move each crop across a static textured background with sensor noise. Write MOT boxes."""
    rng, height = np.random.default_rng(0), spec.height
    width = height * 16 // 9 // 2 * 2
    box_height = height // 5
    box_width = box_height // 2
    background = cv2.resize(rng.integers(40, 200, (54, 96, 3), np.uint8), (width, height))
    backgrounds = [background + rng.integers(0, 6, background.shape, np.uint8) for _ in range(7)]
    crops = [np.asarray(Image.open(path).resize((box_width, box_height))) for path in crop_paths]
    start_frames = np.linspace(0, spec.frame_count - _FRAMES_PER_TRACK, len(crops)).astype(int)
    tops, box_lines = rng.integers(height - box_height, size=len(crops)), []
    with av.open(str(video_path), "w") as container:
        stream: Any = container.add_stream(
            spec.codec, 25, dict(spec.codec_options), width=width, height=height
        )
        for frame_index in range(spec.frame_count):
            pixels = backgrounds[frame_index % len(backgrounds)].copy()
            ages = frame_index - start_frames
            for track in np.flatnonzero((ages >= 0) & (ages < _FRAMES_PER_TRACK)):
                left, top = (width - box_height) * ages[track] // _FRAMES_PER_TRACK, tops[track]
                pixels[top : top + box_height, left : left + box_width] = crops[track]
                box_lines.append(
                    f"{frame_index + 1},{track},{left},{top},{box_width},{box_height},1,-1,-1,-1\n"
                )
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))
    boxes_path.write_text("".join(box_lines))
