"""Decides which record of a crop directory a video belongs to, and rejects conflicts."""

from functools import cache
from pathlib import Path

from greyreid.core.data.crops.records import TABLE_FILE, ClipRecord, list_camera_directories
from greyreid.core.data.readers import get_spelling_key
from greyreid.core.data.times import get_clocks, require_comparable, to_seconds
from greyreid.core.data.video.frames import FrameSource
from greyreid.core.runtime.errors import UserError, escape_control_characters
from greyreid.core.runtime.files import hash_values
from greyreid.core.runtime.outputs import lock_target, require_empty_directory


def validate_camera_name(camera: str) -> None:
    """Raise `UserError` unless `camera` can name a directory beside `tracks.csv`."""
    is_plain = camera == escape_control_characters(camera).strip() and not set(camera) & set("/\\")
    if not is_plain or camera[:1] in ("", ".") or camera == TABLE_FILE:
        raise UserError(f"--camera {camera!r} is not a valid directory name; use one such as door")


def require_compatible(camera_directory: Path, start: str | None) -> None:
    """Reject a second spelling of a camera, and a `start` whose clock differs from the rest."""
    camera_directories = list_camera_directories(camera_directory.parent)
    if camera_directory not in camera_directories:
        for other in camera_directories:
            if get_spelling_key(other.name) == get_spelling_key(camera_directory.name):
                raise UserError(
                    f"{other.parent} has the camera {other.name!r}; pass --camera {other.name} if "
                    f"{camera_directory.name!r} is the same, or else a more distinct name"
                )
    starts = [clip.start for other in camera_directories for clip in ClipRecord.read_records(other)]
    if (start or "0") not in starts:  # a directory that already mixes them can still be resumed
        subject = f"--start {start or '0, the default,'} and of {camera_directory.parent}"
        require_comparable(get_clocks([*starts, start or "0"]), subject)


def open_clip(
    camera_directory: Path, frames: FrameSource, selection_digest: str, start: str | None
) -> ClipRecord:
    """Return the record that an earlier command left for this video, or else save a new one.

    Args:
        camera_directory: The caller holds its lock.
        frames: The video.
        plan: The digest of the boxes to crop.
        start: The user's `--start`, if any.
    """
    clips = ClipRecord.read_records(camera_directory)
    get_digest = cache(lambda byte_count: hash_values([frames.first_bytes[:byte_count]]))
    same_video = [clip for clip in clips if clip.video == get_digest(clip.video_byte_count)]
    same_selection = [clip for clip in same_video if clip.plan == selection_digest]
    start_seconds = to_seconds([start or "0"])[0]
    same_start = [clip for clip in clips if to_seconds([clip.start])[0] == start_seconds]
    if same_selection and same_selection == same_start:
        return same_selection[0]
    for clip in same_video:
        if len(clip.list_existing_crops(camera_directory)) < len(clip.times):
            raise UserError(
                f"crops of {clip.name} were deleted from {camera_directory}, and other boxes or "
                "settings would restore them; to restart this camera, delete that directory"
            )
    if conflicts := same_selection or same_start or (clips if start is None else []):
        raise UserError(
            f"{camera_directory} already has crops of {conflicts[0].name}, from other frames, "
            "boxes or settings. To add this camera's next video, pass its start time as --start; "
            "to restart this camera, delete that directory"
        )
    if not clips:
        require_empty_directory(camera_directory)
    number = max((clip.number for clip in clips), default=0) + 1
    byte_count = len(frames.first_bytes)
    clip = ClipRecord(
        number,
        frames.path.name,
        get_digest(byte_count),
        selection_digest,
        start or "0",
        {},
        byte_count,
    )
    with lock_target(camera_directory.with_name(TABLE_FILE)):  # other cameras may be starting too
        require_compatible(camera_directory, start)
        clip.mark_unfinished(camera_directory)
        clip.write_record(camera_directory)
    return clip
