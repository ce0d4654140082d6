"""The features of a site's tracks, reduced to what linking and fitting need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from greyreid.core.runtime.progress import show_progress

_CHUNK_SIZE = 4096  # images
_MAX_RESIDUALS = 32_768


@dataclass(frozen=True)
class TrackFeatures:
    """The mean of each track's normalised image features, and a sample of their residuals."""

    means: Tensor  # [T, D]
    image_counts: Tensor  # [T]
    residuals: Tensor  # [R, D]; `from_paths` samples at most `_MAX_RESIDUALS`

    @classmethod
    def from_images(cls, features: Tensor, track_indices: Tensor) -> Self:
        """Reduce image `features` [N, D]. Their `track_indices` [N] have no gaps."""
        means = compute_group_means(features, track_indices)
        return cls(means, track_indices.bincount(), features - means[track_indices])

    @classmethod
    def from_paths(
        cls, embed: Callable[[np.ndarray], np.ndarray], paths: np.ndarray, track_indices: np.ndarray
    ) -> Self:
        """Embed `paths` [N] in chunks of complete tracks. `track_indices` [N] are sorted."""
        starts = np.unique(track_indices.searchsorted(track_indices[::_CHUNK_SIZE]))
        # A fixed stride could alias to the same position in every track.
        ranks = torch.from_numpy(np.random.default_rng(0).permutation(len(paths)))
        is_sampled = ranks < _MAX_RESIDUALS
        image_counts, residuals = torch.from_numpy(np.bincount(track_indices)), []
        with show_progress(None, "embedding", total=len(paths), leave=False) as bar:
            for start, end in zip(starts, [*starts[1:], len(paths)], strict=True):
                indices = torch.from_numpy(track_indices[start:end])
                features = torch.from_numpy(embed(paths[start:end]))
                chunk = cls.from_images(features, indices - indices[0])
                if start == 0:
                    means = features.new_empty(len(image_counts), features.shape[1])
                means[indices[0] : indices[-1] + 1] = chunk.means
                residuals.append(chunk.residuals[is_sampled[start:end]])
                bar.update(end - start)
        return cls(means, image_counts, torch.cat(residuals))

    @property
    def intraclass_correlation(self) -> float:
        """The fraction of the images' variance that lies between tracks, from one-way ANOVA.

        It is NaN unless there are two tracks, and one that has several images.
        """
        counts = self.image_counts.double()
        image_count, track_count = counts.sum(), len(counts)
        within = self.residuals.square().sum(1).mean() * image_count / (image_count - track_count)
        offsets = self.means - (counts / image_count).float() @ self.means
        between = counts @ offsets.square().sum(1).double() / (track_count - 1)
        track_length = (image_count - counts.square().sum() / image_count) / (track_count - 1)
        return float((between - within) / (between + (track_length - 1) * within))


def compute_group_means(values: Tensor, groups: Tensor) -> Tensor:
    """Return each group's mean [G, D] of `values` [N, D]. `groups` [N] have no gaps."""
    counts = groups.bincount()
    sums = values.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, values)
    return sums / counts[:, None]
