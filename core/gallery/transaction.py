"""Write transactions: rows are inserted, relabelled and deleted, and their tracks are rebuilt.

Features are written to free slots, and synced to disk, before the rows that refer to them are
committed. A killed writer therefore leaves only unreferenced slots.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from greyreid.core.data.times import Clock, get_clocks
from greyreid.core.data.tracks import (
    MAX_GAP_SECONDS,
    NO_TIME,
    compute_track_keys,
    split_tracks,
    to_sortable_seconds,
)
from greyreid.core.gallery.database import decode_texts, encode_texts, format_placeholders
from greyreid.core.gallery.lookup import Span
from greyreid.core.gallery.migration import find_misread_rows
from greyreid.core.gallery.rows import LABEL_COLUMNS, GalleryRows
from greyreid.core.gallery.store import TABLES, Store, Table
from greyreid.core.gallery.tracks import pool_track_features
from greyreid.core.gallery.unfinished import Markers, encode_markers
from greyreid.core.retrieval.validation import validate_feature_norms

_INSERT_CHUNK_SIZE = 50_000  # rows
_COLUMNS = ("slot", *LABEL_COLUMNS, "stamp", "source", "learnt", "seconds", "track_key")
_INSERT_IMAGE = (
    f"INSERT INTO images ({', '.join(_COLUMNS)}) VALUES ({format_placeholders(_COLUMNS)})"
)
_MEMBER_DTYPE = np.dtype([("key", "i8"), ("seconds", "f8"), ("slot", "i8")])


class Transaction:
    """The pending changes to `store`. Tracks are rebuilt only at the commit."""

    def __init__(self, store: Store) -> None:
        self.store, self._database = store, store.database
        self._used_masks = {table: store.get_used_mask(table) for table in TABLES}
        # Readers see the old rows until the commit, so a slot that is freed here stays reserved.
        self._reserved_masks = {table: mask.copy() for table, mask in self._used_masks.items()}
        self._changed_spans: dict[int, Span] = {}  # by track key
        self._stored_clocks = store.get_stored_clocks()
        self._clocks = self._stored_clocks  # None until the rows have been scanned
        self._added_clocks: set[Clock] = set()
        self._removed_clocks: set[Clock] = set()
        for table, mask in self._used_masks.items():
            # This detects a truncated file, which a write past its end would conceal.
            store.vector_storage[table].get_vectors(len(mask))

    def insert_rows(self, rows: GalleryRows, features: np.ndarray) -> np.ndarray:
        """Insert `rows` with their float32 `features` [N, D], and return their slots [N]."""
        if not len(rows):
            return np.empty(0, np.int64)
        validate_feature_norms(features, "gallery")
        slots = self._allocate_slots("images", features)
        self._insert_records(slots, rows)
        return slots

    def attach_rows(self, rows: GalleryRows) -> None:
        """Insert `rows` into an empty store whose vector storage already has their slots."""
        self._used_masks["images"] = np.bincount(rows.slots).astype(bool)
        self._insert_records(rows.slots, rows)

    def relabel_rows(self, slots: np.ndarray, rows: GalleryRows) -> None:
        """Replace the images in `slots` with `rows`, and keep their features."""
        self._delete_records(slots)
        self._insert_records(slots, rows)

    def update_metadata(self, slots: np.ndarray, rows: GalleryRows) -> None:
        """Store the columns of `rows` that affect no track: signature, source and `labelled_by`."""
        columns = map(encode_texts, (rows.stat_signatures, rows.sources, rows.labels.labelled_by))
        self._database.executemany(
            "UPDATE images SET stamp = ?, source = ?, labelled_by = ? WHERE slot = ?",
            zip(*columns, slots.tolist(), strict=True),
        )

    def delete_rows(self, slots: np.ndarray) -> None:
        """Delete the images in `slots`. Their bytes remain until `purge_deleted_rows`."""
        self._delete_records(slots)
        self._used_masks["images"][slots] = False

    def add_tombstones(self, keys: np.ndarray) -> None:
        """Store the int64 `keys` of erased images."""
        statement = "INSERT OR IGNORE INTO tombstones VALUES (?)"
        self._database.executemany(statement, zip(keys.tolist()))

    def set_unfinished_sources(self, markers: Markers) -> None:
        """Replace the store's markers of unfinished sources with `markers`."""
        statement = "UPDATE facts SET unfinished = ?, unfinished_sources = ?"
        self._database.execute(statement, [bool(markers), encode_markers(markers)])

    def get_clocks(self) -> set[Clock]:
        """Return the distinct clocks of the rows, including the changes so far."""
        if self._clocks is None:
            clocks = self.store.scan_clocks()
        else:
            clocks = self._clocks | self._added_clocks
        if self._removed_clocks:
            query = "SELECT 1 FROM images WHERE seconds > ? LIMIT 1"
            if not self._database.fetch_value(query, NO_TIME):
                clocks = set()
            elif len(clocks) > 1 and not self._removed_clocks <= self._added_clocks:
                clocks = self.store.scan_clocks()
        self._clocks, self._added_clocks, self._removed_clocks = clocks, set(), set()
        return clocks

    def _migrate_format_1(self) -> None:
        """Upgrade the schema, and correct the rows whose times format 1 misread."""
        self._database.upgrade_schema()
        rows = find_misread_rows(self.store)
        self.relabel_rows(rows.slots, rows)

    def _prepare_commit(self) -> None:
        if self._changed_spans:
            self._rebuild_tracks()
        # A store in memory defers the scan of its clocks until something needs them.
        if self.store.directory or self._clocks is not None:
            self._write_clocks(self.get_clocks())
        bitmaps = [np.packbits(self._used_masks[table]).tobytes() for table in TABLES]
        self._database.execute("UPDATE facts SET images = ?, tracks = ?", bitmaps)

    def _write_clocks(self, clocks: set[Clock]) -> None:
        if clocks != self._stored_clocks:
            text = json.dumps(sorted((clock.clock_type.name, clock.utc_offset) for clock in clocks))
            self._database.execute("UPDATE facts SET clocks = ?", [text])

    def _allocate_slots(self, table: Table, features: np.ndarray) -> np.ndarray:
        """Write `features` to the lowest free slots of `table`, and return those slots."""
        free_count = int(np.count_nonzero(~self._reserved_masks[table]))
        padding = np.zeros(max(0, len(features) - free_count), bool)
        reserved = self._reserved_masks[table] = np.r_[self._reserved_masks[table], padding]
        used = self._used_masks[table] = np.r_[self._used_masks[table], padding]
        slots = np.flatnonzero(~reserved)[: len(features)]
        reserved[slots] = used[slots] = True
        if len(slots):
            self.store.vector_storage[table].write_features(slots, features)
        return slots

    def _insert_records(self, slots: np.ndarray, rows: GalleryRows) -> None:
        for start in range(0, len(rows), _INSERT_CHUNK_SIZE):
            indices = slice(start, start + _INSERT_CHUNK_SIZE)
            chunk = rows[indices]
            seconds, keys = (
                to_sortable_seconds(chunk.labels.times).tolist(),
                compute_track_keys(chunk.labels),
            )
            texts = [getattr(chunk.labels, name) for name in LABEL_COLUMNS.values()]
            blobs = map(encode_texts, [*texts, chunk.stat_signatures, chunk.sources])
            columns = slots[indices].tolist(), *blobs, chunk.seen_in_training.tolist()
            self._database.executemany(_INSERT_IMAGE, zip(*columns, seconds, keys, strict=True))
            self._mark_changed(zip(keys, seconds, strict=True))
            if self._clocks is not None:
                self._added_clocks |= get_clocks(chunk.labels.times)

    def _delete_records(self, slots: np.ndarray) -> None:
        if not len(slots):
            return
        statement = "DELETE FROM images WHERE slot = ? RETURNING track_key, seconds, time"
        records = [
            record
            for slot in slots.tolist()
            for record in self._database.execute(statement, [slot])
        ]
        self._mark_changed((key, seconds) for key, seconds, _ in records)
        self._removed_clocks |= get_clocks(decode_texts(time for _, _, time in records))

    def _mark_changed(self, keys_and_seconds: Iterable[tuple[int | None, float]]) -> None:
        for key, seconds in keys_and_seconds:
            if key is not None:
                first, last = self._changed_spans.get(key, (seconds, seconds))
                self._changed_spans[key] = min(first, seconds), max(last, seconds)

    def _rebuild_tracks(self) -> None:
        """Recompute every track that a changed row left or joined."""
        members = np.concatenate(
            [self._delete_tracks(key, *span) for key, span in self._changed_spans.items()]
        )
        seconds, slots = members["seconds"], members["slot"]
        order, starts = split_tracks(members["key"], seconds)
        features = pool_track_features(
            self.store.get_vectors("images").features, slots[order], starts
        )
        firsts, lasts = order[starts], order[np.roll(starts, -1) - 1]
        track_slots = self._allocate_slots("tracks", features)
        columns = track_slots, seconds[firsts], seconds[lasts], slots[firsts]
        self._database.executemany(
            """INSERT INTO tracks
               SELECT ?, track_key, ?, ?, identity, camera, track FROM images WHERE slot = ?""",
            zip(*(column.tolist() for column in columns), strict=True),
        )

    def _delete_tracks(self, key: int, first: float, last: float) -> np.ndarray:
        """Delete the tracks with `key` near `first` to `last`, and return the images to regroup."""
        untimed_query = "SELECT 1 FROM images WHERE track_key = ? AND seconds = ? LIMIT 1"
        if first == NO_TIME or self._database.fetch_value(untimed_query, key, NO_TIME):
            first, last = NO_TIME, np.inf  # a row with no time joins the key's earliest track
        statement = """DELETE FROM tracks WHERE track_key = ? AND last >= ? AND first <= ?
                       RETURNING slot, first, last"""
        parameters = key, first - MAX_GAP_SECONDS, last + MAX_GAP_SECONDS
        for slot, track_first, track_last in self._database.execute(statement, parameters):
            self._used_masks["tracks"][slot] = False
            first, last = min(first, track_first), max(last, track_last)
        query = """SELECT track_key, seconds, slot FROM images
                   WHERE track_key = ? AND seconds BETWEEN ? AND ?"""
        return np.fromiter(self._database.execute(query, (key, first, last)), _MEMBER_DTYPE)


@contextmanager
def begin_transaction(store: Store) -> Iterator[Transaction]:
    """Yield a transaction that commits atomically when the block ends. Writers are serialised.

    A store of format 1 is migrated in the same transaction.
    """
    with store.begin_write():
        transaction = Transaction(store)
        if store.is_format_1:
            transaction._migrate_format_1()
        yield transaction
        transaction._prepare_commit()


def purge_deleted_rows(store: Store) -> None:
    """Overwrite the bytes of deleted rows, and of any that a killed writer left uncommitted."""
    with store.database.begin_transaction(is_write=True):
        for table, storage in store.vector_storage.items():
            storage.erase_unused(store.get_used_mask(table))
    store.database.vacuum_pages()
