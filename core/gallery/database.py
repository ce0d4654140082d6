"""A gallery's SQLite database: its schema, connection and transactions.

It uses a rollback journal, not a write-ahead log. A commit therefore waits for all readers, so none
can still be reading a slot that the commit frees, and no log retains a removed label.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from greyreid.core.runtime.errors import UserError, translate_file_errors
from greyreid.core.runtime.files import check_format_version, make_corrupt_file_error

FORMAT_VERSION = 2
DATABASE_FILE = "gallery.sqlite"
BUSY_TIMEOUT_SECONDS = 3600  # the longest wait for another process's transaction

# Labels are BLOBs of UTF-8, since a file name need not be valid Unicode.
_FORMAT_1_TABLES = """
CREATE TABLE facts (
    fingerprint TEXT, width INT, unfinished INT, revision INT,
    images BLOB, tracks BLOB  -- a bit for each slot: whether it is in use
);
CREATE TABLE images (
    slot INTEGER PRIMARY KEY, path BLOB, identity BLOB, camera BLOB, track BLOB, time BLOB,
    digest BLOB, stamp BLOB, learnt INT, seconds REAL, track_key INT
);
CREATE TABLE tracks (
    slot INTEGER PRIMARY KEY, track_key INT, first REAL, last REAL,
    identity BLOB, camera BLOB, track BLOB
);
CREATE INDEX images_by_track ON images (track_key, seconds);
CREATE INDEX tracks_by_key ON tracks (track_key, first);
"""
# A new database is created by the same statements that upgrade an old one.
_FORMAT_2_STATEMENTS = (
    "ALTER TABLE images ADD COLUMN labelled_by BLOB DEFAULT x''",
    "ALTER TABLE images ADD COLUMN source BLOB DEFAULT x''",
    "ALTER TABLE facts ADD COLUMN unfinished_sources TEXT DEFAULT ''",  # JSON
    "ALTER TABLE facts ADD COLUMN clocks TEXT",  # JSON; NULL until the rows have been scanned
    "CREATE TABLE tombstones (key INTEGER PRIMARY KEY)",
    "PRAGMA user_version = 2",
)
_LOOKUP_INDEXES = """
CREATE INDEX images_by_path ON images (path);
CREATE INDEX images_by_contents ON images (substr(digest, 1, 21));
CREATE INDEX images_by_identity ON images (identity);
CREATE INDEX images_by_camera ON images (camera, seconds);
CREATE INDEX images_by_time ON images (seconds);
"""


def encode_texts(texts: Iterable[str]) -> list[bytes]:
    """Return `texts` as BLOB values."""
    return [text.encode("utf-8", "surrogatepass") for text in texts]


def decode_texts(values: Iterable[bytes]) -> np.ndarray:
    """Return the BLOB `values` as an object array of strings."""
    return np.array([value.decode("utf-8", "surrogatepass") for value in values], object)


def format_placeholders(values: Sized) -> str:
    """Return one comma-separated SQL placeholder for each of `values`."""
    return ", ".join("?" * len(values))


def create_database_file(file: Path, fingerprint: str, embedding_dim: int) -> None:
    """Create an empty database at `file`, for the model with `fingerprint`."""
    with _translate_errors(file), closing(sqlite3.connect(file, autocommit=True)) as connection:
        _create_tables(connection, _FORMAT_1_TABLES + _LOOKUP_INDEXES, fingerprint, embedding_dim)


class Database:
    """One connection. Threads may share it; their transactions are serialised."""

    def __init__(self, connection: sqlite3.Connection, file: Path | None) -> None:
        self.file, self._lock = file, threading.RLock()
        self.execute, self.executemany = connection.execute, connection.executemany
        self._connection, self._inode = connection, self._get_inode()
        weakref.finalize(self, connection.close)
        self._initial_version: int = self.fetch_value("PRAGMA user_version")

    @classmethod
    def from_file(cls, file: Path) -> Self:
        """Open the existing database `file`."""
        with _translate_errors(file):
            uri = f"{file.absolute().as_uri()}?mode=rw"
            connection = sqlite3.connect(
                uri,
                timeout=BUSY_TIMEOUT_SECONDS,
                uri=True,
                autocommit=True,
                check_same_thread=False,
            )
            database = cls(connection, file.absolute())
            # Spilling a long transaction to disk would block readers until it commits.
            for setting in ("secure_delete = ON", "cache_spill = OFF", "synchronous = EXTRA"):
                connection.execute(f"PRAGMA {setting}")
            check_format_version(file, database._initial_version, FORMAT_VERSION)
        return database

    @classmethod
    def create_in_memory(cls, fingerprint: str, embedding_dim: int, indexed: bool) -> Self:
        """Create an empty database. `indexed` speeds up lookups, and slows down bulk insertion."""
        connection = sqlite3.connect(":memory:", autocommit=True, check_same_thread=False)
        schema = _FORMAT_1_TABLES + _LOOKUP_INDEXES if indexed else _FORMAT_1_TABLES
        _create_tables(connection, schema, fingerprint, embedding_dim)
        return cls(connection, None)

    @property
    def is_format_1(self) -> bool:
        """Whether it has format 1. Another process may upgrade it between two transactions."""
        return self._initial_version <= 1 and self.fetch_value("PRAGMA user_version") <= 1

    def upgrade_schema(self) -> None:
        """Add format 2's columns to a database of format 1, within a write transaction."""
        _upgrade_schema(self._connection)

    @contextmanager
    def begin_transaction(self, is_write: bool = False) -> Iterator[None]:
        """Commit on success, or roll back. A read transaction may be nested in any other."""
        with self._lock, _translate_errors(self.file):
            if self._connection.in_transaction and not is_write:
                yield
                return
            if self._get_inode() != self._inode:
                raise UserError(f"{self.file} has been replaced; open the gallery again")
            self.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
            try:
                yield
                self.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self.execute("ROLLBACK")

    def fetch_value(self, query: str, *parameters: Any) -> Any:
        """Return the first cell of the result of `query`, or None if it has no rows."""
        rows = self.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def fetch_slots(self, table: str, condition: str, *parameters: Any) -> np.ndarray:
        """Return the int64 slots of the rows of `table` that meet the SQL `condition`."""
        # One string, since a Python tuple for each of a million rows would take a second.
        query = f"SELECT group_concat(slot) FROM {table} WHERE {condition}"
        return np.fromstring(self.fetch_value(query, *parameters) or "", np.int64, sep=",")

    def vacuum_pages(self) -> None:
        """Rebuild the database. Until then, unused space in its pages may hold deleted labels."""
        with self._lock, _translate_errors(self.file):
            self.execute("VACUUM")

    def _get_inode(self) -> int | None:
        with translate_file_errors("read", self.file):
            return os.stat(self.file).st_ino if self.file else None


def _create_tables(
    connection: sqlite3.Connection, schema: str, fingerprint: str, embedding_dim: int
) -> None:
    connection.executescript(f"BEGIN; {schema}")
    statement = "INSERT INTO facts VALUES (?, ?, 0, 0, x'', x'')"
    connection.execute(statement, (fingerprint, embedding_dim))
    _upgrade_schema(connection)
    connection.execute("COMMIT")


def _upgrade_schema(connection: sqlite3.Connection) -> None:
    for statement in _FORMAT_2_STATEMENTS:
        connection.execute(statement)


@contextmanager
def _translate_errors(file: Path | None) -> Iterator[None]:
    """Raise a `UserError` for a SQLite error that the state of `file` or its disk caused."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if file is None or isinstance(error, sqlite3.ProgrammingError):
            raise
        if isinstance(error, sqlite3.OperationalError) and not str(error).startswith("no such"):
            raise UserError(f"cannot use {file}: {error}") from None
        raise make_corrupt_file_error(file, str(error)) from None
