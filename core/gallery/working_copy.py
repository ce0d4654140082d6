"""An `.npz` gallery while `embed` writes to it.

Only the rows that share a path or content with the source are loaded into a store, since the writer
can change no other. Saving merges the store with the remaining rows.
"""

import os
import time
from dataclasses import replace

import numpy as np

from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.table import ImageTable
from greyreid.core.data.times import get_clocks
from greyreid.core.gallery.embeddings import Embeddings, require_comparable_embeddings
from greyreid.core.gallery.migration import canonicalize_rows
from greyreid.core.gallery.relocation import has_other_rows
from greyreid.core.gallery.rows import get_row_keys
from greyreid.core.gallery.serialization import load_store
from greyreid.core.gallery.writer import (
    NO_FINGERPRINT_MESSAGE,
    OTHER_IMAGES_MESSAGE,
    SourceWriter,
    find_seen_in_training,
)
from greyreid.core.inference.model import Model
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath

MIN_SAVE_INTERVAL_SECONDS = 2
_INTERVAL_TO_SAVE_TIME_RATIO = 20  # limits saving a large file to 5% of the run time


class NpzWorkingCopy:
    """The part of `file` that writing the rows `incoming` can change. The caller locks `file`."""

    def __init__(self, file: StrPath, incoming: ImageTable, model: Model, append: bool) -> None:
        self._file = file
        self._provenance: Provenance = model.provenance
        original = _load_original(file, incoming, model, append)
        rows = canonicalize_rows(original.get_rows())
        self._original = replace(original, labels=rows.labels, sources=rows.sources)
        paths, contents = set(incoming.paths) - {""}, set(get_byte_digests(incoming.digests))
        pairs = zip(rows.labels.paths, get_byte_digests(rows.labels.digests), strict=True)
        is_loaded = np.array([path in paths or digest in contents for path, digest in pairs], bool)
        self._loaded_indices = np.flatnonzero(is_loaded)  # by slot of `store`
        self._external_indices = np.flatnonzero(~is_loaded)
        self.store = load_store(self._original.select_rows(is_loaded), indexed=True)
        self.external_clocks = get_clocks(rows.labels.times[self._external_indices])
        self._next_save_time = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def save_if_due(self, writer: SourceWriter) -> None:
        """Call `save_file`, unless too little time has passed since the last save."""
        if (start_time := time.monotonic()) > self._next_save_time:
            self.save_file(writer)
            interval = _INTERVAL_TO_SAVE_TIME_RATIO * (time.monotonic() - start_time)
            self._next_save_time = time.monotonic() + max(MIN_SAVE_INTERVAL_SECONDS, interval)

    def save_file(self, writer: SourceWriter) -> int:
        """Replace the file with the current rows, if there are any, and return their number."""
        original, external = self._original, self._external_indices
        assert original.sources is not None
        with self.store.begin_read():
            slots, loaded = self.store.get_image_slots(), Embeddings.from_store(self.store)
        assert loaded.sources is not None
        index_by_key = {key: index for index, key in enumerate(get_row_keys(writer.rows.labels))}
        source_indices = np.array(
            [index_by_key.get(key, -1) for key in get_row_keys(loaded.labels)], np.int64
        )
        positions = self._get_positions(writer, slots, loaded.labels.paths, source_indices)
        order = np.argsort(np.r_[external, positions])
        if not len(order):
            return 0

        # A store has no column for `origins`, which identify images generated from training data.
        origins = np.r_[writer.rows.labels.origins, np.array([""], object)][source_indices]
        labels = ImageTable.concat_rows(
            [original.labels[external], replace(loaded.labels, origins=origins)]
        )
        features = np.empty((len(order), original.embedding_dim), np.float32)
        external_rows, loaded_rows = np.split(np.argsort(order), [len(external)])
        features[external_rows] = original.features[external]
        features[loaded_rows] = loaded.features
        replace(
            loaded,
            features=features,
            labels=labels[order],
            seen_in_training=find_seen_in_training(self._provenance, labels)[order],
            sources=np.r_[original.sources[external], loaded.sources][order],
        ).save(self._file)
        return len(order)

    def _get_positions(
        self, writer: SourceWriter, slots: np.ndarray, paths: np.ndarray, source_indices: np.ndarray
    ) -> np.ndarray:
        """Return the sort key in the file of each of the store's rows.

        An original row keeps its position, a changed file takes the position of the row that it
        replaced, and other rows follow in the order of the source.
        """
        replaced = writer.replaced_rows
        vacated = dict(
            zip(replaced.labels.paths, self._loaded_indices[replaced.slots], strict=True)
        )
        pairs = zip(paths, len(self._original) + source_indices, strict=True)
        positions = np.array([vacated.get(path, position) for path, position in pairs], np.int64)
        is_original = (slots < len(self._loaded_indices)) & ~np.isin(slots, replaced.slots)
        positions[is_original] = self._loaded_indices[slots[is_original]]
        return positions


def _load_original(file: StrPath, incoming: ImageTable, model: Model, append: bool) -> Embeddings:
    """Return the rows of `file` that can be retained, or raise if `file` must not be replaced."""
    empty = Embeddings(
        np.empty((0, model.embedding_dim), np.float32), ImageTable.from_columns(), model.fingerprint
    )
    if not os.path.exists(file) or not os.path.getsize(file):
        return empty
    original = Embeddings.load(file)
    if append:
        require_comparable_embeddings(original, empty)
        if not original.is_appendable:
            raise UserError(NO_FINGERPRINT_MESSAGE.format(file))
        return replace(original, fingerprint=model.fingerprint)
    if has_other_rows(original.labels, incoming):
        raise UserError(OTHER_IMAGES_MESSAGE.format(file))
    if original.is_appendable and original.fingerprint == model.fingerprint:
        return original
    return replace(empty, tombstones=original.tombstones)
