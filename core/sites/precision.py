"""The precision of links, estimated with no labels, and the threshold that reaches a target.

A logistic model gives each merge of a dendrogram the probability that it joins one identity. Its
inputs compare the merge with the site's own impostors, so they mean the same for any embedding
model and any number of tracks. `benchmarks/link_calibration.py` fits it to labelled sites.
"""

import numpy as np
from scipy.special import expit

from greyreid.core.sites.linkage import Dendrogram
from greyreid.core.sites.similarity import ScoreStatistics, get_expected_maximum

MIN_RELATIVE_SCORE = 0.1  # the dendrogram ends here
COEFFICIENTS = {
    "separation": 9.1,
    "site_separation": 2.01,
    "excess": 1.82,
    "descent": -3.12,
    "shortfall": -1.43,
    "transit_evidence": 0.78,
    "intercept": 4.72,
}

_WIDE_GAP = 0.4  # a relative score
_PRIOR_WRONG_PAIRS = 0.25  # so that one or two links alone are too little evidence
_THRESHOLD_DECIMALS = 6


def compute_predictors(dendrogram: Dendrogram, statistics: ScoreStatistics) -> np.ndarray:
    """Return the logistic model's inputs [M, 7] for each merge, in the order of `COEFFICIENTS`.

    - separation: the squared widest gap in score above the merge. Hard negatives form a continuum,
      while one identity's tracks are well separated from the rest.
    - site_separation: its mean over all tracks, which is low where few have a match.
    - excess: the standard deviations by which the score passes that of the nearest impostor.
    - descent: how far the score lies below those within the two groups.
    - shortfall: how far the score lies below those of the tracks' first links, as it does when
      identities in the same uniform are merged.
    - transit_evidence: how strongly the site's times confirm its likely matches.
    """
    scores = statistics.to_relative(dendrogram.scores)
    first_links = (dendrogram.children < 0).sum(1)  # the single tracks in each merge
    separation = _find_widest_gaps(scores, dendrogram.children) ** 2
    site_separation = separation @ first_links / dendrogram.track_count
    linked_counts = first_links.cumsum()
    mean = (first_links * scores).cumsum() / linked_counts
    variance = (first_links * scores**2).cumsum() / linked_counts - mean**2
    sigmas_below = (mean - scores) / (np.sqrt(variance.clip(min=0)) + 0.02)
    # A large group that stands well apart competes with other such groups, not with all tracks.
    group_sizes = dendrogram.sizes.max(1) ** (separation / _WIDE_GAP**2).clip(max=1)
    competitor_counts = dendrogram.track_count / group_sizes
    inner_scores = np.append(scores, np.inf)[dendrogram.children].min(1)
    predictors = {
        "separation": separation,
        "site_separation": np.log(site_separation + 0.0005),
        "excess": (scores / statistics.std - get_expected_maximum(competitor_counts)).clip(max=1),
        "descent": np.where(np.isfinite(inner_scores), inner_scores - scores, 0),
        "shortfall": sigmas_below.clip(2, 8) - 2,
        "transit_evidence": statistics.transit_evidence,
        "intercept": 1,
    }
    return np.stack([np.broadcast_to(predictors[n], scores.shape) for n in COEFFICIENTS], axis=1)


def estimate_probabilities(dendrogram: Dendrogram, statistics: ScoreStatistics) -> np.ndarray:
    """Return the probability [M] that each merge joins tracks of one identity."""
    return expit(compute_predictors(dendrogram, statistics) @ list(COEFFICIENTS.values()))


def estimate_precision(dendrogram: Dendrogram, probabilities: np.ndarray) -> np.ndarray:
    """Return the expected pair precision [M + 1] after 0, 1, … M merges."""
    pair_counts = dendrogram.sizes.prod(1)
    correct_counts = (probabilities * pair_counts).cumsum()
    return np.append(1, correct_counts / (pair_counts.cumsum() + _PRIOR_WRONG_PAIRS))


def choose_threshold(dendrogram: Dendrogram, probabilities: np.ndarray, precision: float) -> float:
    """Return the threshold with the best expected result among those that reach `precision`.

    A merge counts as a loss if its probability is below `precision`², which about doubles the
    allowed error. A clean site therefore does not spend its margin on improbable merges.
    """
    if not len(probabilities):
        return 1.0
    gains = dendrogram.sizes.prod(1) * (probabilities - precision**2)
    # Each threshold lies between two scores. The first links nothing.
    bounds = np.hstack([1, dendrogram.scores, dendrogram.scores[-1] - 0.01])
    thresholds = ((bounds[:-1] + bounds[1:]) / 2).round(_THRESHOLD_DECIMALS)
    is_allowed = (thresholds <= bounds[:-1]) & (thresholds > bounds[1:])
    is_allowed &= estimate_precision(dendrogram, probabilities) >= precision
    return float(thresholds[np.where(is_allowed, np.append(0, gains.cumsum()), -1).argmax()])


def _find_widest_gaps(scores: np.ndarray, children: np.ndarray) -> np.ndarray:
    """Return, for each merge, the widest drop in score from it or an ancestor to the next merge."""
    parent_scores = np.full(len(scores) + 1, MIN_RELATIVE_SCORE)  # index −1 takes single tracks
    parent_scores[children] = scores[:, None]
    gaps = [*(scores - parent_scores[:-1]).clip(min=0).tolist(), 0.0]
    for merge, pair in reversed(list(enumerate(children.tolist()))):
        for child in pair:
            gaps[child] = max(gaps[child], gaps[merge])
    return np.array(gaps[:-1])
