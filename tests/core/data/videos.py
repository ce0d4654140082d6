"""Generated videos. Each frame's grey level encodes its index, which identifies a crop's frame."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
from PIL import Image

from greyreid.core.data.readers import read_data
from greyreid.core.data.video.video_file import VideoFile

FRAME_COUNT, GREY_STEP = 60, 4
WIDTH, HEIGHT = 160, 96
GOP_LENGTH = 10
ALL_INDICES = list(range(FRAME_COUNT))


def render_frame(index):
    pixels = np.full((HEIGHT, WIDTH, 3), GREY_STEP * index, np.uint8)
    # Noise makes each frame span several MPEG-TS packets.
    pixels[80:] = np.random.default_rng(index).integers(256, size=(16, WIDTH, 1))
    return pixels


@cache
def encode_video(
    container="mp4",
    codec="libx264",
    *,
    indices=range(FRAME_COUNT),
    timestamps=None,
    b_frames=0,
    fps=10,
    scale=1,
    parameters="",
    render=render_frame,
):
    """Return a video of the frames `indices`. `parameters` are added to x264's or x265's."""
    common = f"keyint={GOP_LENGTH}:bframes={b_frames}:b-adapt=0:scenecut=0:crf=8:{parameters}"
    options = {
        "libx264": {"x264-params": f"threads=1:subme=1:me=dia:ref=2:{common}"},
        "libx265": {"x265-params": f"log-level=none:pools=none:rd=2:rdoq-level=0:{common}"},
        "libvpx-vp9": {"g": str(GOP_LENGTH), "deadline": "realtime", "crf": "4"},
        "libvpx": {"g": str(GOP_LENGTH), "qmax": "4"},
    }.get(codec, {"g": str(GOP_LENGTH), "bf": str(b_frames), "qmax": "2"})
    height, width = np.multiply(render(0).shape[:2], scale).tolist()
    buffer = io.BytesIO()
    # With its index first, a truncated MP4 file can be read.
    muxer_options = {"moov_size": "4096"} if container == "mp4" else {}
    with av.open(buffer, "w", container, muxer_options) as output:
        stream = output.add_stream(codec, fps, options, width=width, height=height, bit_rate=10**7)
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for index, timestamp in zip(indices, timestamps or range(len(indices)), strict=True):
            frame = av.VideoFrame.from_ndarray(render(index).repeat(scale, 0).repeat(scale, 1))
            frame.pts, frame.time_base = timestamp, Fraction(1, fps)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def list_packet_offsets(video):
    with av.open(io.BytesIO(video)) as container:
        return [packet.pos for packet in container.demux() if packet.size]


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def write_mot_file(path, tracks=None):
    """`tracks` gives each id's 1-based frames. The boxes of different tracks do not overlap."""
    tracks = tracks or {7: range(1, FRAME_COUNT + 1), 12: range(22, 27)}
    rows = sorted(
        (frame, track, 40 * (slot + 1))
        for slot, (track, frames) in enumerate(tracks.items())
        for frame in frames
    )
    return write_file(path, "".join("{},{},{},4,30,60,0.9,-1,-1,-1\n".format(*r) for r in rows))


def read_verified_crops(site):
    """Return the rows of `site` and their frame indices. Each crop must be from that frame."""
    rows = read_data(site, quiet=True).train
    indices = np.array([int(path[-10:-4]) - 1 for path in rows.paths])
    levels = [np.asarray(Image.open(path)).mean() for path in rows.paths]
    np.testing.assert_allclose(levels, GREY_STEP * indices, atol=GREY_STEP / 2 - 0.1)
    return rows, indices


def read_pixels(path, indices, box_frame_count=FRAME_COUNT):
    frames = []
    list(VideoFile(path, None).read_frames(indices, box_frame_count, frames.append))
    return {frame.index: frame.pixels for frame in frames}
