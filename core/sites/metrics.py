"""The agreement of linked tracks with their true identities."""

import numpy as np
from scipy.sparse import coo_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching


def compute_link_metrics(predicted: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """Compare two integer labellings [T] of the same tracks.

    Returns:
        `precision`, `recall` and `f1` over pairs of tracks, and `idf1`: the fraction of tracks
        that keep their identity under the best one-to-one matching of labels (Ristani et al. 2016).
    """
    overlaps = coo_array((np.ones(len(predicted), int), (predicted, expected))).tocsr()
    correct, linked, genuine = (
        int((sizes * (sizes - 1)).sum()) // 2
        for sizes in (overlaps.data, overlaps.sum(1), overlaps.sum(0))
    )
    # Every row must be matched, so each gets a dummy column of weight zero. The
    # solver takes a weight of 0 for a missing edge, so all weights are raised by 1.
    overlaps.data += 1
    weights = hstack([overlaps, eye_array(overlaps.shape[0], dtype=int)], format="csr")
    matched = weights[min_weight_full_bipartite_matching(weights, maximize=True)] - 1
    return {
        "precision": correct / linked if linked else 1.0,
        "recall": correct / genuine if genuine else 1.0,
        "f1": 2 * correct / (linked + genuine) if linked + genuine else 1.0,
        "idf1": int(matched.sum()) / len(predicted),
    }
