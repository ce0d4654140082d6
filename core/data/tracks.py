"""Groups the rows of a table into tracks.

A tracker reuses its ids after a restart, so a camera and a track name do not identify a track.
"""

import hashlib
import os
from functools import cache

import numpy as np

from greyreid.core.data.table import JUNK, ImageTable
from greyreid.core.data.times import to_seconds

MAX_GAP_SECONDS = 3600  # a longer gap between two images starts another track
NO_TIME = -np.inf  # sorts before every time


def group_tracks(rows: ImageTable) -> tuple[np.ndarray, np.ndarray]:
    """Return an order of `rows` by track and time, and the start of each track in that order.

    An image with no track is a single-image track. One with no time joins the track of the nearest
    row that has its name and a time.
    """
    keys = np.array(
        [row if key is None else key for row, key in enumerate(compute_track_keys(rows))]
    )
    seconds = to_sortable_seconds(rows.times)
    order, starts = split_tracks(keys, seconds)
    is_timed = seconds != NO_TIME
    if is_timed.all() or not is_timed.any():
        return order, starts
    track_indices = np.empty(len(rows), np.int64)
    track_indices[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    return split_tracks(track_indices[_find_nearest_timed_rows(keys, is_timed)], seconds)


def to_sortable_seconds(times: np.ndarray) -> np.ndarray:
    """Return float64 [N]: the seconds of canonical `times`, with `NO_TIME` where there is none."""
    return np.nan_to_num(to_seconds(times), nan=NO_TIME)


def compute_track_keys(rows: ImageTable) -> list[int | None]:
    """Return a signed 64-bit hash of each row's identity, camera and track; None with no track.

    A parent directory that is named after the track, as in `monday/cam1/7`, is hashed too.
    Galleries store these keys, so the hash must not change.
    """

    @cache
    def compute_key(identity: str, camera: str, track: str, directory: str) -> int:
        is_track_directory = (
            directory.endswith(track) and not directory.removesuffix(track)[-1:].isdigit()
        )
        names = identity, camera, track, directory if is_track_directory else ""
        digest = hashlib.blake2b(ascii(names).encode(), digest_size=8).digest()
        return int.from_bytes(digest, signed=True)

    return [
        compute_key(identity, camera, track, path.rpartition(os.sep)[0])
        if track and identity != JUNK
        else None
        for path, identity, camera, track in zip(*rows.columns[:4], strict=True)
    ]


def split_tracks(keys: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an order of the rows by track and time, and the start of each track in that order.

    Args:
        keys: Int [N]. Rows with different keys are in different tracks.
        seconds: Float [N]. A gap above `MAX_GAP_SECONDS` starts another track. Rows with
            `NO_TIME` join their key's earliest track.
    """
    order = np.lexsort((seconds, keys))
    keys, seconds = keys[order], seconds[order]
    follows_gap = (seconds[1:] > seconds[:-1] + MAX_GAP_SECONDS) & (seconds[:-1] != NO_TIME)
    is_first = np.ones(len(order), bool)
    is_first[1:] = (keys[1:] != keys[:-1]) | follows_gap
    return order, np.flatnonzero(is_first)


def _find_nearest_timed_rows(keys: np.ndarray, is_timed: np.ndarray) -> np.ndarray:
    """Return, for each row, the nearest row with the same key and a time, or else itself."""
    order = np.argsort(keys, kind="stable")
    timed_positions = np.flatnonzero(is_timed[order])
    following = np.searchsorted(timed_positions, np.arange(len(order)))
    neighbours = order[timed_positions.take([following - 1, following], mode="clip")]  # [2, N]
    distances = np.where(keys[neighbours] == keys[order], abs(neighbours - order), np.inf)
    nearest = np.where(distances[0] <= distances[1], *neighbours)
    result = np.empty_like(order)
    result[order] = np.where(np.isinf(distances.min(0)), order, nearest)
    return result
