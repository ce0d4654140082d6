"""The state of a crop directory: `CAMERA/TRACK/FRAME.jpg`, as `data crop` writes it.

Each camera directory has a hidden record of every video that was cropped into it, and an
`.unfinished` marker beside the record until all crops and `tracks.csv` are written. A crop that is
recorded and has no file was deleted on purpose: readers skip it, and `data crop` never restores it.

This module imports no data reader, so every reader can import it.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path
from typing import Self

import numpy as np

from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import StrPath, read_versioned_json
from greyreid.core.runtime.outputs import write_json, write_text

FORMAT = 2
TABLE_FILE = "tracks.csv"
FIRST_RECORD_FILE = ".clip-1.json"  # identifies a camera directory

_CROP_NAME = re.compile(r"\d{6,}\.jpg")


@dataclass
class ClipRecord:
    """The record of one video of a camera. The field names are the stored JSON keys."""

    number: int  # 1-based
    name: str
    video: str  # digest of the video's first bytes
    plan: str  # digest of the selected boxes and of `fps`
    start: str  # time of the first frame
    # The time of each written crop, by its path in the camera directory; None once it is erased.
    times: dict[str, str | None] = field(default_factory=dict)
    # How many bytes `video` covers, which is fewer for a short truncated copy. None in format 1.
    video_byte_count: int | None = None

    @classmethod
    def read_records(cls, camera_directory: Path) -> list[Self]:
        """Return the records in `camera_directory`, ordered by `number`."""
        keys = {"number": int, "name": str, "video": str, "plan": str, "start": str, "times": dict}
        paths = camera_directory.glob(".clip-*.json")
        records = (read_versioned_json(path, FORMAT, **keys) for path in paths)
        clips = [
            cls(
                **{key: record[key] for key in keys},
                video_byte_count=record.get("video_byte_count"),
            )
            for record in records
        ]
        return sorted(clips, key=lambda clip: clip.number)

    def get_crop_name(self, track_id: int, frame_index: int) -> str:
        """Return a crop's path in the camera directory. Track ids restart in every video."""
        prefix = f"video{self.number}-" if self.number > 1 else ""
        return f"{prefix}{track_id}/{frame_index + 1:06}.jpg"

    def list_existing_crops(self, camera_directory: Path) -> dict[str, str]:
        """Return the time of each written crop that was neither erased nor deleted, by name."""
        return {
            name: time
            for name, time in sorted(self.times.items())
            if time is not None and os.path.exists(f"{camera_directory}/{name}")
        }

    def write_record(self, camera_directory: Path) -> None:
        """Write the record atomically. Other threads may be adding to `times`."""
        record = {"format": FORMAT} | vars(self) | {"times": self.times.copy()}
        write_json(camera_directory / f".clip-{self.number}.json", record)

    def mark_unfinished(self, camera_directory: Path) -> None:
        """Make `require_finished` reject the crop directory until `mark_finished`."""
        write_text(self._get_marker_path(camera_directory), self.name)

    def mark_finished(self, camera_directory: Path) -> None:
        """Delete the marker. Call this after `tracks.csv` is written."""
        with translate_file_errors("write in", camera_directory):
            self._get_marker_path(camera_directory).unlink(missing_ok=True)

    def _get_marker_path(self, camera_directory: Path) -> Path:
        return camera_directory / f".clip-{self.number}.unfinished"


def list_camera_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that `data crop` wrote; none unless it is a crop directory."""
    records = glob(f"*/{FIRST_RECORD_FILE}", root_dir=directory)
    return sorted(directory / os.path.dirname(record) for record in records)


def find_crop_directory(path: StrPath) -> Path | None:
    """Return the crop directory that holds, or held, the crop `path`; None for any other file."""
    crop = Path(os.path.abspath(path))
    if not _CROP_NAME.fullmatch(crop.name) or len(crop.parents) < 3:
        return None
    _, camera_directory, directory = crop.parents[:3]
    if os.path.exists(camera_directory / FIRST_RECORD_FILE):
        return directory
    if not os.path.lexists(camera_directory) and list_camera_directories(directory):
        return directory  # the camera directory was deleted
    return None


def find_deleted_crops(paths: Collection[str]) -> np.ndarray:
    """Return a mask of the absolute `paths` that are crops of `data crop` and no longer exist.

    Any table may list such crops: `tracks.csv`, or the output of `link`.
    """
    example_paths = {path.rsplit("/", 2)[0]: path for path in paths}
    prefixes = tuple(f"{key}/" for key, path in example_paths.items() if find_crop_directory(path))
    if not prefixes:
        return np.zeros(len(paths), bool)
    is_deleted = (path.startswith(prefixes) and not os.path.exists(path) for path in paths)
    return np.fromiter(is_deleted, bool, len(paths))


def require_finished(path: StrPath) -> None:
    """Raise `UserError` if `path` is an unfinished crop directory, or lies inside one.

    It does not descend below `path`, which would list every dataset twice. To reject a directory
    above a crop directory, call it for each listed directory that contains `FIRST_RECORD_FILE`.
    """
    source = Path(os.path.abspath(path))
    directory = source.parent if source.name == TABLE_FILE else source
    for ancestor in (source, *source.parents[:2]):
        if os.path.exists(ancestor / FIRST_RECORD_FILE):
            directory = ancestor.parent
    camera_directories = list_camera_directories(directory)
    for camera_directory in camera_directories:
        for marker in sorted(camera_directory.glob(".clip-*.unfinished")):
            raise UserError(
                f"{directory} is unfinished: `data crop` of {marker.read_text('utf-8')} for camera "
                f"{camera_directory.name} was interrupted or is still running; repeat that command"
            )
    if camera_directories and not (directory / TABLE_FILE).exists():
        raise UserError(
            f"{directory} is unfinished: it has no {TABLE_FILE}; repeat the last `data crop`"
        )
