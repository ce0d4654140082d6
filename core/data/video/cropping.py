"""`data crop`: extracts the crops of each track from a video."""

import os
import sys
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from greyreid.core.data.crops.directory import lock_camera_directory, write_track_table
from greyreid.core.data.crops.records import TABLE_FILE, ClipRecord
from greyreid.core.data.output_tables import TABLE_OUTPUT
from greyreid.core.data.readers.cells import normalize_label
from greyreid.core.data.times import add_seconds, parse_time
from greyreid.core.data.video.boxes.reader import BoxOptions, read_boxes
from greyreid.core.data.video.clips import open_clip, require_compatible, validate_camera_name
from greyreid.core.data.video.frames import Frame, FrameSource
from greyreid.core.data.video.image_directory import ImageDirectory
from greyreid.core.data.video.selection import Selection, select_boxes
from greyreid.core.data.video.video_file import VideoFile
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import StrPath, hash_values
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.progress import show_progress

logger = get_logger(__name__)

SAVE_INTERVAL_SECONDS = 10
JPEG_QUALITY = 95

PendingCrops = dict[int, list[tuple[str, list[int]]]]  # names and corners, by frame index


@dataclass(frozen=True)
class CropSummary:
    """The result of `crop_tracks`, for one video.

    Attributes:
        crops: The number of this video's crops in the crop directory.
        tracks: The number of tracks that they belong to.
        dropped: The number of boxes without a crop, by reason: `outside` the frame, `tiny`,
            `covered` by other boxes, or `thinned` to `per_track`.
        table: The path of `tracks.csv`, which lists the crops of all cameras.
        deleted: The number of crops that were deleted after a previous call. They are not written
            again.
        reading: A sentence that states how the boxes were interpreted.
    """

    crops: int
    tracks: int
    dropped: dict[str, int]
    table: Path
    deleted: int
    reading: str


def crop_tracks(
    video: StrPath,
    boxes: StrPath,
    camera: str,
    out: StrPath,
    *,
    per_track: int = 16,
    start: str | None = None,
    fps: float | None = None,
    box_format: str | None = None,
    first_frame: int | None = None,
    frame_stride: int | None = None,
    class_name: str | int | None = None,
) -> CropSummary:
    """Add the crops of one video to the crop directory `out`. Repeating the call resumes it.

    Args:
        video: A video file, or a directory of frames.
        boxes: The tracker's output: a file, or a directory with a file per frame.
        camera: The camera's name, and that of its directory in `out`.
        out: The crop directory, which may hold other cameras and videos.
        per_track: The maximum number of crops of a track.
        start: The time of the first frame, in seconds or as a date.
        fps: The frame rate, which overrides the video's timestamps.
        box_format: The format of boxes that have no header; by default it is detected.
        first_frame: The frame number of the video's first frame in `boxes`, such as 0 or 1.
        frame_stride: N, if the tracker processed only every Nth frame and numbered those
            consecutively.
        class_name: The name or id of the class to keep; by default, the person class.

    Returns:
        The counts of crops, tracks and dropped boxes, and the path of the table.

    Raises:
        UserError: An input is invalid or ambiguous, and nothing was written. Or some frames are
            missing or corrupt, and all other crops were written.
    """
    validate_camera_name(camera := normalize_label(camera))
    if not 2 <= per_track <= sys.maxsize:
        raise UserError(f"--per-track must be from 2 to {sys.maxsize:,}, not {per_track}")
    if fps is not None and not 1e-3 <= fps <= 1e4:
        raise UserError(f"--fps must be from 0.001 to 10,000, not {fps}")
    start = None if start is None else parse_time(start, "--start")
    class_name = None if class_name is None else str(class_name)
    box_options = BoxOptions(camera, box_format, first_frame, frame_stride, class_name)
    camera_directory = Path(os.path.abspath(out), camera)
    TABLE_OUTPUT.validate_target(table_path := camera_directory.with_name(TABLE_FILE))
    require_compatible(camera_directory, start)

    source_class = ImageDirectory if os.path.isdir(video) else VideoFile
    frames: FrameSource = source_class(Path(video), fps)
    tracked_boxes = read_boxes(Path(boxes), frames, box_options)
    logger.info(tracked_boxes.description)
    selection = select_boxes(tracked_boxes, frames.size, per_track)
    _require_boxes_in_frame(selection, frames, boxes)
    selection_digest = hash_values(
        [selection.frame_indices, selection.track_ids, selection.corners, fps]
    )

    with lock_camera_directory(camera_directory):
        clip = open_clip(camera_directory, frames, selection_digest, start)
        pending = _list_pending_crops(selection, clip, camera_directory)
        if pending:
            clip.mark_unfinished(camera_directory)
            try:
                _write_crops(frames, tracked_boxes.frame_count, pending, clip, camera_directory)
            finally:
                clip.write_record(camera_directory)
        write_track_table(camera_directory.parent)
        clip.mark_finished(camera_directory)
    crop_names = clip.list_existing_crops(camera_directory)
    if pending:
        raise UserError(
            f"{video} is truncated or corrupt: it lacks frame {min(pending) + 1:,}. It has "
            f"{frames.frame_count:,} frames, and {boxes} covers {tracked_boxes.frame_count:,}. "
            f"{len(crop_names):,} of the {len(selection.corners):,} crops are in "
            f"{camera_directory}; with the complete video, the same command adds the rest"
        )
    return CropSummary(
        len(crop_names),
        len(set(map(os.path.dirname, crop_names))),
        selection.dropped_counts,
        table_path,
        len(selection.corners) - len(crop_names),
        tracked_boxes.description,
    )


