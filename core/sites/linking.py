"""Clusters tracks into identities by their features, cameras and times."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from greyreid.core.sites.linkage import Dendrogram, run_average_linkage
from greyreid.core.sites.precision import (
    MIN_RELATIVE_SCORE,
    choose_threshold,
    estimate_precision,
    estimate_probabilities,
)
from greyreid.core.sites.similarity import ScoreStatistics, TrackSimilarity
from greyreid.core.sites.tracks import Tracks
from greyreid.core.sites.transit import estimate_transit_evidence

DEFAULT_PRECISION = 0.9
_TRANSIT_WEIGHT = 1.5  # above 1, as some of the negatives that it is measured against are matches


@dataclass(frozen=True)
class Links:
    """The result of linking T tracks."""

    labels: np.ndarray  # [T]: each track's identity, numbered with no gaps
    # [T]: the lowest score at which the track joined a group no smaller than its own, or inf.
    scores: np.ndarray
    threshold: float
    estimated_precision: float  # over pairs of tracks; 1 if there is no link

    @property
    def is_linked(self) -> np.ndarray:
        """Which tracks share their identity with another."""
        return np.bincount(self.labels)[self.labels] > 1


def link_tracks(
    features: Tensor,
    tracks: Tracks,
    threshold: float | None = None,
    device: str | torch.device = "cpu",
    precision: float = DEFAULT_PRECISION,
) -> Links:
    """Link `tracks` by their unit `features` [T, D], at `threshold` or else for `precision`."""
    if len(tracks) < 2:
        return Links(np.zeros(len(tracks), int), np.full(len(tracks), np.inf), threshold or 1, 1)
    similarity = TrackSimilarity.from_features(features, tracks.cameras, device)
    return link_by_similarity(similarity, tracks, threshold, precision)


def link_by_similarity(
    similarity: TrackSimilarity,
    tracks: Tracks,
    threshold: float | None = None,
    precision: float = DEFAULT_PRECISION,
) -> Links:
    """Link `tracks` as `link_tracks` does, by their `similarity`, which this overwrites."""
    dendrogram, statistics = _merge_tracks(similarity, tracks, threshold)
    probabilities = estimate_probabilities(dendrogram, statistics)
    if threshold is None:
        threshold = choose_threshold(dendrogram, probabilities, precision)

    merges = np.flatnonzero(dendrogram.scores >= threshold)
    min_scores = np.full(len(tracks), np.inf)
    smaller_members = dendrogram.members[merges, dendrogram.sizes[merges].argmin(1)]
    np.minimum.at(min_scores, smaller_members, dendrogram.scores[merges])
    estimate = estimate_precision(dendrogram, probabilities)[len(merges)]
    return Links(dendrogram.cut_at(threshold), min_scores, threshold, float(estimate))


def build_dendrogram(
    features: Tensor,
    tracks: Tracks,
    threshold: float | None = None,
    device: str | torch.device = "cpu",
) -> tuple[Dendrogram, ScoreStatistics]:
    """Merge at least two `tracks`, down to `MIN_RELATIVE_SCORE` or a lower `threshold`."""
    similarity = TrackSimilarity.from_features(features, tracks.cameras, device)
    return _merge_tracks(similarity, tracks, threshold)


def _merge_tracks(
    similarity: TrackSimilarity, tracks: Tracks, threshold: float | None
) -> tuple[Dendrogram, ScoreStatistics]:
    statistics = similarity.statistics
    min_score = statistics.to_absolute(MIN_RELATIVE_SCORE)
    if threshold is not None:
        min_score = min(min_score, threshold)
    evidence = estimate_transit_evidence(similarity.neighbour_scores, similarity.neighbours, tracks)
    statistics = replace(statistics, transit_evidence=float(evidence.max(axis=1).mean()))
    bonus = evidence * (_TRANSIT_WEIGHT * statistics.score_per_nat)
    return run_average_linkage(similarity, bonus, tracks, min_score), statistics
