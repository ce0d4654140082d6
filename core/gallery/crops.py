"""Finds the files that `gallery remove --delete-crops` deletes."""

import os
from dataclasses import dataclass

import numpy as np

from greyreid.core.data.crops.records import find_crop_directory
from greyreid.core.data.hashes import compute_byte_digest
from greyreid.core.data.loading.pillow import MAX_BYTES
from greyreid.core.gallery.lookup import find_slots
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.store import Store
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import read_bytes


@dataclass(frozen=True)
class CropSelection:
    """The files of some rows, by what happens to them."""

    crop_paths: list[str]  # to erase, including those that an interrupted removal has deleted
    retained_paths: list[str]  # not written by `data crop`, or overwritten since they were embedded


def select_crops(store: Store, rows: GalleryRows, complete_tracks: bool) -> CropSelection:
    """Return the crops of `rows`.

    Args:
        store: The gallery that holds `rows`.
        rows: The rows to remove.
        complete_tracks: Also select the crops of their tracks that were never embedded, unless a
            row of that track stays in the gallery.

    Raises:
        UserError: The rows have files, but none is in a crop directory.
    """
    paths = rows.labels.paths
    is_crop = np.array(
        [bool(path) and find_crop_directory(path) is not None for path in paths], bool
    )
    # A row from another tool may have an unrecorded file, unlike a row that was added from memory.
    may_have_file = (paths != "") | (rows.labels.digests == "")
    if may_have_file.any() and not is_crop.any():
        example = paths[may_have_file][0] or "the first"
        raise UserError(
            f"nothing was removed, since no selected image, such as {example}, is "
            "in a directory that `data crop` wrote. Mount or `embed --append` that directory; or "
            "remove without --delete-crops, and delete the files yourself"
        )
    is_crop[is_crop] = list(map(_is_unchanged, paths[is_crop], rows.labels.digests[is_crop]))
    crop_paths, retained_paths = set(paths[is_crop]), set(paths[~is_crop]) - {""}
    if complete_tracks:
        directories = set(map(os.path.dirname, crop_paths)) - set(
            map(os.path.dirname, retained_paths)
        )
        for directory in filter(os.path.isdir, directories):
            with translate_file_errors("read", directory):
                track_paths = {os.path.join(directory, name) for name in os.listdir(directory)}
            unselected_paths = list(filter(find_crop_directory, track_paths - crop_paths))
            if not len(find_slots(store, "path", unselected_paths)):
                crop_paths.update(unselected_paths)
    return CropSelection(sorted(crop_paths), sorted(retained_paths))


def _is_unchanged(path: str, digest: str) -> bool:
    """Return False if `path` no longer has the content of `digest`."""
    if not digest or not os.path.exists(path):
        return True
    return digest.startswith(compute_byte_digest(read_bytes(path, MAX_BYTES)))
