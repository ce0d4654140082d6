"""Reads the frames of a video file with PyAV."""

import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from greyreid.core.data.loading.pillow import MAX_PIXELS
from greyreid.core.data.video.decoding import (
    DecodedFrame,
    PacketRange,
    decode_and_verify,
    decode_frames,
    read_packets,
    read_ranges,
)
from greyreid.core.data.video.frames import Frame, FrameConsumer, WorkSteps, run_on_threads
from greyreid.core.data.video.timeline import (
    PacketTable,
    Timeline,
    get_max_clock_step,
    has_timestamps,
)
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import open_input

IDENTIFYING_BYTES = 2**16

# The index and the elapsed seconds of each requested frame, by its position in the timeline.
Requests = dict[int, tuple[int, float]]


class VideoFile:
    """A `FrameSource`. The frame rate `fps` overrides the video's timestamps."""

    def __init__(self, path: Path, fps: float | None) -> None:
        self.path, self._fps = path, fps
        self.file_names: list[str] = []
        with open_input(path) as file:
            self.first_bytes = file.read(IDENTIFYING_BYTES)
        with self._open_stream() as stream:
            self._frame_period = 1 / (fps or self._get_frame_rate(stream))
            self._max_clock_step = get_max_clock_step(stream)
            frames = (frame for _, frame in decode_frames(stream.cctx, read_packets(stream)))
            if (first_frame := next(filter(None, frames), None)) is None:
                raise UserError(f"{path} has no frame that can be decoded")
            self._reorder_depth = stream.cctx.reorder_depth
        self._stored_size = {"width": first_frame.width, "height": first_frame.height}
        self._quarter_turns = round(first_frame.rotation / 90)
        self.size = self._convert_to_rgb(first_frame, VideoReformatter()).shape[:2]
        with self._open_stream() as stream:
            self._packets = PacketTable.from_stream(stream)
        timeline = None
        if not first_frame.interlaced_frame:  # which may have a packet for each field
            timeline = Timeline.from_packets(self._packets, first_frame.pts)
        self._timeline = timeline or self._decode_timeline()
        self.frame_count = len(self._timeline)

    def read_frames(
        self, indices: Collection[int], box_frame_count: int, consume: FrameConsumer
    ) -> WorkSteps:
        """See `FrameSource`."""
        if self._timeline.has_random_access:
            return self._read_ranges(self._locate_frames(indices, box_frame_count), consume)
        return run_on_threads(consume, self._read_in_sequence(set(indices), box_frame_count))

    def _locate_frames(self, indices: Collection[int], box_frame_count: int) -> Requests:
        """Return the requests for those of `indices` that are certainly in the video."""
        seconds = self._timeline.get_elapsed_seconds(self._frame_period, self._max_clock_step)
        reorder_depth = None if self._packets.is_complete else self._reorder_depth
        frame_indices = self._timeline.get_frame_indices(seconds, box_frame_count, reorder_depth)
        if self._fps:
            seconds = frame_indices / self._fps
        positions = np.flatnonzero(np.isin(frame_indices, list(indices))).tolist()
        return {i: (int(frame_indices[i]), float(seconds[i])) for i in positions}

    def _read_ranges(self, requests: Requests, consume: FrameConsumer) -> WorkSteps:
        """Decode each GOP that has a request on its own thread, as far as its last request."""
        packet_indices = self._timeline.packet_indices
        pending = {int(packet_indices[position]): request for position, request in requests.items()}
        local = threading.local()

        def decode_range(packet_range: PacketRange) -> None:
            if not hasattr(local, "decoder"):
                local.decoder = streams.enter_context(self._open_stream()).cctx
            reformatter, corrupt_indices = VideoReformatter(), self._packets.corrupt_indices
            for decoded in decode_and_verify(
                local.decoder, packet_range.packets, corrupt_indices, packet_range.requested_indices
            ):
                if decoded.is_intact:
                    pixels = self._convert_to_rgb(decoded.frame, reformatter)
                    consume(Frame(*pending.pop(decoded.packet_index), pixels))

        groups = self._timeline.group_by_key_frame(requests, self._packets)
        with self._open_stream() as stream, ExitStack() as streams:
            yield from run_on_threads(decode_range, read_ranges(stream, groups))
        if pending:  # with intra refresh, a packet that is marked as a key frame is only its start
            with self._open_stream() as stream:
                packets = islice(read_packets(stream), max(pending) + 1)
                local.decoder = stream.cctx
                decode_range(PacketRange(set(pending), packets))

    def _read_in_sequence(self, indices: set[int], box_frame_count: int) -> Iterator[Frame]:
        """Decode from the start as far as the last of `indices`, and count the frames."""
        requests = self._locate_frames(indices, box_frame_count)
        is_counted = self._timeline.is_intact is not None
        reformatter = VideoReformatter()
        use_threads = not is_counted or bool(np.all(self._timeline.is_intact))
        for position, decoded in enumerate(self._decode_all(use_threads)):
            if not requests:
                return
            if not decoded.is_intact and not is_counted:
                break
            if (request := requests.pop(position, None)) and decoded.is_intact:
                indices.remove(request[0])
                yield Frame(*request, self._convert_to_rgb(decoded.frame, reformatter))
        else:
            return
        # The packets did not show this corruption, after which they may not map to frames.
        self._timeline = self._decode_timeline()
        yield from self._read_in_sequence(indices, box_frame_count)

    def _decode_timeline(self) -> Timeline:
        return Timeline.from_frames(self._packets, self._decode_all(use_threads=False))

    def _decode_all(self, use_threads: bool) -> Iterator[DecodedFrame]:
        """Yield every frame. Only without `use_threads` is each error traced to its packet."""
        with self._open_stream() as stream:
            if use_threads:
                stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", 0
            packets = read_packets(stream)
            yield from decode_and_verify(stream.cctx, packets, self._packets.corrupt_indices)

    def _convert_to_rgb(self, frame: Any, reformatter: VideoReformatter) -> np.ndarray:
        """Return `frame` upright and at the first frame's size, as OpenCV gives it to a tracker."""
        rgb_frame = reformatter.reformat(frame, format="rgb24", threads=1, **self._stored_size)
        return np.rot90(rgb_frame.to_ndarray(), self._quarter_turns)

    def _get_frame_rate(self, stream: Any) -> float:
        """Return the nominal frame rate: the container's, or that in the codec's headers."""
        frame_rate = stream.cctx.framerate
        if has_timestamps(stream):
            frame_rate = stream.average_rate or frame_rate or stream.guessed_rate
        if not frame_rate:
            raise UserError(f"{self.path} has no timestamps and no frame rate; pass --fps")
        return float(frame_rate)

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        """Yield the first video stream, with a decoder that uses one thread."""
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
        # Timestamps that FFmpeg generates would not be fit to number the frames.
        options = {"protocol_whitelist": "none", "fflags": "-genpts"}
        with open_input(self.path) as file:
            try:
                with av.open(file, "r", container_options=options) as container:
                    if not container.streams.video:
                        raise UserError(f"{self.path} has no video stream")
                    stream = container.streams.video[0]
                    if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
                        raise UserError(f"{self.path} exceeds the limit of {MAX_PIXELS:,} pixels")
                    stream.cctx.thread_count = 1
                    yield stream
            except av.FFmpegError as error:
                raise UserError(
                    f"cannot read {self.path} as a video: {error.strerror}. It may be truncated, "
                    "or still being recorded"
                ) from None
