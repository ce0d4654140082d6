"""A perceptual hash that survives recompression and resizing, and a search for matching hashes.

Both parts of a hash come from a 32 × 16 thumbnail:

- 128 structure bits. Each encodes whether two coefficients of the luma's discrete cosine transform
  (DCT) have the same sign. The signs themselves, as pHash stores them, would reconstruct an
  outline, whereas such a bit fixes neither sign. Crops that share a background also share many
  signs, but far fewer of these bits.
- 6 colour bytes: the mean RGB of the upper and the lower half, modulo 64 levels. They separate
  images that have one shape in different colours.
"""

import numpy as np
from PIL import Image

_STRUCTURE_BYTES, _COLOR_BYTES = 16, 6
HASH_BYTES = _STRUCTURE_BYTES + _COLOR_BYTES

_HEIGHT, _WIDTH = 32, 16
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_COLOR_UNITS_PER_LEVEL = 4
# If the median coefficient is smaller, the signs come from rounding and not from the content.
_MIN_COEFFICIENT = 1.0
# Two uniformly random hashes are within this Hamming distance with probability 1.3e-17.
_MAX_STRUCTURE_DISTANCE = 18
_MAX_COLOR_DISTANCE = 4 * _COLOR_UNITS_PER_LEVEL


def _build_dct_matrix(size: int) -> np.ndarray:
    """Return the DCT-II matrix [frequency, position]."""
    return np.sqrt(2 / size) * np.cos(np.pi / size * np.outer(range(size), np.arange(size) + 0.5))


_VERTICAL_DCT, _HORIZONTAL_DCT = _build_dct_matrix(_HEIGHT), _build_dct_matrix(_WIDTH)
_FREQUENCIES = np.add.outer((2 * np.arange(_HEIGHT)) ** 2, (3 * np.arange(_WIDTH)) ** 2)
# Flat indices of two coefficients per bit, by ascending frequency, without the mean.
_COEFFICIENT_INDICES = _FREQUENCIES.argsort(axis=None, kind="stable")[1 : 16 * _STRUCTURE_BYTES + 1]
_HALF_MEAN_WEIGHTS = np.eye(2).repeat(_HEIGHT * _WIDTH // 2, axis=1) / (_HEIGHT * _WIDTH // 2)


def compute_perceptual_hash(image: Image.Image) -> bytes | None:
    """Return the `HASH_BYTES` of an RGB `image`, or None if it has too little detail to hash."""
    thumbnail = image.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR, reducing_gap=2)
    pixels = np.frombuffer(thumbnail.tobytes(), np.uint8).reshape(-1, 3).astype(float)
    luma = (pixels @ _LUMA_WEIGHTS).reshape(_HEIGHT, _WIDTH)
    coefficients = (_VERTICAL_DCT @ luma @ _HORIZONTAL_DCT.T).take(_COEFFICIENT_INDICES)
    if 2 * np.count_nonzero(abs(coefficients) >= _MIN_COEFFICIENT) < len(coefficients):
        return None
    structure = np.packbits(coefficients[::2] * coefficients[1::2] > 0)
    colors = (_HALF_MEAN_WEIGHTS @ pixels * _COLOR_UNITS_PER_LEVEL).astype(int).astype(np.uint8)
    return structure.tobytes() + colors.tobytes()


def find_similar_hashes(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return for each query the index of a matching reference, or -1.

    Both arguments are uint8 [N, HASH_BYTES], with zeros for an image that has no hash. Only pairs
    that agree in one of the eight 16-bit substrings of the structure are compared (multi-index
    hashing), which is one random pair in 8,192. Copies differ mostly in the last substrings.
    """
    matches = np.full(len(queries), -1)
    query_indices, reference_indices = (np.flatnonzero(h.any(1)) for h in (queries, references))
    query_structures, reference_structures = (
        np.ascontiguousarray(hashes[:, :_STRUCTURE_BYTES]) for hashes in (queries, references)
    )
    for substring in range(_STRUCTURE_BYTES // 2):
        buckets = reference_structures.view("<u2")[reference_indices, substring]
        order = reference_indices[buckets.argsort(kind="stable")]
        sorted_structures = reference_structures.view("<u8")[order]
        bucket_bounds = np.r_[0, np.bincount(buckets, minlength=2**16).cumsum()]
        pending = query_indices[matches[query_indices] < 0]
        query_buckets = query_structures.view("<u2")[pending, substring]
        cursors, ends = bucket_bounds[:-1][query_buckets], bucket_bounds[1:][query_buckets]
        # All queries scan their buckets in lockstep, so memory is linear however large a bucket is.
        while (is_active := (cursors < ends) & (matches[pending] < 0)).any():
            pending, cursors, ends = pending[is_active], cursors[is_active], ends[is_active]
            differences = query_structures.view("<u8").take(pending, 0)
            bit_counts = np.bitwise_count(differences ^ sorted_structures.take(cursors, 0))
            is_near = bit_counts[:, 0] + bit_counts[:, 1] <= _MAX_STRUCTURE_DISTANCE
            near_queries, near_references = pending[is_near], order[cursors[is_near]]
            is_match = _compare_colors(queries[near_queries], references[near_references])
            matches[near_queries[is_match]] = near_references[is_match]
            cursors += 1
    return matches


def _compare_colors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return which pairs of hashes have the same colours. Both they and uint8 wrap around."""
    differences = (first - second)[:, _STRUCTURE_BYTES:]
    return (np.minimum(differences, -differences) <= _MAX_COLOR_DISTANCE).all(1)
