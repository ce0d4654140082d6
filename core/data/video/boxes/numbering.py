"""Converts a tracker's frame numbers to 0-based indices into the video."""

from dataclasses import dataclass

import numpy as np

from greyreid.core.data.video.boxes.sources import BoxSource
from greyreid.core.data.video.boxes.table import MAX_MAGNITUDE
from greyreid.core.data.video.frames import FrameSource
from greyreid.core.data.video.image_directory import get_file_numbers
from greyreid.core.runtime.errors import UserError

MAX_USUAL_STRIDE, MAX_DETECTED_STRIDE = 10, 60


@dataclass(frozen=True)
class FrameNumbering:
    """Frame number `n` is the video's frame `(n - first_frame) // file_step * stride`."""

    first_frame: int
    stride: int = 1
    file_step: int = 1  # between the numbers in consecutive images' names

    def get_indices[T: (int, np.ndarray)](self, numbers: T) -> T:
        """Return the frame indices of `numbers`."""
        return (numbers - self.first_frame) // self.file_step * self.stride

    def format_description(self) -> str:
        """Return this numbering as a phrase."""
        text = f"frames count from {self.first_frame}"
        if self.file_step > 1:
            text += f" in steps of {self.file_step}, like the file names"
        return text + (f", one for every {self.stride} of the video" if self.stride > 1 else "")


def infer_numbering(
    numbers: np.ndarray,
    source: BoxSource,
    frames: FrameSource,
    first_frame: int | None,
    frame_stride: int | None,
) -> FrameNumbering:
    """Return how `numbers` count `frames`, or raise `UserError` if that is ambiguous.

    Args:
        numbers: The frame number of every row of this camera.
        source: The file that they are from.
        frames: The video.
        first_frame: The user's choice, if any.
        frame_stride: The user's choice, if any.
    """
    lowest, highest = int(numbers.min()), max(int(numbers.max()), source.last_frame)
    stride = frame_stride or 1
    tracked_count = -(-frames.frame_count // stride)  # frames that the tracker saw
    numbering, is_certain = None, len(source.first_frame_candidates) == 1
    if stride == 1 and not is_certain:
        numbering = _match_file_numbers(numbers, source, frames, first_frame, frame_stride)
        is_certain = numbering is not None
    if numbering is None:
        if first_frame is None:
            first_frame = _infer_first_frame(source, lowest, highest, tracked_count)
        numbering = FrameNumbering(first_frame, stride)
    if lowest < numbering.first_frame:
        raise UserError(f"{source.path} has frame {lowest}, before --first-frame {first_frame}")
    if (last_index := numbering.get_indices(highest)) >= MAX_MAGNITUDE:
        raise UserError(f"{source.path} reaches frame {last_index:,}, which exceeds the limit")
    if frame_stride is None and not is_certain and lowest < highest:
        _require_no_stride(source, last_index + 1, frames.frame_count)
    return numbering


def _infer_first_frame(source: BoxSource, lowest: int, highest: int, frame_count: int) -> int:
    candidates = source.first_frame_candidates
    if len(candidates) == 1:
        return candidates[0]
    if lowest == 0:
        return 0
    if highest == frame_count:
        return 1
    if not candidates:
        raise UserError(
            f"{source.path} has the frames {lowest} to {highest} of {frame_count}, which may count "
            "from 0 or from 1; pass --first-frame 0 or --first-frame 1"
        )
    return candidates[0]


def _match_file_numbers(
    numbers: np.ndarray,
    source: BoxSource,
    frames: FrameSource,
    first_frame: int | None,
    frame_stride: int | None,
) -> FrameNumbering | None:
    """Return the numbering of the images' names, if `numbers` follow it and not the positions."""
    file_numbers = get_file_numbers(frames.file_names)
    if len(file_numbers) < 2 or file_numbers[-1] >= MAX_MAGNITUDE:
        return None
    first_number, step = file_numbers[0], file_numbers[1] - file_numbers[0]
    if step < 1 or (np.diff(file_numbers) != step).any() or (step == 1 and first_number <= 1):
        return None
    if first_frame not in (None, first_number) or not np.isin(numbers, file_numbers).all():
        return None
    if frame_stride and first_frame is None and step > 1:
        return None
    # Positions are unlikely to all be multiples of the step.
    is_stepped = step > 1 and len(np.unique(numbers)) > 2
    if first_frame is None and numbers.max() <= frames.frame_count and not is_stepped:
        raise UserError(
            f"frame {numbers.min()} of {source.path} may be the image with that number in its "
            f"name, or at that position in {frames.path}, which starts with "
            f"{frames.file_names[0]}; pass --first-frame {first_number} for the names, or "
            f"{'--first-frame 1' if first_number > 1 else '--frame-stride 1'} for the positions"
        )
    return FrameNumbering(first_number, file_step=step)


def _require_no_stride(source: BoxSource, box_frame_count: int, frame_count: int) -> None:
    """Reject boxes that end at 1/k of the video, as when a tracker counts every k-th frame."""
    stride = round(frame_count / box_frame_count)
    # Boxes that end within the first few frames match a large stride by coincidence.
    max_stride = min(max(box_frame_count, MAX_USUAL_STRIDE), MAX_DETECTED_STRIDE)
    if 2 <= stride <= max_stride and abs(frame_count / stride - box_frame_count) < 1:
        raise UserError(
            f"{source.path} ends after {box_frame_count:,} of the video's {frame_count:,} frames, "
            f"exactly 1/{stride}. If the tracker saw one frame in {stride}, pass --frame-stride "
            f"{stride}; if it saw every frame, pass --frame-stride 1"
        )
