"""The Market-1501 evaluation protocol: true matches, impostors and ignored gallery images."""

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.ground_truth import GroundTruth
from greyreid.core.data.table import JUNK, ImageTable
from greyreid.core.runtime.errors import UserError

# Float32 products of equal rows can differ by this much, so closer similarities count as a tie.
TIE_TOLERANCE = 1e-6


class EvaluationProtocol:
    """Classifies each pair of a `query` row and a `gallery` row.

    A pair of two identities is an impostor pair. A pair of one identity is a true match, unless
    `rule` excludes it, as it does within one camera. Excluded pairs and junk are ignored.
    """

    def __init__(self, query: ImageTable, gallery: ImageTable) -> None:
        for role, split in [("query", query), ("gallery", gallery)]:
            if not any(split.identities):
                raise UserError(f"the {role} has no identities, so it cannot be scored")
        self._matching = GroundTruth(query, gallery)
        self.rule = self._matching.rule
        self.junk_indices = np.flatnonzero(gallery.identities == JUNK)
        self.gallery_size = len(gallery) - len(self.junk_indices)
        self.query_labels, self.gallery_labels = self._matching.identity_codes  # integer identities
        # A query's identity occupies `_counts` entries of `_gallery_order`, from `_starts`.
        self._gallery_order = np.argsort(self.gallery_labels, kind="stable")
        sorted_labels = self.gallery_labels[self._gallery_order]
        self._starts = sorted_labels.searchsorted(self.query_labels, "left")
        ends = sorted_labels.searchsorted(self.query_labels, "right")
        has_identity = (query.identities != JUNK) & (query.identities != "")
        self._counts = np.where(has_identity, ends - self._starts, 0)

    def find_same_identity_pairs(self, queries: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for the P pairs of one of `queries` and a gallery row of the same identity: the
        query's index within `queries` [P], the gallery row [P], and whether it is a true match."""
        counts = self._counts[queries]
        rows = np.repeat(np.arange(len(counts)), counts)
        columns = self._gallery_order[self._starts[queries][rows] + concatenate_ranges(counts)]
        return rows, columns, self._matching.is_true_match(rows + (queries.start or 0), columns)

    def extract_matches(self, queries: slice, similarities: Tensor) -> tuple[np.ndarray, Tensor]:
        """Return each true match's index within `queries` [M] and its similarity [M].

        In `similarities` [queries, gallery], all but the impostor pairs are overwritten with −∞.
        """
        rows, columns, is_match = self.find_same_identity_pairs(queries)
        match_rows, match_columns = rows[is_match], columns[is_match]
        matches = similarities[torch.from_numpy(match_rows), torch.from_numpy(match_columns)]
        similarities[torch.from_numpy(rows), torch.from_numpy(columns)] = -torch.inf
        similarities[:, torch.from_numpy(self.junk_indices)] = -torch.inf
        return match_rows, matches


def concatenate_ranges(counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(count)` for each of `counts`."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
