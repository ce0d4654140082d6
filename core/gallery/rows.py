"""The rows of a gallery, without their features."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.table import ImageTable

# The field of `ImageTable` for each label column of the database.
LABEL_COLUMNS = {
    "path": "paths",
    "identity": "identities",
    "camera": "cameras",
    "track": "tracks",
    "time": "times",
    "digest": "digests",
    "labelled_by": "labelled_by",
}


@dataclass(frozen=True)
class GalleryRows:
    """Columns with one entry per image. A row with no file has an empty path."""

    labels: ImageTable
    stat_signatures: np.ndarray  # each file's size, mtime and ctime when it was read, or ""
    seen_in_training: np.ndarray  # bool: the model was trained on this identity
    sources: np.ndarray  # each row's source name; see `sources`
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # empty until stored

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return type(self)(
            self.labels[indices],
            self.stat_signatures[indices],
            self.seen_in_training[indices],
            self.sources[indices],
            self.slots[indices] if len(self.slots) else self.slots,
        )


def get_row_keys(labels: ImageTable) -> np.ndarray:
    """Return the string that identifies each row of `labels` within a gallery.

    It is the path. For a row with no file it is the content, camera, track and time, so adding an
    observation again updates its row. No path can equal such a key, which starts with NUL.
    """
    indices = np.flatnonzero(labels.paths == "")
    if not len(indices):
        return labels.paths
    keys, fileless = labels.paths.copy(), labels[indices]
    columns = get_byte_digests(fileless.digests), fileless.cameras, fileless.tracks, fileless.times
    keys[indices] = np.array([f"\0{values!r}" for values in zip(*columns, strict=True)], object)
    return keys


def find_unique_rows(labels: ImageTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending index of the first row with each key, and each row's index in those."""
    _, first_indices, inverse = np.unique(
        get_row_keys(labels), return_index=True, return_inverse=True
    )
    indices = np.sort(first_indices)
    return indices, indices.searchsorted(first_indices[inverse])
