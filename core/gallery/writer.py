"""The one way that rows enter a gallery, whether it is a store, an `.npz` file or in memory.

`upsert_rows` adds or updates rows within one transaction. `SourceWriter` applies the same rules to
a large source, in many transactions, and embeds no content that is already stored.
"""

from collections.abc import Set

import numpy as np

from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.table import ImageTable
from greyreid.core.data.times import Clock, get_clocks, require_comparable
from greyreid.core.gallery.lookup import find_slots, find_slots_by_content
from greyreid.core.gallery.relocation import RowMatching, has_other_rows, match_rows
from greyreid.core.gallery.rows import LABEL_COLUMNS, GalleryRows, find_unique_rows
from greyreid.core.gallery.sources import Source
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.tombstones import match_tombstones
from greyreid.core.gallery.transaction import Transaction, begin_transaction
from greyreid.core.gallery.unfinished import UnfinishedSource
from greyreid.core.runtime.errors import UserError

OTHER_IMAGES_MESSAGE = "{} contains other images; add to it with --append, or delete it"
NO_FINGERPRINT_MESSAGE = (
    "{} does not record which model computed its features, so no rows can be added to it; embed "
    "its images into a new gallery"
)


def upsert_rows(
    transaction: Transaction, rows: GalleryRows, features: np.ndarray, description: str
) -> np.ndarray:
    """Insert `rows`, or update the stored rows that they match; see `match_rows`.

    Args:
        transaction: The open write transaction.
        rows: N rows with digests and canonical times. Of several with one key, the first is used.
        features: Float32 [N, D]. Content that is already stored keeps its stored feature.
        description: Names the gallery and the rows in an error message.

    Returns:
        The slots [N], with -1 for a row that has a tombstone.
    """
    store = transaction.store
    indices, inverse = find_unique_rows(rows.labels)
    is_allowed = ~match_tombstones(rows.labels.digests[indices], store.get_tombstones())
    rows, features = rows[indices[is_allowed]], features[indices[is_allowed]]
    stored = _get_related_rows(store, rows.labels.paths, rows.labels.digests)
    matching = match_rows(stored, rows, append=True)
    slots = np.full(len(indices), -1)
    slots[is_allowed] = _write_matching(transaction, stored, matching, features, description)
    return slots[inverse]


class SourceWriter:
    """Writes one source to a store: `begin_source`, then `write_batch` until all rows are stored.

    Each call is one transaction. The store marks the source as unfinished until the last.
    """

    rows: GalleryRows  # the readable rows with no tombstone, with their inherited labels
    replaced_rows: GalleryRows  # stored rows that were deleted, since their files changed
    erased_count: int  # images that were skipped, since they have a tombstone

    def __init__(
        self, store: Store, source: Source, name: str, external_clocks: Set[Clock] = frozenset()
    ) -> None:
        """`name` names the gallery. `external_clocks` are those of its rows outside `store`."""
        self._store, self._source, self._name = store, source, name
        self._external_clocks = external_clocks
        self._contents = set(get_byte_digests(source.labels.digests))

    def begin_source(self, provenance: Provenance, append: bool) -> np.ndarray:
        """Store the rows whose content is in the store, and return the other indices of `rows`."""
        store, source = self._store, self._source
        with begin_transaction(store) as transaction:
            stored = _get_related_rows(store, source.labels.paths, source.labels.digests)
            if not append and (
                len(stored) < store.count_images() or has_other_rows(stored.labels, source.labels)
            ):
                raise UserError(OTHER_IMAGES_MESSAGE.format(self._name))
            is_erased = match_tombstones(source.labels.digests, store.get_tombstones())
            is_usable = (source.labels.read_errors == "") & ~is_erased
            labels = source.labels[is_usable]
            incoming = GalleryRows(
                labels,
                np.array([source.stat_signatures.get(path, "") for path in labels.paths], object),
                find_seen_in_training(provenance, labels),
                source.get_row_names(stored)[is_usable],
            )
            matching = match_rows(stored, incoming, append)
            self.rows, self.replaced_rows = matching.rows, stored[matching.replaced_indices]
            self.erased_count = int(is_erased.sum())
            pending_indices = np.flatnonzero(matching.feature_indices < 0)
            self._overlaps_gallery = len(pending_indices) < len(incoming)
            self._marker = UnfinishedSource.from_labels(source.path, labels, pending_indices)
            self._write_rows(transaction, stored, matching, None, not len(pending_indices))
        return pending_indices

    def write_batch(self, indices: np.ndarray, features: np.ndarray, is_last: bool) -> None:
        """Store `rows[indices]` with their `features` [len(indices), D]."""
        rows = self.rows[indices]
        with begin_transaction(self._store) as transaction:
            # A concurrent writer may have stored some of these rows since `begin_source`.
            fileless_digests = rows.labels.digests[rows.labels.paths == ""]
            stored = _get_related_rows(self._store, rows.labels.paths, fileless_digests)
            matching = match_rows(stored, rows, append=True)
            self._write_rows(transaction, stored, matching, features, is_last)

    def _write_rows(
        self,
        transaction: Transaction,
        stored: GalleryRows,
        matching: RowMatching,
        features: np.ndarray | None,
        is_complete: bool,
    ) -> None:
        """Apply `matching`, and replace the markers that this source continues with its marker."""
        description = f"{self._name} and {self._source.path}"
        _write_matching(transaction, stored, matching, features, description, self._external_clocks)
        markers = [
            marker
            for marker in self._store.get_unfinished_sources()
            if not marker.is_continued_by(self._source.path, self._contents, self._overlaps_gallery)
        ]
        if not is_complete:
            markers.append(self._marker)
        markers += self._source.unfinished_sources
        transaction.set_unfinished_sources(tuple(dict.fromkeys(markers)))


