"""A corrupt or truncated stream loses some crops, and never gives a crop of the wrong frame."""

import cv2
import numpy as np
import pytest

from tests.core.data.videos import (
    ALL_INDICES,
    FRAME_COUNT,
    GREY_STEP,
    encode_video,
    list_packet_offsets,
    read_pixels,
    write_file,
)

TS_PACKET_BYTES = 188


def remove_bytes(video, offset, length):
    return video[:offset] + video[offset + length :]


def test_decoding_resumes_at_the_key_frame_after_a_lost_packet(crop_all):
    video = encode_video("mpegts")
    corrupt_video = remove_bytes(
        video, list_packet_offsets(video)[20] + TS_PACKET_BYTES, TS_PACKET_BYTES
    )
    indices, times = crop_all(corrupt_video, error="lacks frame 20")
    assert indices == [*range(19), *range(30, FRAME_COUNT)]
    np.testing.assert_allclose(times, np.divide(indices, 10))


@pytest.mark.parametrize(("codec", "b_frames"), [("libx264", 0), ("libx264", 2), ("libx265", 2)])
@pytest.mark.parametrize("counted_on", ["corrupt", "intact"])
def test_random_packet_loss_gives_no_wrong_frame(tmp_path, codec, b_frames, counted_on):
    """The tracker saw the intact stream, or read the corrupt file with OpenCV."""
    video, rng = encode_video("mpegts", codec, b_frames=b_frames), np.random.default_rng(0)
    offsets = list_packet_offsets(video)
    for _ in range(6):
        offset = rng.integers(offsets[12], offsets[38]) // TS_PACKET_BYTES * TS_PACKET_BYTES
        corrupt_video = remove_bytes(video, offset, TS_PACKET_BYTES * rng.choice([1, 7, 30]))
        path = write_file(tmp_path / "video.ts", corrupt_video)
        levels = np.multiply(ALL_INDICES, GREY_STEP)
        if counted_on == "corrupt":
            capture, levels = cv2.VideoCapture(str(path)), []
            while (image := capture.read()[1]) is not None:
                levels.append(image[:64].mean())
        frames = read_pixels(path, range(len(levels)), len(levels))
        assert len(levels) - 1 in frames and len(frames) >= FRAME_COUNT - 26
        for index, pixels in frames.items():
            assert abs(pixels[:64].astype(float) - levels[index]).max() < GREY_STEP


@pytest.mark.parametrize("container", ["mp4", "h264"])
def test_corrupt_reference_loses_its_b_frames_and_the_rest_of_its_gop(crop_all, container):
    video = bytearray(encode_video(container, b_frames=2))
    offset = list_packet_offsets(video)[21] + 16  # in frame 23, which frames 21 and 22 reference
    video[offset : offset + 600] = b"\xff" * 600
    indices, _ = crop_all(bytes(video), error="lacks frame 22")
    assert indices == [*range(21), *range(30, FRAME_COUNT)]


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "avi", "h264"])
def test_video_truncated_before_a_b_frame_is_completed_by_the_full_file(
    tmp_path, crop_all, container
):
    video = encode_video(container, b_frames=2)
    # The last packet is frame 53; its B-frames 51 and 52 are lost.
    truncated_video = video[: list_packet_offsets(video)[52]]
    indices, _ = crop_all(truncated_video, error="truncated")
    assert 48 <= len(indices) <= 51
    modified_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.jpg")}
    assert crop_all(video)[0] == ALL_INDICES
    assert {path: path.stat().st_mtime_ns for path in modified_times} == modified_times


def test_very_short_truncated_copy_is_recognised_as_the_same_video(crop_all):
    video = encode_video(b_frames=2)
    assert len(crop_all(video[:20_000], error="truncated")[0]) < 30
    assert crop_all(video)[0] == ALL_INDICES


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_last_box_in_a_truncated_b_frame_gets_no_crop(crop_all, container):
    video = encode_video(container, b_frames=2)
    truncated_video = video[: list_packet_offsets(video)[52]]
    assert crop_all(truncated_video, error="lacks frame 52", frame_count=52)[0] == ALL_INDICES[:51]


def test_recording_that_starts_within_a_gop_counts_from_its_first_key_frame(crop_all):
    video = encode_video("mpegts", indices=(*[59] * 10, *ALL_INDICES), b_frames=2)
    offsets = list_packet_offsets(video)
    assert crop_all(remove_bytes(video, offsets[0], offsets[4] - offsets[0]))[0] == ALL_INDICES
