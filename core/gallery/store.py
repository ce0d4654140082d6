"""A gallery's storage. Each image and each track has a database row and a slot of features."""

import json
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from greyreid.core.data.table import ImageTable
from greyreid.core.data.times import Clock, ClockType, get_clocks
from greyreid.core.gallery.database import (
    DATABASE_FILE,
    Database,
    create_database_file,
    decode_texts,
    encode_texts,
    format_placeholders,
)
from greyreid.core.gallery.rows import LABEL_COLUMNS, GalleryRows
from greyreid.core.gallery.unfinished import Markers, decode_markers
from greyreid.core.gallery.vectors import InMemoryVectors, VectorFiles, Vectors, get_file_dtypes
from greyreid.core.retrieval.validation import require_same_model
from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import StrPath, make_corrupt_file_error
from greyreid.core.runtime.outputs import (
    OUTPUT_MARKER_FILE,
    lock_target,
    require_empty_directory,
    write_atomically,
)

Table = Literal["images", "tracks"]
TABLES: tuple[Table, ...] = ("images", "tracks")

MAX_SQL_PARAMETERS = 10_000
MAX_EMBEDDING_DIM = 2**24 - 1
_MAX_CACHE_ENTRIES = 24


class Store:
    """A database and its features. Call its getters within `begin_read` or a write transaction."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._cache: dict[Hashable, Any] = {}
        self._cache_revision: int | None = None
        self._transaction_mode: Literal["read", "write"] | None = None
        with database.begin_transaction():
            self.fingerprint: str = database.fetch_value("SELECT fingerprint FROM facts")
            self.embedding_dim: int = database.fetch_value("SELECT width FROM facts")
        self.vector_storage: dict[Table, VectorFiles | InMemoryVectors]
        if (file := database.file) is None:
            self.vector_storage = {table: InMemoryVectors(self.embedding_dim) for table in TABLES}
        elif isinstance(self.embedding_dim, int) and 0 < self.embedding_dim <= MAX_EMBEDDING_DIM:
            self.vector_storage = {
                table: VectorFiles(file.with_name(table), self.embedding_dim) for table in TABLES
            }
        else:
            raise make_corrupt_file_error(file, "it has no valid `width`")

    @classmethod
    def from_directory(cls, directory: StrPath) -> Self:
        """Open the existing store in `directory`."""
        with translate_file_errors("read", directory):
            if DATABASE_FILE not in os.listdir(directory):
                raise UserError(f"{directory} is not a gallery; create one with `greyreid embed`")
        return cls(Database.from_file(Path(directory, DATABASE_FILE)))

    @classmethod
    def open_or_create(cls, directory: StrPath, fingerprint: str, embedding_dim: int) -> Self:
        """Open the store in `directory`. `fingerprint` and `embedding_dim` apply to a new one."""
        if is_store(directory):
            return cls.from_directory(directory)
        with lock_target(directory) as real_path, translate_file_errors("write", directory):
            if not is_store(real_path):
                validate_store_directory(directory)
                real_path.mkdir(exist_ok=True)
                (real_path / OUTPUT_MARKER_FILE).touch()
                for table in TABLES:
                    for file in get_file_dtypes(real_path / table, embedding_dim):
                        file.touch()
                with write_atomically(real_path / DATABASE_FILE) as temporary:
                    create_database_file(temporary, fingerprint, embedding_dim)
        return cls.from_directory(directory)

    @classmethod
    def create_in_memory(cls, fingerprint: str, embedding_dim: int, indexed: bool = False) -> Self:
        """Create an empty store with no files. Set `indexed` if it will have many transactions."""
        return cls(Database.create_in_memory(fingerprint, embedding_dim, indexed))

    @property
    def directory(self) -> Path | None:
        """The store's directory, or None if it is in memory."""
        return self.database.file and self.database.file.parent

    @property
    def is_format_1(self) -> bool:
        """Whether it has format 1, and so lacks sources, tombstones and cached clocks."""
        return self.database.is_format_1

    def require_model(self, fingerprint: str, embedding_dim: int) -> None:
        """Raise a `UserError` unless features of this model are comparable with the stored ones."""
        require_same_model(self.fingerprint, self.embedding_dim, fingerprint, embedding_dim)

    @contextmanager
    def begin_read(self) -> Iterator[None]:
        """Hold a consistent snapshot. Writers cannot commit until it ends."""
        with self.database.begin_transaction():
            if self._transaction_mode:
                yield
                return
            revision = self.database.fetch_value("SELECT revision FROM facts")
            if revision != self._cache_revision:
                self._cache_revision, self._cache = revision, {}
            self._transaction_mode = "read"
            try:
                yield
            finally:
                self._transaction_mode = None

    @contextmanager
    def begin_write(self) -> Iterator[None]:
        """Hold the write lock, and increment the revision. For use by `transaction`."""
        with self.database.begin_transaction(is_write=True):
            self.database.execute("UPDATE facts SET revision = revision + 1")
            self._transaction_mode = "write"
            try:
                yield
            finally:
                self._transaction_mode = None

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`. Within `begin_read`, it is cached by `key` until the next commit."""
        if self._transaction_mode != "read":
            return compute()
        if key not in self._cache:
            if len(self._cache) >= _MAX_CACHE_ENTRIES:
                self._cache.clear()
            self._cache[key] = compute()
        return self._cache[key]

    def get_unfinished_sources(self) -> Markers:
        """Return the markers of the sources that `embed` has started and not finished."""

        def fetch_markers() -> Markers:
            column = "''" if self.is_format_1 else "unfinished_sources"
            query = f"SELECT {column}, unfinished FROM facts"
            ((text, is_unfinished),) = self.database.execute(query)
            return decode_markers(text or "", bool(is_unfinished))

        return self.get_cached("unfinished sources", fetch_markers)

    def get_stored_clocks(self) -> set[Clock] | None:
        """Return the clocks that the last writer recorded, or None if it recorded none."""
        text = None if self.is_format_1 else self.database.fetch_value("SELECT clocks FROM facts")
        if text is None:
            return None
        return {Clock(ClockType[name], utc_offset) for name, utc_offset in json.loads(text)}

    def get_clocks(self) -> set[Clock]:
        """Return the distinct clocks of the rows' times."""
        clocks = self.get_stored_clocks()
        return self.scan_clocks() if clocks is None else clocks

    def scan_clocks(self, cameras: Sequence[str] = ()) -> set[Clock]:
        """Read every row of `cameras`, or of all cameras, and return the distinct clocks."""
        query = "SELECT time FROM images WHERE time > x''"
        if cameras:
            query += f" AND camera IN ({format_placeholders(cameras)})"
        records = self.database.execute(query, encode_texts(cameras))
        return get_clocks(decode_texts(time for (time,) in records))

    def get_tombstones(self) -> np.ndarray:
        """Return the int64 keys of all erased images; see `tombstones`."""
        if self.is_format_1:
            return np.empty(0, np.int64)
        records = self.database.execute("SELECT key FROM tombstones")
        return np.fromiter((key for (key,) in records), np.int64)

    def get_slot_count(self, table: Table) -> int:
        """Return one more than the highest slot in use, which is 0 if `table` is empty."""
        query = f"SELECT ifnull(max(slot) + 1, 0) FROM {table}"
        return self.get_cached(("slot count", table), lambda: self.database.fetch_value(query))

    def get_used_mask(self, table: Table) -> np.ndarray:
        """Return a new bool array [slot count] that is true for the slots in use."""
        bitmap = np.frombuffer(self.database.fetch_value(f"SELECT {table} FROM facts"), np.uint8)
        return np.unpackbits(bitmap)[: self.get_slot_count(table)].view(bool)

    def get_image_slots(self) -> np.ndarray:
        """Return the ascending slots of all images."""
        return np.flatnonzero(self.get_used_mask("images"))

    def count_images(self) -> int:
        """Return the number of image rows."""
        return int(np.count_nonzero(self.get_used_mask("images")))

    def get_vectors(self, table: Table) -> Vectors:
        """Return views of the features of `table`, indexed by slot."""
        return self.vector_storage[table].get_vectors(self.get_slot_count(table))

    def get_rows(self, slots: np.ndarray | list[int]) -> GalleryRows:
        """Return the images in the distinct `slots`, in ascending order of slot."""
        columns = [*LABEL_COLUMNS, "stamp", "source", "learnt"]
        if self.is_format_1:
            columns = ["x''" if name in ("labelled_by", "source") else name for name in columns]
        query = f"SELECT {', '.join(columns)} FROM images WHERE slot IN"
        slots = np.unique(np.asarray(slots, np.int64))
        records: list[Any] = []
        for chunk in batched(slots.tolist(), MAX_SQL_PARAMETERS):
            statement = f"{query} ({format_placeholders(chunk)}) ORDER BY slot"
            records += self.database.execute(statement, chunk)
        *blobs, seen_in_training = np.array(records, object).reshape(-1, len(columns)).T
        *texts, stat_signatures, sources = map(decode_texts, blobs)
        labels = ImageTable.from_columns(**dict(zip(LABEL_COLUMNS.values(), texts, strict=True)))
        return GalleryRows(labels, stat_signatures, seen_in_training.astype(bool), sources, slots)


def is_store(path: StrPath) -> bool:
    """Return whether `path` is the directory of a store."""
    return os.path.isfile(os.path.join(path, DATABASE_FILE))


def validate_store_directory(directory: StrPath) -> None:
    """Raise a `UserError` if `directory` holds anything but a complete or partial store."""
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise UserError(
            f"{directory} exists, and is not a gallery that greyreid wrote; choose another path"
        )
    if not is_store(directory):
        names = {file.name for table in TABLES for file in get_file_dtypes(Path(table), 1)}
        require_empty_directory(
            Path(directory), lambda path: path.name in names or is_store(directory)
        )
