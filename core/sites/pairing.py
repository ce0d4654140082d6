"""Likely pairs of one identity's tracks in two cameras, each with a weight.

A projection is fitted to these, and not to linked groups: it gains from every uncertain pair that
is right, while one wrong merge of two groups would make many wrong pairs.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, softmax

from greyreid.core.sites.similarity import TrackSimilarity
from greyreid.core.sites.tracks import Tracks

_TEMPERATURE = 0.04
_MARGIN = 0.1  # at `threshold - _MARGIN`, a pair has half of its weight


def find_likely_pairs(similarity: TrackSimilarity, tracks: Tracks, threshold: float) -> csr_array:
    """Return symmetric weights [T, T]: the probability that two tracks select each other.

    `similarity` is the cross-camera one from `TrackSimilarity.build_pair`. Pairs that score far
    below `threshold` get no weight.
    """
    scores, neighbours = similarity.neighbour_scores, similarity.neighbours
    weights = softmax(scores / _TEMPERATURE, axis=1)
    weights[tracks.cameras[neighbours] == tracks.cameras[:, None]] = 0
    weights *= expit((scores - threshold + _MARGIN) / _TEMPERATURE) ** 0.5
    starts = np.arange(len(tracks) + 1) * neighbours.shape[1]
    selected = csr_array((weights.ravel(), neighbours.ravel(), starts), shape=(len(tracks),) * 2)
    return selected.multiply(selected.T)
