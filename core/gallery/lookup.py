"""Read-only queries on a store: slots by label or time, tracks, and counts."""

from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.table import JUNK
from greyreid.core.data.tracks import NO_TIME
from greyreid.core.gallery.database import decode_texts, encode_texts, format_placeholders
from greyreid.core.gallery.store import MAX_SQL_PARAMETERS, Store, Table

Span = tuple[float, float]  # the first and the last second, both inclusive

# One index lookup for each camera, where SELECT DISTINCT would read every row.
_CAMERAS_QUERY = """
WITH RECURSIVE cameras(name) AS (
    SELECT min(camera) FROM images WHERE camera > x''
    UNION ALL
    SELECT (SELECT min(camera) FROM images WHERE camera > name) FROM cameras WHERE name NOT NULL
)
SELECT name FROM cameras WHERE name NOT NULL
"""
_TRACKS_QUERY = "SELECT tracks.slot, track_key, first, last FROM tracks"


class StoredTrack(NamedTuple):
    """A row of the table `tracks`. Its images have its `key`, and a time from `first` to `last`."""

    slot: int
    key: int
    first: float
    last: float


class StoredTimes(NamedTuple):
    """Some images' times, both as text and as the seconds that their writer read from the text."""

    slots: np.ndarray
    seconds: np.ndarray
    texts: np.ndarray


def find_slots(
    store: Store, column: str, values: Collection[str] | np.ndarray, table: Table = "images"
) -> np.ndarray:
    """Return the slots of `table` whose label `column` is one of `values`, in any order."""
    slots = [
        store.database.fetch_slots(table, f"{column} IN ({format_placeholders(chunk)})", *chunk)
        for chunk in batched(encode_texts(values), MAX_SQL_PARAMETERS)
    ]
    return np.concatenate([np.empty(0, np.int64), *slots])


def find_slots_by_content(store: Store, digests: np.ndarray) -> np.ndarray:
    """Return the slots of the images that have the same bytes as one of `digests`."""
    return find_slots(store, "substr(digest, 1, 21)", set(get_byte_digests(digests)) - {""})


def find_slots_outside(store: Store, span: Span) -> np.ndarray:
    """Return the slots of the images whose time is missing or outside `span`."""
    return store.database.fetch_slots("images", "seconds < ? OR seconds > ?", *span)


def filter_slots(
    store: Store,
    table: Table,
    cameras: Sequence[str] = (),
    span: Span | None = None,
    untracked_only: bool = False,
) -> np.ndarray:
    """Return the slots of `table` that meet all conditions that are set, of which one must be.

    A track is within `span` if one of its images is.
    """
    conditions: list[str] = []
    parameters: list[Any] = []
    if untracked_only:
        conditions.append("track_key IS NULL")
    if cameras:
        conditions.append(f"camera IN ({format_placeholders(cameras)})")
        parameters += encode_texts(cameras)
    if span and table == "images":
        conditions.append("seconds BETWEEN ? AND ?")
        parameters += span
    elif span:
        conditions.append(
            """last >= ? AND first <= ? AND EXISTS (
                   SELECT 1 FROM images WHERE images.track_key = tracks.track_key
                   AND seconds BETWEEN max(first, ?) AND min(last, ?))"""
        )
        parameters += [*span, *span]
    return store.database.fetch_slots(table, " AND ".join(conditions), *parameters)


def find_tracks_by_slot(store: Store, image_slot: int) -> list[StoredTrack]:
    """Return the track that contains the image in `image_slot`, if there is one."""
    query = f"""{_TRACKS_QUERY} JOIN images USING (track_key)
                WHERE images.slot = ? AND seconds BETWEEN first AND last"""
    records = store.database.execute(query, [float(image_slot)])  # an int may exceed 64 bits
    return [StoredTrack(*record) for record in records]


def find_tracks_by_name(
    store: Store, cameras: Sequence[str], names: Sequence[str]
) -> list[StoredTrack]:
    """Return the tracks with one of `cameras` and one of `names`, earliest first."""
    query = f"""{_TRACKS_QUERY} WHERE track IN ({format_placeholders(names)})
                AND camera IN ({format_placeholders(cameras)}) ORDER BY first, slot"""
    records = store.database.execute(query, encode_texts([*names, *cameras]))
    return [StoredTrack(*record) for record in records]


