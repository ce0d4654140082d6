"""Corrects the times that format 1 stored verbatim, and may have misread.

It read every number as seconds, including Unix milliseconds and dates such as 20270105145958.
"""

from dataclasses import replace

import numpy as np

from greyreid.core.data.times import TimeError, parse_times
from greyreid.core.data.tracks import to_sortable_seconds
from greyreid.core.gallery.lookup import StoredTimes, get_stored_times, sample_stored_times
from greyreid.core.gallery.rows import GalleryRows
from greyreid.core.gallery.sources import is_recorded
from greyreid.core.gallery.store import Store

_SAMPLE_SIZE = 32


def canonicalize_rows(rows: GalleryRows) -> GalleryRows:
    """Return `rows` of an `.npz` file, which any tool may have written, with canonical times."""
    if all(map(is_recorded, set(rows.sources))):  # the writer has parsed them
        return rows
    return replace(rows, labels=replace(rows.labels, times=_canonicalize_times(rows.labels.times)))


def find_misread_rows(store: Store) -> GalleryRows:
    """Return the rows of `store` whose times were misread, with their canonical times."""
    slots, times = _select_misread(get_stored_times(store))
    rows = store.get_rows(slots)
    return replace(rows, labels=replace(rows.labels, times=times))


def has_misread_times(store: Store) -> bool:
    """Return whether `store` has format 1 and a misread time, at the cost of three index reads.

    A wrong unit moves a time to one end of the order by seconds, as does an unreadable text.
    """
    if not store.is_format_1:
        return False
    samples = sample_stored_times(store, _SAMPLE_SIZE)
    return any(len(_select_misread(sample)[0]) for sample in samples)


def _select_misread(stored: StoredTimes) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots and canonical times of the rows whose stored seconds are wrong."""
    times = _canonicalize_times(stored.texts)
    is_misread = to_sortable_seconds(times) != stored.seconds
    return stored.slots[is_misread], times[is_misread]


def _canonicalize_times(times: np.ndarray) -> np.ndarray:
    """Return the column `times` as canonical text, or unchanged if it is invalid or ambiguous.

    A gallery must open whatever its times are. Time filters count the rows that they cannot read.
    """
    try:
        return np.array(parse_times(times), object)
    except TimeError:
        return times
