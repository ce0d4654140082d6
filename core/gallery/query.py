"""`search` and `compare`: queries by image, by several images of one identity, or by track."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from greyreid.core.data.loading.pillow import ImageLike
from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.cells import normalize_label
from greyreid.core.data.table import ImageTable
from greyreid.core.gallery.ambiguity import MAX_LISTED, describe_rows
from greyreid.core.gallery.filters import Time, find_cameras
from greyreid.core.gallery.lookup import (
    StoredTrack,
    find_tracks_by_name,
    find_tracks_by_slot,
    get_track_slots,
)
from greyreid.core.gallery.opening import GalleryLike, open_gallery
from greyreid.core.gallery.ranking import Granularity, Match, Searcher, SearchOptions
from greyreid.core.gallery.store import Store
from greyreid.core.gallery.tracks import pool_track_features
from greyreid.core.inference.model import Model, resolve_model, to_image_list
from greyreid.core.retrieval.validation import require_same_model
from greyreid.core.runtime.errors import UserError, format_item_list
from greyreid.core.runtime.files import StrPath


@dataclass(frozen=True)
class Track:
    """A track of the gallery, as a query for `search`.

    Args:
        camera: The track's camera.
        track: The track's name.
        row: The row number of one of its images, for a name that is not unique.
    """

    camera: str = ""
    track: str = ""
    row: int | None = None

    def __str__(self) -> str:
        if self.row is not None:
            return f"track of row {self.row}"
        return f"track {self.track}" + (f" of camera {self.camera}" if self.camera else "")


Query = ImageLike | Sequence[ImageLike] | Track


def search(
    model: Model | StrPath,
    images: Query | Sequence[Query],
    gallery: GalleryLike,
    top: int = 10,
    threshold: float | None = None,
    *,
    by: Granularity | None = None,
    camera: str | Sequence[str] = (),
    not_camera: str | Sequence[str] = (),
    since: Time | None = None,
    until: Time | None = None,
) -> list[list[Match]]:
    """Find each query's best matches in a gallery, by exact cosine similarity.

    Args:
        model: A loaded model, or its directory.
        images: One query, or a list of queries. A query is an image (a path, encoded bytes, a uint8
            RGB array or a Pillow image); a directory, table or list with several images of one
            identity, whose mean feature is used; or a `Track`.
        gallery: A `Gallery`, a store directory, an `.npz` file or `Embeddings`.
        top: The maximum number of matches per query.
        threshold: The minimum cosine similarity of a match.
        by: Return one match per "image", "track" or "identity". The default is "track" if the
            gallery has tracks, and otherwise "image".
        camera: Search only these cameras.
        not_camera: Exclude these cameras.
        since, until: Inclusive time bounds. Each is a time, or an age such as "30d".

    Returns:
        One list of matches per query, in descending order of similarity.

    Raises:
        UserError: Another model embedded the gallery, or a query or an option is invalid.
    """
    options = SearchOptions(top, threshold, by, camera, not_camera, since, until)
    gallery, model = open_gallery(gallery), resolve_model(model)
    require_same_model(
        gallery.fingerprint, gallery.embedding_dim, model.fingerprint, model.embedding_dim
    )
    queries = [images] if isinstance(images, Track) else to_image_list(images)
    features = _embed_queries(model, [query for query in queries if not isinstance(query, Track)])
    with gallery.read_snapshot() as store:
        searcher = Searcher(store, options, model.device)
        image_results = iter(searcher.search_features(features))
        return [
            searcher.search_track(_find_track(store, query))
            if isinstance(query, Track)
            else next(image_results)
            for query in queries
        ]


def compare(model: Model | StrPath, first: ImageLike, second: ImageLike) -> float:
    """Compare two images.

    Args:
        model: A loaded model, or its directory.
        first, second: Each a path, encoded bytes, a uint8 RGB array or a Pillow image.

    Returns:
        The cosine similarity of their features, from -1 to 1.
    """
    return float(np.dot(*resolve_model(model).embed([first, second])).clip(-1, 1))


def list_query_images(query: Any, gallery: GalleryLike | None = None) -> list[Any]:
    """Return the images of `query`. A `Track` gives paths in `gallery`, or "" for no file."""
    if isinstance(query, Track):
        assert gallery is not None
        with open_gallery(gallery).read_snapshot() as store:
            slots = get_track_slots(store, _find_track(store, query))
            return store.get_rows(slots).labels.paths.tolist()
    if not isinstance(query, str):
        return to_image_list(query) if isinstance(query, list | tuple | np.ndarray) else [query]
    if not os.path.isdir(query) and not query.lower().endswith((".csv", ".tsv")):
        return [query]
    rows = ImageTable.concat_rows(read_data(query, quiet=True).splits.values())
    identities = set(rows.identities) - {""}
    tracks = {(c, track) for c, track in zip(rows.cameras, rows.tracks, strict=True) if track}
    if (count := len(identities or tracks)) > 1:
        raise UserError(
            f"{query} contains {count:,} {'identities' if identities else 'tracks'}, but a query "
            "must show one identity; pass a directory for each, or the images themselves"
        )
    return rows.paths.tolist()


def _embed_queries(model: Model, queries: list[Any]) -> np.ndarray:
    """Return one feature [Q, D] per query. Several images are pooled like a track's."""
    groups = list(map(list_query_images, queries))
    if not all(groups):
        raise UserError("a query has no images")
    if not groups:  # this avoids compiling the model
        return np.empty((0, model.embedding_dim), np.float32)
    features = model.embed([image for group in groups for image in group])
    starts = np.cumsum([0, *map(len, groups)])[:-1]
    return pool_track_features(features, np.arange(len(features)), starts)


def _find_track(store: Store, track: Track) -> StoredTrack:
    """Return the one stored track that `track` names, or raise a `UserError` that lists them."""
    if track.row is not None:
        candidates = find_tracks_by_slot(store, track.row)
    else:
        camera, name = str(track.camera), str(track.track)
        cameras = find_cameras(store, camera) or [camera]
        candidates = find_tracks_by_name(store, cameras, [name, normalize_label(name)])
    if not candidates:
        raise UserError(f"the gallery has no {track}")
    if len(candidates) > 1:
        heading = (
            f"the gallery has {len(candidates):,} tracks that are all named {track}; choose one "
            "with --track-row, or in Python with Track(row=…):"
        )
        groups = (store.get_rows(get_track_slots(store, candidate)) for candidate in candidates)
        options = (f"--track-row {rows.slots[0]}: {describe_rows(rows.labels)}" for rows in groups)
        raise UserError(format_item_list(heading, options, MAX_LISTED))
    return candidates[0]
