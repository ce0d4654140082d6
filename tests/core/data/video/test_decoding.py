"""Each crop is from the frame of its box, with the right time, for every container and codec."""

import io

import av
import numpy as np
import pytest
from PIL import Image

from greyreid.core import UserError, crop_tracks
from greyreid.core.data.readers import read_data
from greyreid.core.data.video import decoding
from tests.core.data.videos import (
    ALL_INDICES,
    FRAME_COUNT,
    encode_video,
    read_pixels,
    read_verified_crops,
    render_frame,
    write_file,
    write_mot_file,
)

HALVES = range(28), range(28, FRAME_COUNT)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"b_frames": 3}),
        ("matroska", "libx264", {"b_frames": 3, "parameters": "open-gop=1"}),
        ("mpegts", "libx264", {"b_frames": 3}),
        ("mpegts", "libx264", {"parameters": "tff=1"}),
        ("mp4", "libx264", {"parameters": "intra-refresh=1:ref=1"}),
        ("avi", "libx264", {"b_frames": 3}),
        ("h264", "libx264", {"b_frames": 3}),
        ("mp4", "libx265", {"b_frames": 3}),
        ("avi", "mpeg4", {}),
        ("avi", "mpeg4", {"b_frames": 2}),
        ("avi", "mjpeg", {}),
        ("mpegts", "mpeg2video", {"b_frames": 2}),
        ("webm", "libvpx-vp9", {}),
        ("webm", "libvpx", {}),
    ],
)
def test_crops_have_the_right_frames_and_times(tmp_path, container, codec, options):
    tracks = {7: [1, 2, 9, 10, 11, 60], 12: [47, 48]}
    video = write_file(tmp_path / "video", encode_video(container, codec, **options))
    boxes = write_mot_file(tmp_path / "boxes.txt", tracks)
    assert crop_tracks(video, boxes, "door", tmp_path / "site").crops == 8
    rows, indices = read_verified_crops(tmp_path / "site")
    assert set(zip(rows.tracks, indices + 1, strict=True)) == {
        (str(track), frame) for track, frames in tracks.items() for frame in frames
    }
    assert set(rows.cameras) == {"door"} and not any(rows.identities)
    np.testing.assert_allclose(rows.times.astype(float), indices / 10, atol=1e-3)
    assert Image.open(rows.paths[0]).size == (30, 60)


@pytest.mark.parametrize("open_gop", [0, 1])
def test_skipping_packets_changes_no_pixel(tmp_path, open_gop):
    video = encode_video(b_frames=3, parameters=f"open-gop={open_gop}:keyint=14")
    with av.open(path := write_file(tmp_path / "video.mp4", video)) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode()]
    for count in (1, 2, 3, 5, 8, 200):
        indices = set(np.random.default_rng(count).choice(FRAME_COUNT, count).tolist())
        np.testing.assert_equal(read_pixels(path, indices), {i: expected[i] for i in indices})


def test_only_the_references_of_requested_frames_are_decoded(tmp_path, monkeypatch):
    video = b"".join(encode_video("mpegts", indices=half) for half in HALVES)
    decode_frames, decoded_indices = decoding.decode_frames, []

    def record_frames(*arguments):
        for index, frame in decode_frames(*arguments):
            decoded_indices.append(index)
            yield index, frame

    monkeypatch.setattr(decoding, "decode_frames", record_frames)
    assert set(read_pixels(write_file(tmp_path / "video.ts", video), {12, 49})) == {12, 49}
    assert sorted(decoded_indices) == [10, 11, 12, 48, 49]


@pytest.mark.parametrize(
    ("container", "codec", "first_timestamps"),
    [
        ("mpegts", "libx264", (0, 0)),
        ("mpegts", "libx264", (2, 30)),  # only the continuity counter restarts
        ("mpegts", "libx264", (9000, 0)),  # FFmpeg takes this for an overflow
        ("mpegts", "libx265", (0, 0)),
        ("vob", "libx264", (0, 0)),
        ("vob", "mpeg2video", (0, 0)),
    ],
)
def test_joined_segments_are_complete_and_times_increase(
    crop_all, container, codec, first_timestamps
):
    segments = (
        encode_video(container, codec, indices=h, timestamps=range(t, t + len(h)), b_frames=2)
        for h, t in zip(HALVES, first_timestamps, strict=True)
    )
    indices, times = crop_all(b"".join(segments))
    assert indices == ALL_INDICES
    np.testing.assert_allclose(times, np.divide(indices, 10), atol=1e-3)


@pytest.mark.parametrize("container", ["h264", "mpegts"])
def test_later_frames_are_scaled_to_the_first_size(crop_all, container):
    def render_with_margin(index):  # unscaled, a box would reach into the white margin
        return np.pad(render_frame(index)[:, 32:], [(0, 0), (32, 0), (0, 0)], constant_values=255)

    def render_lighter(index):  # FFmpeg's scaler darkens a flat image by one level
        return render_with_margin(index).clip(0, 254) + 1

    first = encode_video(container, indices=HALVES[0], render=render_with_margin)
    second = encode_video(container, indices=HALVES[1], render=render_lighter, scale=2, b_frames=2)
    assert crop_all(first + second)[0] == ALL_INDICES


