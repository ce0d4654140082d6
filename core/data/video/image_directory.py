"""Reads a directory of images as the frames of a video."""

import os
import re
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from greyreid.core.data.loading.pillow import open_image
from greyreid.core.data.readers.traversal import is_image, list_entries
from greyreid.core.data.video.frames import Frame, FrameConsumer, WorkSteps, run_on_threads
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import read_bytes
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

DEFAULT_FPS = 30


class ImageDirectory:
    """A `FrameSource`, ordered by the numbers in the file names.

    MOT17 keeps the images in `img1`, with the frame rate in `seqinfo.ini` beside that. `fps`
    overrides it.
    """

    def __init__(self, path: Path, fps: float | None) -> None:
        self.path = path / "img1" if (path / "img1").is_dir() else path
        names = [entry.name for entry in list_entries(self.path) if is_image(entry.name)]
        if not names:
            raise UserError(f"{self.path} has no images; pass a video or a directory of frames")
        self.file_names, self.frame_count = sorted(names, key=_get_sort_key), len(names)
        self._require_consecutive_numbers()
        first_image = open_image(self.path / self.file_names[0])
        self.size = first_image.height, first_image.width
        self.first_bytes = first_image.tobytes()
        self._fps = fps or self._read_frame_rate()

    def read_frames(
        self, indices: Collection[int], box_frame_count: int, consume: FrameConsumer
    ) -> WorkSteps:
        """See `FrameSource`."""

        def read_frame(index: int) -> None:
            try:
                pixels = np.asarray(open_image(path := self.path / self.file_names[index]))
            except UserError as error:  # like a corrupt frame, it loses only its crops
                logger.warning(str(error))
                return
            if pixels.shape[:2] != self.size:
                raise UserError(f"{path} differs in size from {self.file_names[0]}; resize it")
            consume(Frame(index, index / self._fps, pixels))

        return run_on_threads(read_frame, sorted(i for i in indices if i < self.frame_count))

    def _require_consecutive_numbers(self) -> None:
        """Reject gaps in mostly consecutive numbers. A constant step, such as 5, is accepted."""
        steps = [after - before for before, after in pairwise(get_file_numbers(self.file_names))]
        if 2 * steps.count(1) <= len(steps):
            return
        for step, (before, after) in zip(steps, pairwise(self.file_names), strict=True):
            if step != 1:
                raise UserError(
                    f"in {self.path}, {after} does not directly follow {before}, so the boxes' "
                    "frames are ambiguous; restore the missing images, or renumber them"
                )

    def _read_frame_rate(self) -> float:
        info_path = Path(os.path.abspath(self.path)).with_name("seqinfo.ini")
        text = read_bytes(info_path, 2**16) if info_path.is_file() else b""
        if match := re.search(rb"frameRate *= *([1-9]\d{0,3}(\.\d+)?)", text):
            return float(match[1])
        logger.info(f"Times assume {DEFAULT_FPS} frames per second; pass --fps if that is wrong.")
        return DEFAULT_FPS


def get_file_numbers(file_names: list[str]) -> list[int]:
    """Return the last number in each of `file_names`, or nothing if one has no number."""
    numbers = [re.findall(r"\d+", os.path.splitext(name)[0]) for name in file_names]
    return [int(digits[-1]) for digits in numbers] if all(numbers) else []


def _get_sort_key(name: str) -> list[Any]:
    """Return a key that sorts 9.jpg before 10.jpg."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
