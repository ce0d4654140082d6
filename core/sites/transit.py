"""The evidence in the time between two cameras, estimated from a site's tracks with no labels.

If appearance alone pairs tracks at certain time gaps more often than it pairs hard negatives, those
gaps are transit times between cameras. With no times, unrelated clocks or few matches, no gap
stands out and the evidence is zero. It is never negative, since an identity may return at any time.
"""

import numpy as np
from scipy.sparse import csr_array

from greyreid.core.sites.tracks import Tracks

_GAP_EDGES_SECONDS = 8 * 2.0 ** np.arange(16)
_NEGATIVE_RANKS = slice(-8, None)  # the farthest neighbours share lighting, but seldom identity
_CONFIDENCE_SIGMAS = 2  # how far each count is moved against the evidence


def estimate_transit_evidence(
    scores: np.ndarray, neighbours: np.ndarray, tracks: Tracks
) -> csr_array:
    """Return the log-likelihood ratio of each neighbouring pair's time gap.

    Args:
        scores: [T, K], each track's appearance scores with its `neighbours`.
        neighbours: [T, K], each track's nearest tracks, the nearest first.
        tracks: Their cameras and time spans.

    Returns:
        A symmetric sparse matrix [T, T] of positive values, for pairs in two cameras.
    """
    rows = np.arange(len(tracks))[:, None]
    starts, ends = tracks.spans.T
    gaps = np.maximum(starts[neighbours] - ends[rows], starts[rows] - ends[neighbours])
    is_usable = ~np.isnan(gaps) & (tracks.cameras[neighbours] != tracks.cameras[rows])
    bins = _GAP_EDGES_SECONDS.searchsorted(gaps)
    is_negative = np.zeros_like(is_usable)
    is_negative[:, _NEGATIVE_RANKS] = True
    is_negative &= is_usable
    if not is_negative.any():
        return csr_array((len(tracks), len(tracks)), dtype=np.float32)

    # The likely matches are the best pairs, as many as half of the tracks.
    is_distinct = is_usable & (rows < neighbours)
    likely_bins = bins[is_distinct][np.argsort(-scores[is_distinct])[: len(tracks) // 2]]
    likely = _bound_frequencies(likely_bins, -_CONFIDENCE_SIGMAS)
    negative = _bound_frequencies(bins[is_negative], _CONFIDENCE_SIGMAS)
    evidence = np.log((likely / negative).clip(min=1)).astype(np.float32)[bins]
    keep_mask = is_usable & (evidence > 0)
    pairs = np.nonzero(keep_mask)[0], neighbours[keep_mask]
    directed = csr_array((evidence[keep_mask], pairs), shape=(len(tracks), len(tracks)))
    return directed.maximum(directed.T)


def _bound_frequencies(bins: np.ndarray, sigmas: float) -> np.ndarray:
    """Return each bin's frequency, moved by `sigmas` standard deviations of a Poisson count."""
    counts = np.bincount(bins, minlength=len(_GAP_EDGES_SECONDS) + 1)
    return (np.sqrt(counts) + sigmas / 2).clip(min=0) ** 2 / max(len(bins), 1)
