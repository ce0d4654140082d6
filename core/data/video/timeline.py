"""Numbers the frames of a video stream, and gives each a time.

A tracker counts the frames that its decoder returns. Where each packet is one frame, the packets'
timestamps give the same numbers without decoding; elsewhere the frames are counted by decoding.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import av
import numpy as np

from greyreid.core.data.video.decoding import MAX_REORDERED_FRAMES, DecodedFrame, read_packets

# Codecs with one frame in each packet, and the packet size below which that does not hold.
MIN_FRAME_BYTES = {"h264": 0, "hevc": 0, "mpeg2video": 0, "mpeg4": 20, "vp9": 0, "libdav1d": 0}
MAX_GOP_PACKETS = 1024  # for random access, which holds a GOP in memory
# FFmpeg takes a large step back of an MPEG clock for its overflow, and adds 26.5 hours.
MAX_MPEG_CLOCK_STEP_SECONDS = 3600


@dataclass(frozen=True)
class PacketTable:
    """What a stream's packets show without being decoded. Arrays are [packet count]."""

    timestamps: np.ndarray  # seconds; NaN where unknown
    has_display_timestamps: bool  # otherwise `timestamps` are in decoding order
    is_key: np.ndarray
    is_discarded: np.ndarray  # by an edit list
    corrupt_indices: list[int]
    has_one_frame_per_packet: bool
    has_constant_extradata: bool
    is_complete: bool  # the container's header confirms that the end is present

    @classmethod
    def from_stream(cls, stream: Any) -> Self:
        """Read all packets of `stream`."""
        values, has_constant_extradata = array("d"), True
        for _, packet in read_packets(stream):
            times = (np.nan if time is None else time for time in (packet.pts, packet.dts))
            values.extend((*times, packet.size))
            values.extend((packet.is_keyframe, packet.is_discard, packet.is_corrupt))
            has_constant_extradata &= not packet.has_sidedata("new_extradata")
        pts, dts, sizes, *flags = np.reshape(values, (-1, 6)).T
        is_key, is_discarded, is_corrupt = (flag.astype(bool) for flag in flags)
        has_pts = not np.isnan(pts).any()
        timestamps = (pts if has_pts else dts) * float(stream.time_base)
        # A muxer that is given a raw stream writes timestamps that ignore its B-frames.
        ignores_reordering = stream.cctx.reorder_depth and (np.diff(pts) > 0).all()
        min_size = (
            0 if stream.cctx.codec.intra_only else MIN_FRAME_BYTES.get(stream.cctx.name, np.inf)
        )
        return cls(
            timestamps,
            has_pts and not ignores_reordering,
            is_key,
            is_discarded,
            _find_corrupt_packets(is_corrupt, is_key, timestamps, stream.cctx.name),
            bool(sizes.min() >= min_size),
            has_constant_extradata,
            not is_corrupt[-1] and _is_complete(stream, timestamps),
        )

    def sort_by_display_order(self) -> np.ndarray | None:
        """Return the packet indices in display order, or None if the timestamps do not give it."""
        indices = np.arange(len(self.timestamps))
        if not self.has_display_timestamps:
            return indices
        # A key frame is displayed after all earlier packets, unless the clock was reset.
        gop_ends = np.maximum.reduceat(self.timestamps, np.union1d(0, indices[self.is_key]))
        key_indices = np.flatnonzero(self.is_key[1:]) + 1
        reset_indices = key_indices[self.timestamps[key_indices] <= gop_ends[:-1]]
        segments = reset_indices.searchsorted(indices, "right")
        order = np.lexsort([self.timestamps, segments])
        has_duplicates = ((np.diff(self.timestamps[order]) == 0) & (np.diff(segments) == 0)).any()
        is_displaced = abs(order - indices).max() > 2 * MAX_REORDERED_FRAMES
        # A decoder may drop the frames that are displayed before a segment's first key frame.
        has_leading_frames = (order[reset_indices] != reset_indices).any()
        return None if has_duplicates or is_displaced or has_leading_frames else order


