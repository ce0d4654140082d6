"""Converts features, images and labels in memory to the columns that a gallery stores."""

import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from greyreid.core.data.hashes import compute_byte_digest
from greyreid.core.data.loading.pillow import MAX_BYTES, load_pixels, open_image
from greyreid.core.data.perceptual_hash import compute_perceptual_hash
from greyreid.core.data.readers.cells import normalize_label
from greyreid.core.data.times import parse_times
from greyreid.core.retrieval.validation import validate_feature_norms
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import read_bytes

LABEL_NAMES = ("identities", "cameras", "tracks", "times", "labelled_by")


def convert_features(features: Any, role: str) -> np.ndarray:
    """Return `features` [N, D] or [D] as float32 [N, D]. `role` is query or gallery."""
    try:
        array = np.asarray(features)
    except ValueError as error:  # ragged rows
        raise UserError(f"features must be a numeric array [N, D]: {error}") from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu":
        raise UserError(f"features must be a numeric array [N, D], not {array.dtype} {array.shape}")
    with np.errstate(over="ignore"):
        array = np.require(np.atleast_2d(array), np.float32, ["C", "W"])
    validate_feature_norms(array, role)
    return array


def convert_labels(labels: Mapping[str, Any], row_count: int) -> dict[str, np.ndarray]:
    """Return each of `labels`, which is one value or `row_count` values, as a column of text."""
    columns = {}
    for name, values in labels.items():
        if name not in LABEL_NAMES:
            raise UserError(f"unknown label {name!r}; use {', '.join(LABEL_NAMES)}")
        if hasattr(values, "tolist") and not _is_datetime64(values):  # an array or a tensor
            values = values.tolist()
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            values = [values] * row_count
        texts = [_convert_label(value, name) for value in values]
        if len(texts) != row_count:
            raise UserError(
                f"{name} has {len(texts)} values; pass one, or {row_count}: one per row"
            )
        columns[name] = np.array(parse_times(texts) if name == "times" else texts, object)
    return columns


def hash_features(features: np.ndarray) -> np.ndarray:
    """Return a digest [N] of each row of `features`, which stands in for that of its image."""
    return np.array([compute_byte_digest(row.tobytes()) for row in features], object)


def decode_and_hash(image: Any, index: int) -> tuple[Image.Image, str]:
    """Return `image` as an RGB image, and its digest. `index` names it in error messages.

    Encoded bytes get the digest of a file with those bytes; see `greyreid.core.data.hashes`.
    """
    if isinstance(image, str | os.PathLike):
        content = read_bytes(image, MAX_BYTES)
        decoded = open_image(image, io.BytesIO(content))
    elif isinstance(image, bytes | bytearray | memoryview):
        content = bytes(image)
        decoded = open_image(f"images[{index}]", io.BytesIO(content))
    else:
        size = image.size[::-1] if isinstance(image, Image.Image) else np.shape(image)[:2]
        decoded = Image.fromarray(load_pixels(image, size))
        content = repr(decoded.size).encode() + decoded.tobytes()
    parts = [compute_byte_digest(content), hashlib.sha256(decoded.tobytes()).hexdigest()[:16]]
    if perceptual_hash := compute_perceptual_hash(decoded):
        parts.append(perceptual_hash.hex())
    return decoded, "-".join(parts)


def _is_datetime64(values: Any) -> bool:
    """`tolist` would turn nanosecond dates into integers."""
    return isinstance(values, np.ndarray | np.generic) and values.dtype.kind == "M"


def _convert_label(value: Any, name: str) -> str:
    if value is None:
        return ""
    if name == "times":
        return str(value)
    if isinstance(value, str):
        return normalize_label(str(value))
    if isinstance(value, Real) and float(value).is_integer():
        return str(int(value))  # type: ignore[call-overload]
    raise UserError(f"{name} must be strings or integers, not {value!r}")
