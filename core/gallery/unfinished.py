"""The markers of sources that `embed` has started and not finished."""

import json
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.table import ImageTable
from greyreid.core.runtime.errors import UserError

_SAMPLE_SIZE = 32


@dataclass(frozen=True)
class UnfinishedSource:
    """A marker. Format 1 recorded only a flag, which is a marker with the default values."""

    path: str = ""
    digests: tuple[str, ...] = ()  # a sample, which recognises the source after it has moved

    @classmethod
    def from_labels(cls, path: str, labels: ImageTable, pending_indices: np.ndarray) -> Self:
        """Return the marker of the source `labels`, whose `pending_indices` are not yet stored."""
        sample = np.r_[_sample_evenly(np.arange(len(labels))), _sample_evenly(pending_indices)]
        return cls(path, tuple(sorted(set(get_byte_digests(labels.digests[sample])))))

    def is_continued_by(self, path: str, digests: set[str], overlaps_gallery: bool) -> bool:
        """Return whether embedding another source in full also completes this one.

        Args:
            path: The other source's real path.
            digests: The byte digests of its images.
            overlaps_gallery: Whether the gallery already holds some of those images.
        """
        if not self.path:
            return overlaps_gallery
        if path == self.path:  # files may have been deleted, or the path reused for other images
            return not digests.isdisjoint(self.digests)
        return digests.issuperset(self.digests)


Markers = tuple[UnfinishedSource, ...]


def encode_markers(markers: Markers) -> str:
    """Return `markers` as JSON."""
    return json.dumps(list(map(asdict, markers)))


def decode_markers(text: str, is_unfinished: bool) -> Markers:
    """Return the markers in the JSON `text`, or for an empty `text` that of format 1's flag."""
    if not text:
        return (UnfinishedSource(),) if is_unfinished else ()
    try:
        return tuple(
            UnfinishedSource(str(marker["path"]), tuple(map(str, marker["digests"])))
            for marker in json.loads(text)
        )
    except (KeyError, TypeError, ValueError):
        raise UserError("the gallery's `unfinished_sources` is corrupt") from None


def describe_unfinished(path: str) -> str:
    """Return the cause and the fix for the marker with `path`, for a message."""
    return f"`embed` of {path or 'an unrecorded source'} is still running, or must be repeated"


def _sample_evenly(indices: np.ndarray) -> np.ndarray:
    """Return up to `_SAMPLE_SIZE` of `indices`, including the first and the last."""
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), _SAMPLE_SIZE), dtype=int)]