def test_raw_stream_has_the_frame_rate_of_its_headers(crop_all):
    times = crop_all(encode_video("h264", fps=12))[1]
    np.testing.assert_allclose(times, np.divide(ALL_INDICES, 12), atol=1e-3)


@pytest.mark.parametrize(("container", "codec"), [("mjpeg", "mjpeg"), ("hevc", "libx265")])
def test_raw_stream_with_no_frame_rate_requires_fps(crop_all, container, codec):
    video = encode_video(container, codec, parameters="vui-timing-info=0")
    with pytest.raises(UserError, match="no frame rate; pass --fps"):
        crop_all(video)
    assert crop_all(video, fps=4)[1][-1] == 14.75


def test_timestamps_that_ignore_b_frames_do_not_reorder_the_crops(crop_all):
    buffer = io.BytesIO()
    raw = av.open(io.BytesIO(encode_video("h264", b_frames=2)))
    with raw, av.open(buffer, "w", "mp4") as output:
        stream = output.add_stream_from_template(raw.streams.video[0])
        for index, packet in enumerate(packet for packet in raw.demux() if packet.size):
            packet.pts = packet.dts = index * packet.duration
            packet.stream = stream
            output.mux(packet)
    assert crop_all(buffer.getvalue())[0] == ALL_INDICES


@pytest.mark.parametrize("container", ["matroska", "mp4"])
def test_times_follow_an_uneven_clock_from_the_start_option(tmp_path, container):
    timestamps = (*range(31), *range(81, 109), 112)
    video = write_file(tmp_path / "v", encode_video(container, timestamps=timestamps, b_frames=2))
    boxes = write_mot_file(tmp_path / "boxes.txt")
    crop_tracks(video, boxes, "door", tmp_path / "site", start="2026/05/04 23:59:55 +02:00")
    times = sorted(read_verified_crops(tmp_path / "site")[0].times)
    assert times[0] == "2026-05-04T23:59:55.000+02:00"
    assert times[-1] == "2026-05-05T00:00:06.200+02:00"


def test_image_directory_is_read_in_numeric_order_at_its_frame_rate(tmp_path):
    write_file(tmp_path / "MOT17-02/seqinfo.ini", "[Sequence]\r\nframeRate=25\r\n")
    (images := tmp_path / "MOT17-02/img1").mkdir()
    for index in ALL_INDICES:
        Image.fromarray(render_frame(index)).save(images / f"frame{index + 1}.png")
    boxes = write_mot_file(tmp_path / "boxes.txt")
    crop_tracks(images.parent, boxes, "door", tmp_path / "site")
    rows, indices = read_verified_crops(tmp_path / "site")
    np.testing.assert_allclose(rows.times.astype(float), indices / 25)

    (images / "frame23.png").write_bytes(b"corrupt")
    with pytest.raises(UserError, match=r"lacks frame 23.*20 of the 21 crops"):
        crop_tracks(images, boxes, "hall", tmp_path / "site")
    (images / "frame9.png").unlink()
    with pytest.raises(UserError, match=r"frame10\.png does not directly follow frame8"):
        crop_tracks(images, boxes, "yard", tmp_path / "site")


def test_rotated_video_is_turned_upright(tmp_path):
    with av.open(str(video := tmp_path / "phone.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=160, height=96)
        stream.set_display_rotation(90)  # anticlockwise, so that the right end is the top
        pixels = np.zeros((96, 160, 3), np.uint8)
        pixels[:, 80:] = 200
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode(None)])
    boxes = write_file(tmp_path / "boxes.txt", "1,1,0,0,40,70\n1,2,0,90,40,70\n")
    crop_tracks(video, boxes, "phone", tmp_path / "out")
    crops = [np.asarray(Image.open(path)) for path in read_data(tmp_path / "out").train.paths]
    np.testing.assert_allclose([crop.mean() for crop in crops], [200, 0], atol=3)


def test_other_files_are_rejected_and_a_playlist_opens_nothing(tmp_path):
    write_file(tmp_path / "door.mp4", video := encode_video())
    write_file(tmp_path / "headless.mp4", video[:32] + video[32 + 4096 :])
    write_file(tmp_path / "list.mp4", "ffconcat version 1.0\nfile door.mp4\n")
    boxes = write_mot_file(tmp_path / "boxes.txt")
    for name in ("headless.mp4", "list.mp4", "missing.mp4"):
        with pytest.raises(UserError, match=f"cannot read .*{name}"):
            crop_tracks(tmp_path / name, boxes, "door", tmp_path / "site")
