"""The interface of a source of frames: a video file, or a directory of images."""

from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from greyreid.core.data.loading.pillow import Size
from greyreid.core.runtime.workers import get_local_cpu_count, map_in_threads


@dataclass(frozen=True)
class Frame:
    index: int  # 0-based, as a tracker counts the frames
    seconds: float  # since the first frame
    pixels: np.ndarray  # uint8 RGB [H, W, 3]


FrameConsumer = Callable[[Frame], None]
WorkSteps = Generator[None, None, None]  # does the work as it is iterated


class FrameSource(Protocol):
    """A sequence of equally sized frames that can be read by index."""

    path: Path
    first_bytes: bytes  # identify the source; those of a truncated copy are a prefix
    size: Size  # (height, width) of every frame
    frame_count: int
    file_names: list[str]  # of each frame; empty for a video file

    def read_frames(
        self, indices: Collection[int], box_frame_count: int, consume: FrameConsumer
    ) -> WorkSteps:
        """Pass each intact frame of `indices` to `consume`, once and on any thread.

        `box_frame_count` is the number of frames that the boxes span. If the source has fewer, it
        omits the frames whose index is then uncertain.
        """


def run_on_threads(function: Callable[[Any], None], items: Iterable[Any]) -> WorkSteps:
    """Call `function` for each of `items`, on one thread per core."""
    return map_in_threads(
        function, items, get_local_cpu_count(), prefetch_depth=2 * get_local_cpu_count()
    )
