"""Features in numbered slots, on disk or in memory. The database records which slots are in use."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from greyreid.core.runtime.errors import translate_file_errors
from greyreid.core.runtime.files import make_corrupt_file_error

_WRITE_CHUNK_SIZE = 4096  # rows


@dataclass(frozen=True)
class Vectors:
    """Features, and for a store on disk their int8 form, which a search scans four times faster."""

    features: np.ndarray  # float32 [N, D], as they were added
    codes: np.ndarray | None = None  # int8 [N, D]; see `quantize_int8`
    code_statistics: np.ndarray | None = None  # float32 [N, 2]


def l2_normalize_rows(features: np.ndarray) -> np.ndarray:
    """Return `features` [N, D] with each row scaled to unit L2 norm."""
    return features / np.sqrt(np.vecdot(features, features))[:, None]


def quantize_int8(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalise and quantise `features` [N, D].

    Returns:
        The int8 codes [N, D], and [N, 2] with each row's scale and the L2 norm of its residual.
    """
    normalized = l2_normalize_rows(features)
    scales = abs(normalized).max(1, keepdims=True) / 127
    codes = np.rint(normalized / scales)
    residuals = normalized - codes * scales
    return codes.astype(np.int8), np.column_stack(
        [scales, np.sqrt(np.vecdot(residuals, residuals))]
    )


def get_file_dtypes(stem: Path, embedding_dim: int) -> dict[Path, np.dtype]:
    """Return the dtype of one slot of each file of `VectorFiles`."""
    return {
        stem.with_suffix(".features"): np.dtype(("<f4", (embedding_dim,))),
        stem.with_suffix(".codes"): np.dtype(("i1", (embedding_dim,))),
        stem.with_suffix(".measures"): np.dtype(("<f4", (2,))),
    }


class VectorFiles:
    """Three headerless, memory-mapped files, one for each field of `Vectors`."""

    def __init__(self, stem: Path, embedding_dim: int) -> None:
        self._dtypes = get_file_dtypes(stem, embedding_dim)
        self._mapped = self._map_files(0)

    def get_vectors(self, slot_count: int) -> Vectors:
        """Return read-only views of the first `slot_count` slots."""
        if slot_count != len(self._mapped.features):
            self._mapped = self._map_files(slot_count)
        return self._mapped

    def write_features(self, slots: np.ndarray, features: np.ndarray) -> None:
        """Write `features` [N, D] to `slots` [N], and sync the files to disk."""
        for start in range(0, len(slots), _WRITE_CHUNK_SIZE):
            chunk = slice(start, start + _WRITE_CHUNK_SIZE)
            self._write_slots(slots[chunk], [features[chunk], *quantize_int8(features[chunk])])
        self._sync_files()

    def erase_unused(self, used_mask: np.ndarray) -> None:
        """Zero the slots where `used_mask` is false, and truncate the files to its length."""
        free_slots = np.flatnonzero(~used_mask)
        chunk_size = min(len(free_slots), _WRITE_CHUNK_SIZE)
        zeros = [np.zeros(chunk_size, dtype) for dtype in self._dtypes.values()]
        for start in range(0, len(free_slots), _WRITE_CHUNK_SIZE):
            self._write_slots(free_slots[start : start + _WRITE_CHUNK_SIZE], zeros)
        for file, dtype in self._dtypes.items():
            with translate_file_errors("write", file):
                os.truncate(file, len(used_mask) * dtype.itemsize)
        self._sync_files()

    def _map_files(self, slot_count: int) -> Vectors:
        arrays = []
        for file, dtype in self._dtypes.items():
            with translate_file_errors("read", file):
                if file.stat().st_size < slot_count * dtype.itemsize:
                    raise make_corrupt_file_error(file, f"it is too short for {slot_count:,} rows")
                if slot_count:
                    arrays.append(np.asarray(np.memmap(file, dtype, "r", shape=slot_count)))
                else:
                    arrays.append(np.empty(0, dtype))
        return Vectors(*arrays)

    def _write_slots(self, slots: np.ndarray, arrays: list[np.ndarray]) -> None:
        """Write one of `arrays` to each file, with one call per run of consecutive `slots`."""
        runs = np.split(np.arange(len(slots)), np.flatnonzero(np.diff(slots) != 1) + 1)
        for (file, dtype), array in zip(self._dtypes.items(), arrays, strict=True):
            with translate_file_errors("write", file), file.open("r+b") as output:
                for run in runs:
                    output.seek(slots[run[0]] * dtype.itemsize)
                    output.write(np.ascontiguousarray(array[run[0] : run[-1] + 1], dtype.base).data)

    def _sync_files(self) -> None:
        for file in self._dtypes:
            with translate_file_errors("write", file), file.open("r+b") as output:
                os.fsync(output)


class InMemoryVectors:
    """The interface of `VectorFiles` on a growing array, without the int8 form.

    The first array written is borrowed, and copied only before a later change. Searching
    `Embeddings` therefore does not duplicate their features.
    """

    def __init__(self, embedding_dim: int) -> None:
        self._features = np.empty((0, embedding_dim), np.float32)
        self._is_borrowed = False

    def get_vectors(self, slot_count: int) -> Vectors:
        """Return a view of the first `slot_count` slots."""
        return Vectors(self._features[:slot_count])

    def write_features(self, slots: np.ndarray, features: np.ndarray) -> None:
        """Write `features` [N, D] to the ascending `slots` [N]."""
        if not len(self._features) and slots[-1] == len(slots) - 1:
            self._features, self._is_borrowed = features, True
            return
        if slots[-1] >= len(self._features):
            self._reallocate_array(max(slots[-1] + 1, len(self._features) * 3 // 2))
        elif self._is_borrowed:
            self._reallocate_array(len(self._features))
        self._features[slots] = features

    def erase_unused(self, used_mask: np.ndarray) -> None:
        """Zero the slots where `used_mask` is false, and those beyond its length."""
        if self._is_borrowed:
            self._reallocate_array(len(self._features))
        self._features[np.flatnonzero(~used_mask)] = 0
        self._features[len(used_mask) :] = 0

    def _reallocate_array(self, capacity: int) -> None:
        features = np.zeros((capacity, self._features.shape[1]), np.float32)
        features[: len(self._features)] = self._features
        self._features, self._is_borrowed = features, False
