"""Synthetic galleries of any size."""

import numpy as np

from greyreid.core.data.table import ImageTable
from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.gallery.vectors import l2_normalize_rows

FINGERPRINT = "generated"


def generate_embeddings(
    first_row: int, row_count: int, embedding_dim: int = 512, track_length: int = 50
) -> Embeddings:
    """Return `row_count` rows from `first_row`. An identity has four tracks, each a cluster."""
    rng, rows = np.random.default_rng(first_row), np.arange(first_row, first_row + row_count)
    tracks, identities = rows // track_length, rows // (4 * track_length)
    # Like real features, these have a non-zero mean, and unequal variances across dimensions.
    features = 0.5 * rng.standard_normal((row_count, embedding_dim), np.float32)
    features += 0.6 * np.random.default_rng(embedding_dim).standard_normal(
        embedding_dim, np.float32
    )
    for groups, weight in [(identities, 1), (tracks, 0.6)]:
        centres = rng.standard_normal((groups[-1] - groups[0] + 1, embedding_dim), np.float32)
        features += weight * centres[groups - groups[0]]
    features *= np.linspace(0.5, 1.5, embedding_dim, dtype=np.float32)
    labels = ImageTable.from_columns(
        [f"/site/crops/cam{t % 8}/{t}/{row}.jpg" for row, t in zip(rows, tracks, strict=True)],
        identities=[f"person-{identity}" for identity in identities],
        cameras=[f"cam{track % 8}" for track in tracks],
        tracks=list(map(str, tracks)),
        times=[str(1_800_000_000 + row) for row in rows],
        digests=[f"x{rng.bytes(10).hex()}" for _ in rows],
    )
    return Embeddings(l2_normalize_rows(features), labels, FINGERPRINT)
