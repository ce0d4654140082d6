"""The false-accept rate of a search: the probability that an impostor's query matches any row.

It is not the rate per pair times the gallery's size. A few identities resemble many others, and
one identity's images are correlated. It is therefore counted per query and per identity.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import betaincinv

from greyreid.core.data.table import DISTRACTOR, JUNK, encode_labels
from greyreid.core.data.tracks import group_tracks
from greyreid.core.evaluation.intervals import CONFIDENCE, compute_wilson_interval
from greyreid.core.evaluation.protocol import TIE_TOLERANCE, EvaluationProtocol
from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.gallery.tracks import pool_track_features
from greyreid.core.retrieval.similarity import iter_cosine_blocks
from greyreid.core.runtime.errors import UserError

MAX_FAR = 0.5
IDENTICAL_FEATURES_MESSAGE = (
    "different identities have identical features, so no threshold reaches the false-accept rate"
)

_DEFAULT_FAR = 0.05
_MAX_SCORES = 2**25  # of queries × identities. Beyond that, the queries are sampled.
_THRESHOLD_STEPS = 10**6  # from 0 to 1, so that the printed threshold is the measured one


def calibrate_search(
    images: Embeddings,
    gallery_size: int,
    by: str | None = None,
    far: float | None = None,
    threshold: float | None = None,
    device: torch.device | str = "cpu",
) -> dict[str, Any]:
    """Return the rates at `threshold`, or at the lowest one that satisfies `far`.

    `images` are the labelled embeddings, and the other arguments are as for `calibrate`. The result
    is for image queries. A track's mean is more similar to every identity, so `track_queries` holds
    a separate result.
    """
    tracks = average_tracks(images) if any(images.labels.tracks) else None
    gallery = images if tracks is None or by == "image" else tracks

    def measure_queries(queries: Embeddings) -> dict[str, Any]:
        calibration = OpenSetCalibration(queries, gallery, gallery_size, device)
        if threshold is None:
            calibration.require_enough_identities(far or _DEFAULT_FAR)
            return calibration.measure_rates(calibration.find_threshold(far or _DEFAULT_FAR))
        rates = calibration.measure_rates(threshold)
        # A measured rate near 0 must at least be distinguishable from the default rate.
        calibration.require_enough_identities(min(max(rates["far"], _DEFAULT_FAR), MAX_FAR))
        return rates

    return measure_queries(images) | {
        "gallery_size": gallery_size,
        "by": "image" if gallery is images else "track",
        "rows_per_person": len(gallery) / len(set(gallery.labels.identities)),
        "track_queries": None if tracks is None else measure_queries(tracks),
    }


def average_tracks(images: Embeddings) -> Embeddings:
    """Return each track as a gallery represents it. An image with no track is unchanged."""
    order, starts = group_tracks(images.labels)
    return Embeddings(
        pool_track_features(images.features, order, starts), images.labels[order[starts]]
    )


def separate_distractors(images: Embeddings, query_identities: np.ndarray) -> Embeddings:
    """Drop junk, and give each distractor its own identity unless it is in `query_identities`."""
    images = images.select_rows(images.labels.identities != JUNK)
    identities = images.labels.identities.copy()
    if DISTRACTOR not in query_identities:
        distractor_rows = np.flatnonzero(identities == DISTRACTOR)
        identities[distractor_rows] = [f"\n{row}" for row in distractor_rows]
    return replace(images, labels=replace(images.labels, identities=identities))


class OpenSetCalibration:
    """Searches for `queries` in galleries of `gallery_size` rows, distributed as `gallery`."""

    def __init__(
        self,
        queries: Embeddings,
        gallery: Embeddings,
        gallery_size: int,
        device: torch.device | str,
    ) -> None:
        self._gallery_size = gallery_size
        self._identity_count = identity_count = len(set(gallery.labels.identities))
        if identity_count < 2:
            raise UserError("a false-accept rate needs at least 2 identities; the data has 1")
        ranks = np.random.default_rng(0).permutation(len(queries))
        queries = queries.select_rows(ranks < max(1, _MAX_SCORES // identity_count))
        protocol = EvaluationProtocol(queries.labels, gallery.labels)
        self._rule = protocol.rule
        self._query_labels, gallery_labels = encode_labels(
            queries.labels.identities, gallery.labels.identities
        )
        query_features, gallery_features = (
            torch.from_numpy(side.features).to(device) for side in (queries, gallery)
        )
        # Each query's best similarity to each other identity, and to its own true matches.
        impostor_scores = query_features.new_full((len(queries), identity_count), -torch.inf)
        self._genuine_scores = np.full(len(queries), -np.inf)
        for rows, block in iter_cosine_blocks(query_features, gallery_features):
            query_indices, similarities = protocol.extract_matches(rows, block)
            np.maximum.at(self._genuine_scores[rows], query_indices, similarities.cpu().numpy())
            columns = torch.from_numpy(gallery_labels).to(device).expand_as(block)
            impostor_scores[rows].scatter_reduce_(1, columns, block, "amax")
        self._impostor_scores = impostor_scores.cpu().numpy()

        # The largest gallery that these identities can fill is extrapolated to the requested one.
        impostor_count = identity_count - 1
        self._enrolled_count = max(1, gallery_size * identity_count / len(gallery))
        self._drawn_count = min(impostor_count, int(self._enrolled_count))
        misses = (
            (1 - self._drawn_count / (impostor_count - np.arange(impostor_count))).clip(0).cumprod()
        )
        # The probability of drawing any, by the number of identities that a query matches.
        self._hit_probabilities = 1 - np.r_[1, misses]

    def require_enough_identities(self, far: float) -> None:
        """Raise unless the identities can resolve the rate `far`, by the rule of three.

        A search compares one identity with all those enrolled, so the pairs of identities amount
        to pairs / enrolled independent searches. At the rate `far`, these must hold a false match
        with probability `CONFIDENCE`. More images of the same identities do not help.
        """
        required_pairs = self._enrolled_count * math.log(1 - CONFIDENCE) / math.log1p(-far)
        pair_count = math.comb(self._identity_count, 2)
        if pair_count >= required_pairs:
            return
        required_count = math.ceil(0.5 + math.sqrt(0.25 + 2 * required_pairs))
        fix = f"it needs {required_count:,} identities"
        min_far = 1 - (1 - CONFIDENCE) ** (self._enrolled_count / pair_count)
        if (min_far := float(f"{1.05 * min_far:.2g}")) <= MAX_FAR:  # rounded up
            fix += f", and with these the minimum is far={min_far:g}"
        raise UserError(
            f"far={far:.3g} cannot be estimated from {self._identity_count:,} identities at "
            f"gallery_size={self._gallery_size:,}; {fix}"
        )

    def find_threshold(self, far: float) -> float:
        """Return the lowest threshold whose false-accept rate is at most `far`."""

        def satisfies_far(step: int) -> bool:
            threshold = step / _THRESHOLD_STEPS - TIE_TOLERANCE
            return self._extrapolate_far(self._measure_far(threshold)) <= far

        low, high = -_THRESHOLD_STEPS, _THRESHOLD_STEPS
        if not satisfies_far(high):
            raise UserError(IDENTICAL_FEATURES_MESSAGE)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if satisfies_far(middle) else (middle, high)
        return high / _THRESHOLD_STEPS

    def measure_rates(self, threshold: float) -> dict[str, Any]:
        """Return the false-accept and true-accept rates at `threshold`, with their intervals."""
        low, high = self._compute_far_interval(threshold)
        has_match = np.isfinite(self._genuine_scores)
        tar = tar_interval = None
        if has_match.any():
            tar = float(np.mean(self._genuine_scores[has_match] >= threshold))
            tar_interval = compute_wilson_interval(tar, len(set(self._query_labels[has_match])))
        return {
            "threshold": threshold,
            "far": self._extrapolate_far(self._measure_far(threshold)),
            # Beyond the sample the rate grows at most as if all impostors were alike, and may not
            # grow at all.
            "far_interval": [low, self._extrapolate_far(high)],
            "tar": tar,
            "tar_interval": tar_interval,
            "people": self._identity_count,
            "rule": self._rule,
        }

    def _measure_far(self, threshold: float) -> float:
        match_counts = np.count_nonzero(self._impostor_scores >= threshold, axis=1)
        return float(self._hit_probabilities[match_counts].mean())

    def _extrapolate_far(self, far: float) -> float:
        return 1 - (1 - far) ** (self._enrolled_count / self._drawn_count)

    def _compute_far_interval(self, threshold: float) -> tuple[float, float]:
        """Return the Clopper-Pearson interval for the effective number of independent searches."""
        hits = self._impostor_scores >= threshold
        match_counts = hits.sum(1)
        probabilities = self._hit_probabilities[match_counts]
        far = probabilities.mean()
        # Each identity's influence on the rate, as an impostor and as a member of the gallery.
        as_impostor = np.bincount(self._query_labels, probabilities - far, self._identity_count)
        query_indices, matched_labels = hits.nonzero()
        increments = (probabilities - self._hit_probabilities[match_counts - 1])[query_indices]
        as_member = np.bincount(matched_labels, increments, self._identity_count)
        variance = np.square((as_impostor + as_member - as_member.mean()) / len(hits)).sum()
        search_count = math.comb(self._identity_count, 2) / self._drawn_count
        if variance > 0 and far < 1:
            search_count = far * (1 - far) / variance
        tail = (1 - CONFIDENCE) / 2
        accepts, rejects = far * search_count, (1 - far) * search_count
        low = betaincinv(accepts, rejects + 1, tail) if accepts else 0
        return float(low), float(betaincinv(accepts + 1, rejects, 1 - tail) if rejects else 1)
