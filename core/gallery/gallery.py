"""An open gallery, which adds and searches features and images in memory.

Importing this module does not import PyTorch. Only embedding and searching do.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from greyreid.core.data.table import ImageTable
from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.gallery.filters import Time
from greyreid.core.gallery.inputs import (
    convert_features,
    convert_labels,
    decode_and_hash,
    hash_features,
)
from greyreid.core.gallery.migration import canonicalize_rows, has_misread_times
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.serialization import begin_file_transaction, load_store
from greyreid.core.gallery.sources import make_memory_source_name
from greyreid.core.gallery.store import MAX_EMBEDDING_DIM, Store
from greyreid.core.gallery.transaction import Transaction, begin_transaction, purge_deleted_rows
from greyreid.core.gallery.writer import NO_FINGERPRINT_MESSAGE, find_seen_in_training, upsert_rows
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.outputs import lock_target

if TYPE_CHECKING:
    from greyreid.core.gallery.ranking import Granularity, Match
    from greyreid.core.inference.model import Model

_DECODE_CHUNK_SIZE = 1024  # images that are in memory at their full size


class Gallery:
    """Features with their labels, in a store directory, in an `.npz` file or in memory.

    Get one from `Gallery.from_model`, `Gallery.from_fingerprint` or `open_gallery`. `search`,
    `list_gallery` and `remove_from_gallery` accept it too. Threads may share it; each process must
    open its own. Every change is one transaction, and is on disk when the call returns.

    A row that was added from memory has no file, and the gallery stores none of its pixels. It is
    identified by its content, camera, track and time: adding it again updates its identity.
    """

    def __init__(self, store: Store, file: str | None = None, is_read_only: bool = False) -> None:
        self._store, self._file, self._is_read_only = store, file, is_read_only

    @classmethod
    def from_model(cls, model: "Model", directory: StrPath | None = None) -> Self:
        """Open or create a gallery for the features of `model`.

        Args:
            model: A model from `load_model`.
            directory: The directory of a store, or None for a gallery in memory.

        Returns:
            The gallery, with any rows that `directory` already contains.

        Raises:
            UserError: `directory` contains other files, or another model's gallery.
        """
        return cls.from_fingerprint(model.fingerprint, model.embedding_dim, directory)

    @classmethod
    def from_fingerprint(
        cls, fingerprint: str, embedding_dim: int, directory: StrPath | None = None
    ) -> Self:
        """Open or create a gallery without loading a model.

        Args:
            fingerprint: `model.fingerprint`, or any name for another program's model.
            embedding_dim: The embedding dimension D.
            directory: The directory of a store, or None for a gallery in memory.

        Returns:
            The gallery, with any rows that `directory` already contains.

        Raises:
            UserError: `directory` contains other files, or another model's gallery.
        """
        _validate_fingerprint(fingerprint)
        if not (isinstance(embedding_dim, Integral) and 0 < embedding_dim <= MAX_EMBEDDING_DIM):
            raise UserError(
                f"embedding_dim={embedding_dim!r} is not an integer from 1 to {MAX_EMBEDDING_DIM:,}"
            )
        if directory is None:
            return cls(Store.create_in_memory(fingerprint, int(embedding_dim), indexed=True))
        if os.fspath(directory).lower().endswith(".npz") and not os.path.isdir(directory):
            raise UserError(
                f"directory={os.fspath(directory)!r} names an .npz file; open it with "
                "open_gallery, or write it with Gallery.save"
            )
        store = Store.open_or_create(directory, fingerprint, int(embedding_dim))
        store.require_model(fingerprint, embedding_dim)
        return cls(store)

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the model that computed the features, or "" if it is unknown."""
        return self._store.fingerprint

    @property
    def embedding_dim(self) -> int:
        """The embedding dimension D."""
        return self._store.embedding_dim

    def __len__(self) -> int:
        with (store := self._store).begin_read():
            return store.count_images()

    def __bool__(self) -> bool:
        return True  # an empty gallery is still a gallery in `if gallery`

    def __str__(self) -> str:
        return str(self._file or self._store.directory or "the gallery in memory")

    def add_features(
        self, features: Any, fingerprint: str, *, source: str = "memory", **labels: Any
    ) -> np.ndarray:
        """Add features as rows with no file.

        Args:
            features: An array [N, D], or [D] for one row. It need not be normalised.
            fingerprint: That of the model that computed `features`.
            source: The name by which `remove_from_gallery(source=…)` selects these rows.
            **labels: Any of `identities`, `cameras`, `tracks`, `times` and `labelled_by`. Each is
                one value for all rows, or N values. None means unknown.

        Returns:
            The row number [N] of each feature, or -1 if it was erased with `delete_crops`.

        Raises:
            UserError: The fingerprint, the dimension or a value is invalid. Nothing was added.
        """
        _validate_fingerprint(fingerprint)
        features = convert_features(features, "gallery")
        columns = convert_labels(labels, len(features))
        table = ImageTable.from_columns(
            [""] * len(features), digests=hash_features(features), **columns
        )
        return self._add_rows(table, features, fingerprint, np.zeros(len(table), bool), source)

    def add_images(
        self, model: "Model", images: Any, *, source: str = "memory", **labels: Any
    ) -> np.ndarray:
        """Embed images and add them.

        Args:
            model: A model from `load_model`.
            images: One image or N, each as encoded bytes, a uint8 RGB array [H, W, 3], a Pillow
                image or a path. Only a path gives a row with a file, as `build_gallery` does.
            source: The name by which `remove_from_gallery(source=…)` selects these rows.
            **labels: As for `add_features`.

        Returns:
            The row number [N] of each image, or -1 if it was erased with `delete_crops`.

        Raises:
            UserError: The model, an image or a label is invalid. Nothing was added.
        """
        from greyreid.core.inference.model import to_image_list

        self._store.require_model(model.fingerprint, model.embedding_dim)
        images = to_image_list(images)
        columns = convert_labels(labels, len(images))
        features, digests = np.empty((len(images), model.embedding_dim), np.float32), []
        for start in range(0, len(images), _DECODE_CHUNK_SIZE):
            chunk = slice(start, start + _DECODE_CHUNK_SIZE)
            pairs = [decode_and_hash(image, i) for i, image in enumerate(images[chunk], start)]
            features[chunk] = model.embed([decoded for decoded, _ in pairs], quiet=True)
            digests += [digest for _, digest in pairs]
        paths = [os.path.abspath(image) if isinstance(image, str) else "" for image in images]
        table = ImageTable.from_columns(paths, digests=digests, **columns)
        seen_in_training = find_seen_in_training(model.provenance, table)
        return self._add_rows(table, features, model.fingerprint, seen_in_training, source)

    def search_features(
        self,
        features: Any,
        fingerprint: str,
        top: int = 10,
        threshold: float | None = None,
        *,
        by: "Granularity | None" = None,
        camera: str | Sequence[str] = (),
        not_camera: str | Sequence[str] = (),
        since: Time | None = None,
        until: Time | None = None,
    ) -> "list[list[Match]]":
        """Find the best matches of each feature, on the CPU. For images, use `search`.

        Args:
            features: An array [Q, D] with one query per row, or [D] for one query.
            fingerprint: That of the model that computed `features`.
            top, threshold, by, camera, not_camera, since, until: As for `search`.

        Returns:
            Q lists of matches, each in descending order of cosine similarity.

        Raises:
            UserError: The fingerprint, the dimension or an option is invalid.
        """
        from greyreid.core.gallery.ranking import Searcher, SearchOptions

        options = SearchOptions(top, threshold, by, camera, not_camera, since, until)
        _validate_fingerprint(fingerprint)
        features = convert_features(features, "query")
        self._store.require_model(fingerprint, features.shape[1])
        with self.read_snapshot() as store:
            return Searcher(store, options).search_features(features)

    def remove_rows(self, rows: int | Sequence[int] | np.ndarray) -> int:
        """Erase rows by number. To select them by label, use `remove_from_gallery`.

        A removed row's number may be reused, and an `.npz` file renumbers its remaining rows.

        Args:
            rows: Numbers that `add_features` or `add_images` returned, or `Match.row`.

        Returns:
            The number of rows that were removed.

        Raises:
            UserError: One of `rows` does not exist. Nothing was removed.
        """
        slots = np.unique(rows)
        if len(slots) and slots.dtype.kind not in "iu":
            raise UserError(f"rows must be integers, not {slots.dtype}")
        with self.begin_transaction(is_removal=True) as transaction:
            if len(absent := np.setdiff1d(slots, transaction.store.get_image_slots())):
                raise UserError(f"{self} has no row {absent[0]}, so nothing was removed")
            transaction.delete_rows(slots.astype(np.int64))
        return len(slots)

    def save(self, file: StrPath) -> None:
        """Write all rows to an `.npz` file.

        Args:
            file: The output path. An existing file must be a gallery that greyreid wrote.

        Raises:
            UserError: The gallery is empty, or `file` cannot be replaced.
        """
        with self.read_snapshot() as store:
            embeddings = Embeddings.from_store(store)
        if not len(embeddings):
            raise UserError(f"{self} is empty, and an .npz file needs at least one row")
        embeddings.save(file)

    @contextmanager
    def read_snapshot(self) -> Iterator[Store]:
        """Yield a store with the gallery's rows and their correct times, in a read transaction.

        This is for greyreid's own commands. A reader never writes: if format 1 misread the times,
        it gets a corrected copy in memory, until the next writer migrates the store.
        """
        with (store := self._store).begin_read():
            if store.get_cached("has misread times", lambda: has_misread_times(store)):
                copy = store.get_cached("corrected copy", lambda: _copy_with_canonical_times(store))
                with copy.begin_read():
                    yield copy
            else:
                yield store

    @contextmanager
    def begin_transaction(self, is_removal: bool = False) -> Iterator[Transaction]:
        """Yield a write transaction, for greyreid's own commands. It may contain searches.

        With `is_removal` it may only delete rows, and their bytes are purged afterwards.
        """
        if self._is_read_only:
            raise UserError(
                "a gallery opened from Embeddings is read-only; create one with "
                "Gallery.from_fingerprint, and pass the features to add_features"
            )
        if self._file is None:
            with begin_transaction(self._store) as transaction:
                yield transaction
            if is_removal:  # even if no row matched, so that a repeat completes a killed removal
                purge_deleted_rows(self._store)
            return
        # Hold the lock until the reload, so that an older state cannot replace a newer one.
        with lock_target(self._file):
            with begin_file_transaction(self._file, is_removal) as transaction:
                yield transaction
            if os.path.exists(self._file):  # saving has renumbered the rows
                self._store = load_store(Embeddings.load(self._file))
            else:
                self._store = Store.create_in_memory(self.fingerprint, self.embedding_dim)

    def _add_rows(
        self,
        labels: ImageTable,
        features: np.ndarray,
        fingerprint: str,
        seen_in_training: np.ndarray,
        source: str,
    ) -> np.ndarray:
        sources = np.full(len(labels), make_memory_source_name(source), object)
        rows = GalleryRows(labels, np.full(len(labels), "", object), seen_in_training, sources)
        with self.begin_transaction() as transaction:
            transaction.store.require_model(fingerprint, features.shape[1])
            if not transaction.store.fingerprint:
                raise UserError(NO_FINGERPRINT_MESSAGE.format(self))
            slots = upsert_rows(transaction, rows, features, f"{self} and the new rows")
        if self._file is not None:  # the file has no gaps where rows were replaced
            with transaction.store.begin_read():
                row_numbers = transaction.store.get_image_slots().searchsorted(slots)
            return np.where(slots < 0, -1, row_numbers)
        return slots


def _validate_fingerprint(fingerprint: object) -> None:
    if not isinstance(fingerprint, str) or not fingerprint:
        raise UserError(
            f"fingerprint={fingerprint!r:.60} is not a non-empty string; pass model.fingerprint, "
            "or a name for the model that computed the features"
        )


def _copy_with_canonical_times(store: Store) -> Store:
    """Return a store in memory with new tracks, which shares the image slots of `store`."""
    copy = Store.create_in_memory(store.fingerprint, store.embedding_dim)
    copy.vector_storage["images"] = store.vector_storage["images"]
    with begin_transaction(copy) as transaction:
        transaction.attach_rows(canonicalize_rows(store.get_rows(store.get_image_slots())))
        transaction.set_unfinished_sources(store.get_unfinished_sources())
        transaction.add_tombstones(store.get_tombstones())
    return copy
