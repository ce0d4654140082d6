"""Pools the features of a track's images into one feature."""

import numpy as np

from greyreid.core.gallery.vectors import l2_normalize_rows

_CHUNK_SIZE = 4096  # images


def pool_track_features(
    features: np.ndarray, indices: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Return the normalised mean of each track's normalised features, as float32 [T, D].

    Args:
        features: Image features [N, D].
        indices: Rows of `features`, grouped by track.
        starts: The ascending offset [T] of each track in `indices`.
    """
    sums = np.zeros((len(starts), features.shape[1]), np.float32)
    track_indices = starts.searchsorted(np.arange(len(indices)), "right") - 1
    for start in range(0, len(indices), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        normalized = l2_normalize_rows(features[indices[chunk]])
        tracks, offsets = np.unique(track_indices[chunk], return_index=True)
        for track, members in zip(tracks, np.split(normalized, offsets[1:]), strict=True):
            sums[track] += members.sum(0)
    return l2_normalize_rows(sums)