def find_seen_in_training(provenance: Provenance, labels: ImageTable) -> np.ndarray:
    """Return a mask of the rows of `labels` whose image or identity the model was trained on."""
    return provenance.get_seen_mask(labels) | labels.get_identity_mask(
        provenance.find_seen_identities(labels)
    )


def _get_related_rows(store: Store, paths: np.ndarray, digests: np.ndarray) -> GalleryRows:
    """Return the stored rows that have one of the non-empty `paths`, or one of `digests`."""
    slots_by_path = find_slots(store, "path", paths[paths != ""])
    return store.get_rows(np.r_[slots_by_path, find_slots_by_content(store, digests)])


def _write_matching(
    transaction: Transaction,
    stored: GalleryRows,
    matching: RowMatching,
    features: np.ndarray | None,
    description: str,
    external_clocks: Set[Clock] = frozenset(),
) -> np.ndarray:
    """Apply `matching`, and return the slot of each of its rows.

    Rows with new content are inserted only if there are `features`; otherwise their slot is -1.
    """
    rows, old_clocks = matching.rows, transaction.get_clocks() | external_clocks
    slots = np.full(len(rows), -1)
    if len(stored):
        is_update = matching.row_indices >= 0
        is_copy = ~is_update & (matching.feature_indices >= 0)
        feature_slots = stored.slots[matching.feature_indices[is_copy]]
        copied_features = transaction.store.get_vectors("images").features[feature_slots]
        transaction.delete_rows(stored.slots[matching.replaced_indices])
        old_rows = stored[matching.row_indices[is_update]]
        _update_rows(transaction, old_rows, rows[is_update])
        slots[is_update] = old_rows.slots
        slots[is_copy] = transaction.insert_rows(rows[is_copy], copied_features)
    is_new = matching.feature_indices < 0
    clocks = transaction.get_clocks() | external_clocks | get_clocks(rows.labels.times[is_new])
    # Format 1 accepted incomparable times, so only a new type of time is checked.
    if {clock.clock_type for clock in clocks} - {clock.clock_type for clock in old_clocks}:
        require_comparable(clocks, description)
    if features is not None:
        slots[is_new] = transaction.insert_rows(rows[is_new], features[is_new])
    return slots


def _update_rows(transaction: Transaction, old_rows: GalleryRows, new_rows: GalleryRows) -> None:
    """Store those of `new_rows` that differ from the corresponding `old_rows`."""
    differences = {
        column: getattr(old_rows.labels, name) != getattr(new_rows.labels, name)
        for column, name in LABEL_COLUMNS.items()
    }
    has_new_metadata = differences.pop("labelled_by")
    has_new_metadata |= old_rows.stat_signatures != new_rows.stat_signatures
    has_new_metadata |= old_rows.sources != new_rows.sources
    has_new_labels = np.any(list(differences.values()), axis=0)
    has_new_metadata &= ~has_new_labels
    transaction.relabel_rows(old_rows.slots[has_new_labels], new_rows[has_new_labels])
    transaction.update_metadata(old_rows.slots[has_new_metadata], new_rows[has_new_metadata])
