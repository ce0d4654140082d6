"""Permanently erases rows from a gallery, and on request their crops."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from greyreid.core.data.crops.directory import erase_crops
from greyreid.core.gallery.ambiguity import require_unambiguous
from greyreid.core.gallery.crops import CropSelection, select_crops
from greyreid.core.gallery.embeddings import EMBEDDINGS_FILE
from greyreid.core.gallery.gallery import Gallery
from greyreid.core.gallery.opening import open_gallery
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.selection import RemovalConditions, select_rows
from greyreid.core.gallery.serialization import begin_file_transaction
from greyreid.core.gallery.sources import get_source_path
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.tombstones import get_tombstone_keys
from greyreid.core.gallery.transaction import Transaction
from greyreid.core.gallery.unfinished import Markers
from greyreid.core.runtime.errors import UserError, format_item_list, translate_file_errors
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Removal:
    """What a removal erased, or with `dry_run` would erase."""

    rows: GalleryRows
    untimed_count: int  # rows that stay, since they have no time to compare with a bound
    crops: CropSelection
    crop_count: int  # of `crops.crop_paths`, those that existed
    tombstones: np.ndarray
    abandoned_sources: Markers  # unfinished sources that are removed entirely

    def count_rows(self) -> dict[str, dict[str, int]]:
        """Return the row count of each name, for each of `identities`, `cameras` and `sources`."""
        columns: dict[str, Iterable[str]] = {
            "identities": self.rows.labels.identities,
            "cameras": self.rows.labels.cameras,
            "sources": map(get_source_path, self.rows.sources),
        }
        return {
            title: dict(Counter(filter(None, names)).most_common())
            for title, names in columns.items()
        }


def remove_rows(
    gallery: Gallery | StrPath, conditions: RemovalConditions, dry_run: bool, delete_crops: bool
) -> Removal:
    """Remove the rows of `gallery` that meet `conditions`; see `remove_from_gallery`.

    Crops are deleted first. After a kill the rows still name them, so a repeat finishes the work.
    """
    if not isinstance(gallery, Gallery):
        _validate_path(gallery)
    if dry_run:
        with open_gallery(gallery).read_snapshot() as store:
            removal = _plan_removal(store, conditions, delete_crops)
    else:
        with _begin_removal(gallery) as transaction:
            removal = _plan_removal(transaction.store, conditions, delete_crops)
            erase_crops(removal.crops.crop_paths)
            transaction.delete_rows(removal.rows.slots)
            transaction.add_tombstones(removal.tombstones)
            markers = transaction.store.get_unfinished_sources()
            transaction.set_unfinished_sources(
                tuple(marker for marker in markers if marker not in removal.abandoned_sources)
            )
    allows_no_match = conditions.before is not None or conditions.missing  # as in a nightly job
    if not (len(removal.rows) or removal.abandoned_sources or allows_no_match):
        descriptions = [f"{name} {value!r}" for name, value in conditions.filters.items()]
        if conditions.is_timed:
            descriptions.append("a time in that range")
        raise UserError(
            f"{gallery} has no image with {' and '.join(descriptions)}, so nothing was removed"
        )
    if paths := removal.crops.retained_paths:
        heading = f"{len(paths):,} files were not deleted, since they are not unmodified crops:"
        logger.warning(format_item_list(heading, paths))
    return removal


def _plan_removal(store: Store, conditions: RemovalConditions, delete_crops: bool) -> Removal:
    """Return what `conditions` erase, or raise a `UserError`. Nothing is changed."""
    rows, untimed_count = select_rows(store, conditions)
    require_unambiguous(rows, conditions)
    selects_identity = bool(conditions.names.keys() & {"identity", "track"})
    crops = CropSelection([], [])
    if delete_crops:
        complete_tracks = selects_identity and not (conditions.is_timed or conditions.missing)
        crops = select_crops(store, rows, complete_tracks)
    # Retention by age or by camera would add a tombstone for every image that was ever embedded.
    erased_digests = (
        rows.labels.digests if delete_crops and selects_identity else np.empty(0, object)
    )
    abandoned_sources: Markers = ()
    if conditions.source is not None and conditions == RemovalConditions(source=conditions.source):
        paths = {os.path.realpath(conditions.source), *map(get_source_path, set(rows.sources))}
        abandoned_sources = tuple(m for m in store.get_unfinished_sources() if m.path in paths)
    return Removal(
        rows,
        untimed_count,
        crops,
        crop_count=sum(map(os.path.lexists, crops.crop_paths)),
        tombstones=get_tombstone_keys(erased_digests[erased_digests != ""]),
        abandoned_sources=abandoned_sources,
    )


def _validate_path(path: StrPath) -> None:
    with translate_file_errors("read", path):
        os.stat(path)
    if not os.path.isdir(path) and not EMBEDDINGS_FILE.is_same_type(Path(path)):
        raise UserError(
            f"{path} is not a gallery that greyreid wrote, and rewriting it would lose its other "
            "arrays; convert it with `greyreid embed` first"
        )


def _begin_removal(gallery: Gallery | StrPath) -> AbstractContextManager[Transaction]:
    if isinstance(gallery, Gallery) or os.path.isdir(gallery):
        return open_gallery(gallery).begin_transaction(is_removal=True)
    return begin_file_transaction(gallery, is_removal=True)  # `open_gallery` would load it twice
