"""Changes to a crop directory: writing its table, and erasing crops. See `records`."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np

from greyreid.core.data.crops.records import (
    TABLE_FILE,
    ClipRecord,
    find_crop_directory,
    list_camera_directories,
)
from greyreid.core.data.output_tables import TABLE_OUTPUT, write_rows
from greyreid.core.data.table import ImageTable
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import acquire_lock, lock_target

logger = get_logger(__name__)


def lock_camera_directory(camera_directory: Path) -> AbstractContextManager[None]:
    """Exclude other writers of `camera_directory`. Raises `UserError` if one is running."""
    busy_message = f"another command is writing in {camera_directory}; wait for it"
    return acquire_lock(camera_directory / ".lock", busy_message=busy_message)


def write_track_table(directory: Path) -> None:
    """Write `tracks.csv` from the records of all cameras, with the crops that still exist."""
    with lock_target(directory / TABLE_FILE):
        rows = [
            (f"{camera_directory}/{name}", camera_directory.name, os.path.dirname(name), time)
            for camera_directory in list_camera_directories(directory)
            for clip in ClipRecord.read_records(camera_directory)
            for name, time in clip.list_existing_crops(camera_directory).items()
        ]
        paths, cameras, tracks, times = np.array(rows, object).reshape(-1, 4).T
        table = ImageTable.from_columns(paths, cameras=cameras, tracks=tracks, times=times)
        write_rows(directory / TABLE_FILE, table)


def erase_crops(paths: Iterable[StrPath]) -> int:
    """Delete crops and their times permanently, and rewrite `tracks.csv`. It is idempotent.

    Args:
        paths: Crops of any crop directories. They need not exist any more.

    Returns:
        The number of files that this call deleted.

    Raises:
        UserError: `find_crop_directory` is None for a path. Nothing was deleted.
    """
    crop_names: dict[Path, set[str]] = defaultdict(set)  # by camera directory
    for crop in (Path(os.path.abspath(path)) for path in paths):
        if find_crop_directory(crop) is None:
            raise UserError(f"{crop} was not written by `data crop`, so no crop was deleted")
        crop_names[crop.parents[1]].add(f"{crop.parent.name}/{crop.name}")
    deleted_count = sum(
        _erase_in_camera(camera_directory, names)
        for camera_directory, names in crop_names.items()
        if camera_directory.exists()
    )
    for directory in {camera_directory.parent for camera_directory in crop_names}:
        table_path = directory / TABLE_FILE
        if not table_path.exists():  # writing one would hide an interrupted first `data crop`
            continue
        if TABLE_OUTPUT.is_same_type(table_path):
            write_track_table(directory)
        else:
            logger.warning(
                f"{table_path} was edited, so it is not rewritten; readers skip its deleted crops"
            )
    return deleted_count


def _erase_in_camera(camera_directory: Path, crop_names: set[str]) -> int:
    """Delete `crop_names`, clear their times in the records, and return the deleted file count."""
    with (
        lock_camera_directory(camera_directory),
        translate_file_errors("delete crops in", camera_directory),
    ):
        clips = ClipRecord.read_records(camera_directory)
        crops = [camera_directory / name for name in crop_names]
        existing_crops = [crop for crop in crops if os.path.lexists(crop)]
        for crop in existing_crops:
            crop.unlink()
        for track_directory in {crop.parent for crop in crops}:
            with suppress(OSError):  # it holds other crops
                track_directory.rmdir()
        for clip in clips:
            if erased_names := crop_names & clip.times.keys():
                clip.times |= dict.fromkeys(erased_names)
                clip.write_record(camera_directory)
    return len(existing_crops)
