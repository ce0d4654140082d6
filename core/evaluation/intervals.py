"""Confidence intervals whose unit is the identity, since one identity's pairs are correlated."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from greyreid.core.evaluation.protocol import EvaluationProtocol

CONFIDENCE = 0.95

_RESAMPLE_COUNT = 200
# A resample's threshold is searched among this multiple of the allowed false accepts. If those
# exceed `_MAX_CANDIDATES`, the pairs are subsampled.
_CANDIDATE_FACTOR = 8
_MIN_CANDIDATES, _MAX_CANDIDATES = 10_000, 200_000


def compute_wilson_interval(fraction: float, identity_count: int) -> list[float]:
    """Return Wilson's [low, high] for `fraction`, with each identity as one observation.

    Unlike the normal approximation, it has a positive width at 0 and at 1.
    """
    weight = ndtri((1 + CONFIDENCE) / 2) ** 2 / identity_count
    margin = np.sqrt(weight * fraction * (1 - fraction) + weight**2 / 4)
    bounds = (fraction + weight / 2 + np.array([-margin, margin])) / (1 + weight)
    return bounds.clip(0, 1).tolist()


class ThresholdBootstrap:
    """A bootstrap over identities of the threshold for `far`, among `pair_count` impostor pairs.

    It retains only the most similar pairs. The gallery rows that `is_distractor` [G] marks are not
    resampled, unless a query has their identity.
    """

    def __init__(
        self, protocol: EvaluationProtocol, is_distractor: np.ndarray, far: float, pair_count: int
    ) -> None:
        self._protocol, self._rng = protocol, np.random.default_rng(0)
        query_labels, gallery_labels = protocol.query_labels, protocol.gallery_labels
        is_fixed = is_distractor & ~np.isin(gallery_labels, query_labels)
        is_fixed[protocol.junk_indices] = True
        self._resampled_labels = np.union1d(query_labels, gallery_labels[~is_fixed])
        self._label_count = 1 + max(query_labels.max(), gallery_labels.max())
        self.identity_count = len(self._resampled_labels)

        top_count = min(pair_count, max(int(_CANDIDATE_FACTOR * far * pair_count), _MIN_CANDIDATES))
        self._stride = -(-top_count // _MAX_CANDIDATES)
        self._capacity, self._far = top_count // self._stride, far / self._stride
        self._similarities = np.empty(0, np.float32)  # in descending order
        self._pair_indices = np.empty(0, np.int64)  # into the flattened matrix [Q, G]

    def add_block(self, queries: slice, block: Tensor) -> None:
        """Add the similarities `block` [queries, G], which is −∞ except at impostor pairs."""
        values, sampled_indices = block.flatten(), None
        if self._stride > 1:  # stratified sampling: one random pair per stride
            starts = np.arange(0, len(values) - self._stride + 1, self._stride)
            sampled_indices = starts + self._rng.integers(self._stride, size=len(starts))
            values = values[torch.from_numpy(sampled_indices)]
        top = values.topk(min(self._capacity, len(values)))
        indices = top.indices.cpu().numpy()
        if sampled_indices is not None:
            indices = sampled_indices[indices]
        similarities = np.concatenate([self._similarities, top.values.cpu().numpy()])
        indices = np.concatenate([self._pair_indices, queries.start * block.shape[1] + indices])
        order = np.argsort(-similarities)[: min(self._capacity, np.isfinite(similarities).sum())]
        self._similarities, self._pair_indices = similarities[order], indices[order]

    def compute_interval(self, threshold: float) -> list[float]:
        """Return [low, high] around `threshold`, the estimate from all pairs."""
        protocol = self._protocol
        query_indices, gallery_indices = np.divmod(self._pair_indices, len(protocol.gallery_labels))
        left_labels = protocol.query_labels[query_indices]
        right_labels = protocol.gallery_labels[gallery_indices]
        query_counts = np.bincount(protocol.query_labels, minlength=self._label_count)
        gallery_counts = np.bincount(
            np.delete(protocol.gallery_labels, protocol.junk_indices), minlength=self._label_count
        )
        thresholds = []
        for weights in self._draw_weights():
            pair_count = (weights @ query_counts) * (weights @ gallery_counts)
            impostor_count = pair_count - weights**2 @ (query_counts * gallery_counts)
            if impostor_count:
                accept_counts = np.cumsum(weights[left_labels] * weights[right_labels])
                rank = accept_counts.searchsorted(self._far * impostor_count, "right")
                thresholds.append(self._similarities.take(rank, mode="clip"))
        # Student's t interval, since a percentile cannot exceed the highest observed similarity.
        quantile = stdtrit(max(1, self.identity_count - 1), (1 + CONFIDENCE) / 2)
        margin = quantile * np.std(thresholds)
        return np.clip([threshold - margin, threshold + margin], -1, 1).tolist()

    def _draw_weights(self) -> Iterator[np.ndarray]:
        """Yield each label's multiplicity in each resample."""
        for _ in range(_RESAMPLE_COUNT):
            draws = self._rng.integers(self.identity_count, size=self.identity_count)
            weights = np.ones(self._label_count, np.int64)
            weights[self._resampled_labels] = np.bincount(draws, minlength=self.identity_count)
            yield weights
