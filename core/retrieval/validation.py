"""Checks on features and thresholds. This module does not import PyTorch."""

import numpy as np

from greyreid.core.runtime.errors import UserError


def make_invalid_norm_error(count: int, first_index: int, role: str) -> UserError:
    """Return the error for `count` features that have no direction. `role` is query or gallery."""
    return UserError(
        f"{count} of the {role} features are zero, NaN or infinite (the first is row "
        f"{first_index}); the model that computed them has diverged, or the file is corrupt"
    )


def validate_feature_norms(features: np.ndarray, role: str) -> None:
    """Raise a `UserError` if a row of `features` [N, D] has a zero, NaN or infinite norm."""
    with np.errstate(over="ignore", invalid="ignore"):
        squared_norms = np.vecdot(features, features)
    if len(indices := np.flatnonzero(~np.isfinite(squared_norms) | (squared_norms == 0))):
        raise make_invalid_norm_error(len(indices), int(indices[0]), role)


def validate_threshold(threshold: float | None) -> None:
    """Raise a `UserError` unless `threshold` is None or a cosine similarity."""
    if threshold is not None and not -1 <= threshold <= 1:
        raise UserError(f"threshold={threshold} is not a cosine similarity, from -1 to 1")


def require_same_model(
    gallery_fingerprint: str, gallery_dim: int, fingerprint: str, embedding_dim: int
) -> None:
    """Raise a `UserError` if the dimensions differ, or two non-empty fingerprints do."""
    if gallery_fingerprint and fingerprint and gallery_fingerprint != fingerprint:
        raise UserError(
            "the gallery was embedded by another model, or with other values of --branches or "
            f"--no-flip: its fingerprint is {gallery_fingerprint!r}, not {fingerprint!r}. Use that "
            "model, or embed its images again into a new gallery"
        )
    if gallery_dim != embedding_dim:
        raise UserError(
            f"the gallery's embedding dimension is {gallery_dim}, but these features have "
            f"{embedding_dim}; embed both with the same model"
        )
