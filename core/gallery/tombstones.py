"""Keys of the images that were erased with their crops, which `embed` must not add again."""

import hashlib

import numpy as np

from greyreid.core.data.hashes import get_byte_digests


def get_tombstone_keys(digests: np.ndarray) -> np.ndarray:
    """Return an int64 key for each of `digests`."""
    hashes = (
        hashlib.blake2b(d.encode(), digest_size=8).digest() for d in get_byte_digests(digests)
    )
    return np.frombuffer(b"".join(hashes), "<i8")


def match_tombstones(digests: np.ndarray, tombstones: np.ndarray) -> np.ndarray:
    """Return a mask of the `digests` whose key is among `tombstones`."""
    if not len(tombstones):
        return np.zeros(len(digests), bool)
    return np.isin(get_tombstone_keys(digests), tombstones)