@dataclass(frozen=True)
class Timeline:
    """The frames that a decoder returns, in its order. Arrays are [frame count]."""

    packet_indices: np.ndarray
    timestamps: np.ndarray  # seconds; NaN where unknown
    has_random_access: bool = False  # any frame can be decoded from its key frame alone
    is_intact: np.ndarray | None = None  # known only after decoding

    @classmethod
    def from_packets(cls, packets: PacketTable, first_packet_index: int) -> Self | None:
        """Return the timeline from `first_packet_index` on, or None if that needs decoding."""
        packet_count = len(packets.timestamps)
        is_corrupt = any(index < packet_count - 2 for index in packets.corrupt_indices)
        key_indices = np.flatnonzero(packets.is_key)
        if is_corrupt or not packets.has_one_frame_per_packet:
            return None
        if first_packet_index < key_indices.min(initial=packet_count):
            return None
        if (order := packets.sort_by_display_order()) is None:
            return None
        order = order[np.argmax(order == first_packet_index) :]
        order = order[~packets.is_discarded[order]]
        has_random_access = (
            packets.has_display_timestamps
            and packets.has_constant_extradata
            and np.diff(key_indices, append=packet_count).max() <= MAX_GOP_PACKETS
        )
        return cls(order, packets.timestamps[order], has_random_access)

    @classmethod
    def from_frames(cls, packets: PacketTable, frames: Iterable[DecodedFrame]) -> Self:
        """Return the timeline of `frames`, which are all that the stream decodes to."""
        rows = np.fromiter(((f.packet_index, f.is_intact) for f in frames), (int, 2))
        indices = timed_indices = rows[:, 0]
        # After a lost key frame, a decoder returns corrupt frames out of order.
        if (order := packets.sort_by_display_order()) is not None:
            timed_indices = order[np.sort(np.argsort(order)[indices])]
        return cls(indices, packets.timestamps[timed_indices], is_intact=rows[:, 1].astype(bool))

    def __len__(self) -> int:
        return len(self.packet_indices)

    def group_by_key_frame(
        self, positions: Iterable[int], packets: PacketTable
    ) -> dict[int, set[int]]:
        """Return the packet indices of the frames at `positions`, by that of their key frame."""
        key_indices = np.flatnonzero(packets.is_key)
        groups = defaultdict(set)
        for index in self.packet_indices[list(positions)].tolist():
            key_number = key_indices.searchsorted(index, "right") - 1
            # In an open GOP, frames that are displayed before their key frame need the one before.
            if (
                key_number
                and packets.timestamps[index] < packets.timestamps[key_indices[key_number]]
            ):
                key_number -= 1
            groups[int(key_indices[key_number])].add(index)
        return groups

    def get_elapsed_seconds(self, frame_period: float, max_step: float) -> np.ndarray:
        """Return each frame's time since the first. It increases, also where the clock is reset.

        Args:
            frame_period: Seconds to assume between frames whose timestamps are missing.
            max_step: A longer step between timestamps, in seconds, is a reset too.
        """
        timed = np.flatnonzero(~np.isnan(self.timestamps))
        steps = np.full(len(self), frame_period)
        clock_steps = np.diff(self.timestamps[timed]) - (np.diff(timed) - 1) * frame_period
        # MPEG-PS times only some frames, and its parser may attach a time to a neighbouring one.
        min_step = 0 if len(timed) == len(self) else 3.5 * frame_period
        is_valid = (clock_steps > min_step) & (clock_steps <= max_step)
        steps[timed[1:][is_valid]] = clock_steps[is_valid]
        steps[0] = 0
        return steps.cumsum()

    def get_frame_indices(
        self, seconds: np.ndarray, box_frame_count: int, reorder_depth: int | None
    ) -> np.ndarray:
        """Return the index that the boxes give each frame, up to the last for which it is certain.

        Boxes that fit in this video were counted on it. Boxes that run past its end were counted
        on a copy with more frames, which may be missing wherever the clock skips a step.

        Args:
            seconds: From `get_elapsed_seconds`.
            box_frame_count: The number of frames that the boxes span, from the video's first.
            reorder_depth: How many of the last frames may be displayed after a B-frame lost to
                truncation; None if the video's end is known to be present.
        """
        indices, steps = np.arange(len(self)), np.diff(seconds)
        missing_counts = np.zeros(len(self), int)  # before each frame
        if len(steps):
            missing_counts[1:] = np.maximum(np.round(steps / np.median(steps)) - 1, 0)
        is_uncertain = missing_counts > 0
        tail_start = len(self) - (reorder_depth or 0)
        if box_frame_count <= len(self):
            is_uncertain &= indices >= tail_start
        elif box_frame_count == len(self) + missing_counts.sum():
            return indices + missing_counts.cumsum()
        else:
            if reorder_depth is not None:  # the last packet may be truncated, too
                is_uncertain |= indices >= tail_start - 1
            if self.is_intact is not None:
                is_uncertain |= ~self.is_intact
        return indices[: np.argmax(is_uncertain)] if is_uncertain.any() else indices


def has_timestamps(stream: Any) -> bool:
    """Return whether the container stores times. For a raw stream FFmpeg invents 25 fps."""
    container_format = stream.container.format
    is_raw = container_format.flags & av.format.Flags.no_timestamps.value
    return not is_raw and not container_format.name.endswith("_pipe")


def get_max_clock_step(stream: Any) -> float:
    """Return the longest step between timestamps, in seconds, that is a pause and not a reset."""
    is_mpeg = stream.container.format.flags & av.format.Flags.ts_discont.value
    return MAX_MPEG_CLOCK_STEP_SECONDS if is_mpeg else np.inf


def _find_corrupt_packets(
    is_flagged: np.ndarray, is_key: np.ndarray, timestamps: np.ndarray, codec_name: str
) -> list[int]:
    """Return the indices of packets that may have lost data.

    MPEG-TS flags a break in its continuity counter one packet early. Where two intact files are
    joined, the counter breaks just before a key frame, and nothing is lost.
    """
    corrupt_indices = []
    for index in np.flatnonzero(is_flagged).tolist():
        key_index = index + 2
        is_before_key = key_index < len(is_key) and is_key[key_index]
        # Other decoders report a frame that has lost its end; that of H.265 does not.
        if is_before_key and (codec_name != "hevc" or timestamps[key_index] < timestamps[index]):
            continue
        corrupt_indices += [index, index + 1]
    return corrupt_indices


def _is_complete(stream: Any, timestamps: np.ndarray) -> bool:
    """Return whether the frame count or the duration in the container's header is reached."""
    container = stream.container
    if "matroska" in container.format.name and container.duration and stream.average_rate:
        return bool(timestamps.max() + 1.5 / stream.average_rate > container.duration / 1e6)
    return stream.frames == len(timestamps)