def _require_boxes_in_frame(selection: Selection, frames: FrameSource, boxes: StrPath) -> None:
    """Reject boxes that yield no crop, or that mostly lie outside the frame."""
    counts = selection.dropped_counts
    box_count = len(selection.corners) + sum(counts.values())
    if not selection.corners or 2 * counts["outside"] > box_count:
        reasons = ", ".join(f"{count:,} are {reason}" for reason, count in counts.items() if count)
        raise UserError(
            f"of the {box_count:,} boxes in {boxes}, {reasons}. Check that they are for "
            f"{frames.path}, which is {frames.size[1]}×{frames.size[0]}, and check --box-format"
        )


def _list_pending_crops(
    selection: Selection, clip: ClipRecord, camera_directory: Path
) -> PendingCrops:
    """Return the crops that were never written, except those of a track that was deleted."""
    existing_tracks = set(map(os.path.dirname, clip.list_existing_crops(camera_directory)))
    deleted_tracks = set(map(os.path.dirname, clip.times)) - existing_tracks
    pending = defaultdict(list)
    for frame_index, track_id, corners in zip(
        selection.frame_indices, selection.track_ids, selection.corners, strict=True
    ):
        name = clip.get_crop_name(track_id, frame_index)
        if name not in clip.times and os.path.dirname(name) not in deleted_tracks:
            pending[frame_index].append((name, corners))
    return pending


def _write_crops(
    frames: FrameSource,
    box_frame_count: int,
    pending: PendingCrops,
    clip: ClipRecord,
    camera_directory: Path,
) -> None:
    """Write the `pending` crops and record them in `clip`. Unreadable frames stay in `pending`."""

    def write_frame_crops(frame: Frame) -> None:
        for name, (left, top, right, bottom) in pending.pop(frame.index):
            with translate_file_errors("write", path := f"{camera_directory}/{name}"):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                crop = Image.fromarray(frame.pixels[top:bottom, left:right].copy())
                crop.save(path, "JPEG", quality=JPEG_QUALITY)
            clip.times[name] = add_seconds(clip.start, frame.seconds)

    next_save, total = time.monotonic() + SAVE_INTERVAL_SECONDS, len(pending)
    progress_bar = show_progress(None, "cropping", total=total, unit=" frames", leave=False)
    with (
        progress_bar,
        closing(frames.read_frames(set(pending), box_frame_count, write_frame_crops)) as steps,
    ):
        for _ in steps:
            progress_bar.update(total - len(pending) - progress_bar.n)
            if time.monotonic() > next_save:
                clip.write_record(camera_directory)
                next_save = time.monotonic() + SAVE_INTERVAL_SECONDS