def get_track_slots(store: Store, track: StoredTrack) -> np.ndarray:
    """Return the slots of the images of `track`."""
    condition = "track_key = ? AND seconds BETWEEN ? AND ?"
    return store.database.fetch_slots("images", condition, track.key, track.first, track.last)


def get_track_times(store: Store, track_slot: int) -> list[tuple[int, float]]:
    """Return the (slot, seconds) of each image of the track in `track_slot`."""
    query = """SELECT images.slot, seconds FROM tracks JOIN images USING (track_key)
               WHERE tracks.slot = ? AND seconds BETWEEN first AND last"""
    return store.database.execute(query, [track_slot]).fetchall()


def get_identity(store: Store, table: Table, slot: int) -> str:
    """Return the identity of `slot` in `table`, or "" if it has none."""
    value = store.database.fetch_value(f"SELECT identity FROM {table} WHERE slot = ?", slot)
    return value.decode("utf-8", "surrogatepass")


def list_cameras(store: Store) -> list[str]:
    """Return the sorted names of all cameras."""

    def fetch_cameras() -> list[str]:
        return decode_texts(name for (name,) in store.database.execute(_CAMERAS_QUERY)).tolist()

    return store.get_cached("cameras", fetch_cameras)


def list_labels(store: Store, column: str) -> np.ndarray:
    """Return the distinct, non-empty values of the label `column`."""
    query = f"SELECT DISTINCT {column} FROM images WHERE {column} > x''"
    return decode_texts(value for (value,) in store.database.execute(query))


def count_identities(store: Store) -> int:
    """Return the number of distinct identities, excluding junk."""
    query = "SELECT count(DISTINCT identity) FROM images WHERE identity NOT IN (x'', ?)"
    return store.database.fetch_value(query, JUNK.encode())


def summarize_cameras(store: Store) -> dict[str, dict[str, Any]]:
    """Return each camera's counts `images` and `tracks`, and its `first` and `last` time."""
    database = store.database
    track_counts = dict(database.execute("SELECT camera, count(*) FROM tracks GROUP BY camera"))
    image_counts = dict(database.execute("SELECT camera, count(*) FROM images GROUP BY camera"))

    def fetch_time(camera: bytes, direction: str) -> str | None:
        query = f"""SELECT time FROM images WHERE camera = ? AND seconds > -9e999
                    ORDER BY seconds {direction} LIMIT 1"""
        return decode_texts([database.fetch_value(query, camera) or b""])[0] or None

    return {
        name: {
            "images": image_counts[camera],
            "tracks": track_counts.get(camera, 0),
            "first": fetch_time(camera, "ASC"),
            "last": fetch_time(camera, "DESC"),
        }
        for name, camera in zip(decode_texts(image_counts), image_counts, strict=True)
    }


def iter_paths(store: Store, chunk_size: int) -> Iterator[tuple[int, str]]:
    """Yield the (slot, path) of each image with a file. No lock is held between two chunks."""
    query = "SELECT slot, path FROM images WHERE slot > ? AND +path > x'' ORDER BY slot LIMIT ?"
    last_slot = -1
    while True:
        with store.begin_read():
            records = store.database.execute(query, (last_slot, chunk_size)).fetchall()
        if not records:
            return
        slots, paths = zip(*records, strict=True)
        yield from zip(slots, decode_texts(paths), strict=True)
        last_slot = slots[-1]


def get_stored_times(store: Store) -> StoredTimes:
    """Return the times of all images that have one, in ascending order of slot."""
    return _fetch_times(store, "time > x'' ORDER BY slot")


def sample_stored_times(store: Store, count: int) -> list[StoredTimes]:
    """Return the `count` earliest times, the `count` latest, and `count` that have no seconds."""
    return [
        _fetch_times(
            store, f"seconds {operator} ? ORDER BY seconds {order} LIMIT ?", NO_TIME, count
        )
        for operator, order in [(">", "ASC"), (">", "DESC"), ("=", "ASC")]
    ]


def _fetch_times(store: Store, clauses: str, *parameters: Any) -> StoredTimes:
    query = f"SELECT slot, seconds, time FROM images WHERE {clauses}"
    records = store.database.execute(query, parameters).fetchall()
    slots, seconds, texts = np.array(records, object).reshape(-1, 3).T
    return StoredTimes(slots.astype(np.int64), seconds.astype(float), decode_texts(texts))
