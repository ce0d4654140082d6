"""Ranks a store's images, tracks or identities by cosine similarity to query features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch

from greyreid.core.gallery.filters import RowFilter, Time
from greyreid.core.gallery.knn import find_nearest_slots
from greyreid.core.gallery.lookup import StoredTrack, get_identity, get_track_times
from greyreid.core.gallery.store import Store, Table
from greyreid.core.gallery.unfinished import describe_unfinished
from greyreid.core.gallery.vectors import l2_normalize_rows
from greyreid.core.retrieval.validation import validate_threshold
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

Granularity = Literal["image", "track", "identity"]

# A search by identity retrieves this many times more hits, until it has `top` identities.
_OVERSAMPLING_FACTOR = 16


@dataclass(frozen=True)
class Match:
    """One search result. For a track, the row is that of its image most similar to the query.

    Attributes:
        row: The image's row number in the gallery.
        similarity: The cosine similarity to the query, from -1 to 1.
        path: The image's file, or None for a row with no file.
        identity, camera, track, time: The image's labels, or None where they are unknown.
        images: The number of images whose mean feature gave `similarity`.
    """

    row: int
    similarity: float
    path: str | None
    identity: str | None
    camera: str | None
    track: str | None
    time: str | None
    images: int = 1


@dataclass(frozen=True)
class SearchOptions:
    """The options of `search`, which documents them."""

    top: int
    threshold: float | None
    by: Granularity | None
    camera: str | Sequence[str]
    not_camera: str | Sequence[str]
    since: Time | None
    until: Time | None

    def __post_init__(self) -> None:
        if self.top < 1:
            raise UserError(f"top must be at least 1, not {self.top}")
        if self.by not in (None, *get_args(Granularity)):
            raise UserError(f"by must be image, track or identity, not {self.by!r}")
        validate_threshold(self.threshold)


class _Hit(NamedTuple):
    similarity: float
    table: Table
    slot: int


class Searcher:
    """Searches `store` with one set of options, within one transaction.

    A track is scored by its mean feature, and an identity by its best track. An image with no track
    counts as a track, and a track with no identity as an identity.
    """

    def __init__(
        self, store: Store, options: SearchOptions, device: torch.device | str = "cpu"
    ) -> None:
        for marker in store.get_unfinished_sources():
            logger.warning(f"the gallery is unfinished: {describe_unfinished(marker.path)}.")
        self._store, self._device, self._top = store, device, options.top
        self._threshold = -1 if options.threshold is None else options.threshold
        self._filter = RowFilter.from_options(
            store, options.camera, options.not_camera, options.since, options.until
        )
        self._by = options.by or ("track" if store.get_slot_count("tracks") else "image")

    def search_features(self, features: np.ndarray) -> list[list[Match]]:
        """Return the best matches of each row of the float32 `features` [Q, D]."""
        return self._find_matches(features, self._filter) if len(features) else []

    def search_track(self, track: StoredTrack) -> list[Match]:
        """Return the best matches of a stored `track`, excluding itself and its images."""
        features = self._store.get_vectors("tracks").features[[track.slot]]
        return self._find_matches(features, replace(self._filter, excluded_track=track))[0]

    def _find_matches(self, features: np.ndarray, row_filter: RowFilter) -> list[list[Match]]:
        store, by_image = self._store, self._by == "image"
        masks: dict[Table, np.ndarray] = {
            "images": row_filter.get_mask(store, "images", untracked_only=not by_image)
        }
        if not by_image:
            masks["tracks"] = row_filter.get_mask(store, "tracks")
        queries = torch.from_numpy(features).to(self._device)
        if self._by == "identity":
            results = self._find_identity_hits(masks, queries)
        else:
            results = self._find_hits(masks, queries, self._top)
        return [
            self._build_matches(hits, query) for hits, query in zip(results, features, strict=True)
        ]

    def _find_hits(
        self, masks: dict[Table, np.ndarray], queries: torch.Tensor, count: int
    ) -> list[list[_Hit]]:
        """Return each query's `count` best hits that reach the threshold, over all `masks`."""
        results: list[list[_Hit]] = [[] for _ in range(len(queries))]
        for table, mask in masks.items():
            values, slots = find_nearest_slots(self._store.get_vectors(table), mask, queries, count)
            for hits, row_values, row_slots in zip(
                results, values.tolist(), slots.tolist(), strict=True
            ):
                pairs = zip(row_values, row_slots, strict=True)
                hits += [
                    _Hit(value, table, slot) for value, slot in pairs if value >= self._threshold
                ]
        return [
            sorted(hits, key=lambda hit: (-hit.similarity, hit.slot))[:count] for hits in results
        ]

    def _find_identity_hits(
        self, masks: dict[Table, np.ndarray], queries: torch.Tensor
    ) -> list[list[_Hit]]:
        results, initial_count = [], self._top * _OVERSAMPLING_FACTOR
        for index, hits in enumerate(self._find_hits(masks, queries, initial_count)):
            count = initial_count
            while (
                len(best := self._deduplicate_identities(hits)) < self._top and len(hits) == count
            ):
                count *= _OVERSAMPLING_FACTOR
                (hits,) = self._find_hits(masks, queries[index : index + 1], count)
            results.append(best)
        return results

    def _deduplicate_identities(self, hits: list[_Hit]) -> list[_Hit]:
        """Return the first hit of each of the first `top` identities in `hits`."""
        best_hits: dict[object, _Hit] = {}
        for hit in hits:
            best_hits.setdefault(get_identity(self._store, hit.table, hit.slot) or hit, hit)
            if len(best_hits) == self._top:
                break
        return list(best_hits.values())

    def _build_matches(self, hits: list[_Hit], query: np.ndarray) -> list[Match]:
        slots_and_counts = [
            self._find_best_image(hit.slot, query) if hit.table == "tracks" else (hit.slot, 1)
            for hit in hits
        ]
        rows = self._store.get_rows([slot for slot, _ in slots_and_counts])
        labels, matches = rows.labels, []
        columns = labels.paths, labels.identities, labels.cameras, labels.tracks, labels.times
        for hit, (slot, image_count) in zip(hits, slots_and_counts, strict=True):
            index = rows.slots.searchsorted(slot)
            path, identity, camera, track, time = [column[index] or None for column in columns]
            matches.append(
                Match(slot, hit.similarity, path, identity, camera, track, time, image_count)
            )
        return matches

    def _find_best_image(self, track_slot: int, query: np.ndarray) -> tuple[int, int]:
        """Return the slot of the track's best image within the time filter, and its image count."""
        members = get_track_times(self._store, track_slot)
        first, last = self._filter.span or (-np.inf, np.inf)
        slots = [slot for slot, seconds in members if first <= seconds <= last]
        # `@` would start NumPy's BLAS threads, which compete with those of the scan.
        similarities = np.vecdot(
            l2_normalize_rows(self._store.get_vectors("images").features[slots]), query
        )
        return slots[similarities.argmax()], len(members)
