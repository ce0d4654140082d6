"""Finds the rows whose files no longer exist, and distinguishes that from an unmounted disk."""

import os
import shlex
from pathlib import Path

import numpy as np

from greyreid.core.data.crops.records import find_deleted_crops
from greyreid.core.gallery.lookup import iter_paths
from greyreid.core.gallery.sources import get_root_directories
from greyreid.core.gallery.store import Store
from greyreid.core.runtime.errors import UserError, format_item_list

_CHUNK_SIZE = 50_000  # rows, so that no writer waits for the file system


def find_missing_slots(store: Store) -> np.ndarray:
    """Return the slots whose files do not exist. Inaccessible files and empty paths are skipped."""
    slots = [slot for slot, path in iter_paths(store, _CHUNK_SIZE) if _is_missing(path)]
    return np.array(slots, np.int64)


def require_mounted(store: Store, missing_slots: np.ndarray, selected_slots: np.ndarray) -> None:
    """Refuse `selected_slots` if every file of a source or root directory of theirs is missing.

    A file counts as deleted if its directory still holds another image of the gallery, or if
    it is a crop whose crop directory is still there.
    """
    if not len(selected_slots):
        return
    rows = store.get_rows(store.get_image_slots())
    rows = rows[rows.labels.paths != ""]
    exists = ~np.isin(rows.slots, missing_slots)
    mounted_directories = set(map(os.path.dirname, rows.labels.paths[exists]))
    indices = np.flatnonzero(np.isin(rows.slots, selected_slots))
    paths = rows.labels.paths[indices]
    is_deleted = find_deleted_crops(paths)
    is_deleted |= [os.path.dirname(path) in mounted_directories for path in paths]
    indices = indices[~is_deleted]
    absent_sources = set(rows.sources[indices]) - set(rows.sources[exists]) - {""}
    options = [["--source", source] for source in sorted(absent_sources)]
    if not options:
        directories = map(Path, mounted_directories)
        mounted_roots = {root for path in directories for root in (path, *path.parents)}
        roots = set(map(Path, set(get_root_directories(rows.labels[indices]))))
        options = [["--directory", str(root)] for root in sorted(roots - mounted_roots)]
    if options:
        heading = (
            "nothing was removed, since every file of a source is missing. Mount its disk; or if "
            "it has moved, `embed` it with --append; or if it was deleted, remove it with:"
        )
        raise UserError(format_item_list(heading, map(shlex.join, options)))


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
