"""Decodes selected packets of a video stream, and as few others as their references allow."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import av

NumberedPacket = tuple[int, Any]  # a PyAV packet, after its index in the stream

# An encoder puts at most 16 B-frames before the frame that they reference.
MAX_REORDERED_FRAMES = 16


@dataclass(frozen=True)
class DecodedFrame:
    """A frame that the decoder returned, and whether its pixels can be trusted."""

    packet_index: int
    frame: Any  # PyAV's
    is_intact: bool


@dataclass(frozen=True)
class PacketRange:
    """The packets from a key frame to the last requested frame that depends on it."""

    requested_indices: set[int]
    packets: Iterable[NumberedPacket]


def read_packets(stream: Any) -> Iterator[NumberedPacket]:
    """Yield the packets of `stream` that hold data, in storage order, as far as it is readable."""
    with suppress(av.FFmpegError):  # the rest is reported as truncated
        yield from enumerate(packet for packet in stream.container.demux(stream) if packet.size)


def read_ranges(stream: Any, requests: dict[int, set[int]]) -> Iterator[PacketRange]:
    """Yield a range for each entry of `requests`: packet indices, by that of their key frame."""
    last_key_index = max(requests, default=0)
    # The key frame's index and the packets so far, by the last index. An open GOP's ranges overlap.
    open_ranges: dict[int, tuple[int, list[NumberedPacket]]] = {}
    for index, packet in read_packets(stream):
        if index in requests:
            open_ranges[max(requests[index])] = index, []
        for _, packets in open_ranges.values():
            packets.append((index, packet))
        if index in open_ranges:
            key_index, packets = open_ranges.pop(index)
            yield PacketRange(requests[key_index], packets)
        if not open_ranges and index >= last_key_index:
            return


def decode_and_verify(
    decoder: Any,
    packets: Iterable[NumberedPacket],
    corrupt_indices: Iterable[int],
    requested_indices: Collection[int] | None = None,
) -> Iterator[DecodedFrame]:
    """Decode `packets` past any error, and yield the frames in display order.

    A decoder conceals an error with pixels of an earlier frame, and passes them on to every frame
    that references them. So a frame is intact only if no packet is corrupt from its key frame's to
    its own.

    Args:
        decoder: A PyAV codec context that no other thread uses.
        packets: They start with a key frame, or with the stream. Their `pts` is overwritten.
        corrupt_indices: Packets that the container shows to be corrupt.
        requested_indices: If set, only their frames are yielded, and decoding skips what it can.
    """
    error_indices = sorted(corrupt_indices)
    key_index = 0
    # An error in a reference shows only after its B-frames, which are displayed before it.
    delayed_frames: deque[tuple[int, int, Any]] = deque()

    def release_frame() -> DecodedFrame:
        first_index, index, frame = delayed_frames.popleft()
        is_intact = bisect_left(error_indices, first_index) >= bisect_left(error_indices, index + 1)
        return DecodedFrame(index, frame, is_intact)

    for index, frame in decode_frames(decoder, packets, requested_indices):
        if frame is None or frame.is_corrupt:
            insort(error_indices, index)
        if frame is None:
            continue
        key_index = index if frame.key_frame else key_index
        if requested_indices is None or index in requested_indices:
            delayed_frames.append((key_index, index, frame))
        if len(delayed_frames) > MAX_REORDERED_FRAMES:
            yield release_frame()
    while delayed_frames:
        yield release_frame()


def decode_frames(
    decoder: Any,
    packets: Iterable[NumberedPacket],
    requested_indices: Collection[int] | None = None,
) -> Iterator[tuple[int, Any]]:
    """Yield each frame after its packet's index; None in place of the frame marks an error."""
    decoder.flush_buffers()
    last_index = 0
    for index, packet in chain(packets, [(-1, None)]):  # None drains the decoder
        decoder.skip_frame = "DEFAULT"
        if packet is not None:
            packet.pts = last_index = index  # the decoder copies it to the frame
            is_requested = requested_indices is None or index in requested_indices
            # In H.265 a frame that is marked as no reference may still be one, for a higher layer.
            if decoder.name == "h264" and not is_requested:
                decoder.skip_frame = "NONREF"
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            # Each decoding thread delays the report of an error by one packet.
            for delay in range(max(1, decoder.thread_count)):
                yield last_index - delay, None
        else:
            yield from ((frame.pts, frame) for frame in frames)
