"""Images grouped into tracks. A track is one continuous sighting of one identity by one camera."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

import numpy as np

from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.tables import SPLIT_COLUMNS
from greyreid.core.data.table import DataSet, ImageTable, encode_labels
from greyreid.core.data.times import to_seconds
from greyreid.core.data.tracks import group_tracks
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_SAMPLED_PER_TRACK = (2, 8)  # at least, where it has them, and at most


@dataclass(frozen=True)
class Tracks:
    """The camera and the time span of each of T tracks."""

    cameras: np.ndarray  # [T]: camera indices
    spans: np.ndarray  # [T, 2]: the first and last timestamp in seconds, or NaN

    def __len__(self) -> int:
        return len(self.cameras)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(self.cameras[indices], self.spans[indices])


@dataclass(frozen=True)
class TrackedImages:
    """N images, and the tracks that they belong to."""

    rows: ImageTable  # with no identities
    track_indices: np.ndarray  # [N]: each row's index in `tracks`
    tracks: Tracks
    seconds: np.ndarray  # [N]: each row's timestamp, or NaN

    @classmethod
    def from_rows(cls, rows: ImageTable) -> Self:
        """Group `rows` into tracks. A reused track name starts a new track, but is not renamed."""
        site = cls.from_unique_tracks(deduplicate_track_names(rows))
        return replace(site, rows=replace(site.rows, tracks=rows.tracks))

    @classmethod
    def from_unique_tracks(cls, rows: ImageTable) -> Self:
        """Group `rows` by camera and track name. An image with no track name is its own track."""
        rows = replace(rows, identities=np.full(len(rows), "", object))
        cameras, names = encode_labels(rows.cameras)[0], encode_labels(rows.tracks)[0]
        names = np.where(rows.tracks == "", len(rows) + np.arange(len(rows)), names)
        keys = cameras * 2 * len(rows) + names
        _, first_rows, track_of = np.unique(keys, return_index=True, return_inverse=True)
        seconds = to_seconds(rows.times)
        spans = np.full((2, len(first_rows)), np.nan)
        np.fmin.at(spans[0], track_of, seconds)
        np.fmax.at(spans[1], track_of, seconds)
        return cls(rows, track_of, Tracks(cameras[first_rows], spans.T), seconds)

    def select_rows(self, max_per_track: int) -> np.ndarray:
        """Return up to `max_per_track` rows of each track, evenly spaced in it, sorted by track."""
        order, sizes = (
            np.lexsort((self.seconds, self.track_indices)),
            np.bincount(self.track_indices),
        )
        counts = sizes.clip(max=max_per_track)
        tracks = np.repeat(np.arange(len(sizes)), counts)
        ranks = np.arange(len(tracks)) - (counts.cumsum() - counts)[tracks]
        offsets = (2 * ranks + 1) * sizes[tracks] // (2 * counts[tracks])
        return order[(sizes.cumsum() - sizes)[tracks] + offsets]

    def sample_tracks(self, max_tracks: int, image_count: int) -> Self:
        """Return up to `max_tracks` tracks, with about `image_count` images, sorted by track."""
        selected = np.random.default_rng(0).permutation(len(self.tracks))[:max_tracks]
        rows = self.select_rows(int(np.clip(image_count // len(selected), *_SAMPLED_PER_TRACK)))
        rows = rows[np.isin(self.track_indices[rows], selected)]
        indices, track_of = np.unique(self.track_indices[rows], return_inverse=True)
        return type(self)(self.rows[rows], track_of, self.tracks[indices], self.seconds[rows])


def read_site_rows(source: StrPath, training_only: bool = False) -> tuple[ImageTable, DataSet]:
    """Return the rows of `source`, junk included, and its index. A table's identities are not read.

    With `training_only`, only the training split is returned, if the data has one.
    """
    ignored_columns = ["identity"] if training_only else ["identity", *SPLIT_COLUMNS]
    data = read_data(source, ignored_columns=ignored_columns)
    if training_only and data.is_presplit and len(data.train):
        rows = data.train
        if len(data.query) + len(data.gallery):
            logger.info("Only the training split is used, so the test split remains unseen.")
    else:
        rows = ImageTable.concat_rows([*data.splits.values(), data.junk])
    if not any(rows.tracks):
        logger.info(
            "The data has no tracks, so each image is its own track. To read tracks from the file "
            "names, use `greyreid data index`."
        )
    return rows, data


def deduplicate_track_names(rows: ImageTable) -> ImageTable:
    """Return `rows` with a suffix, as in `7 (2)`, on each reuse of a track name in a camera."""
    order, starts = group_tracks(replace(rows, identities=np.full(len(rows), "", object)))
    first_rows, ends = np.minimum.reduceat(order, starts), [*starts[1:], len(rows)]
    names, used_names = rows.tracks.copy(), set(zip(rows.cameras, rows.tracks, strict=True))
    suffixes: dict[tuple[str, str], Iterator[int]] = {}
    for i in first_rows.argsort():
        camera, track = key = rows.cameras[first_rows[i]], rows.tracks[first_rows[i]]
        if track and key in suffixes:
            candidates = (f"{track} ({n})" for n in suffixes[key])
            unused = next(name for name in candidates if (camera, name) not in used_names)
            names[order[starts[i] : ends[i]]] = unused
        suffixes.setdefault(key, count(2))
    return replace(rows, tracks=names)
