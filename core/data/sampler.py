"""Batch composition and augmentation parameters, as pure functions of the seed and the step."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np

from greyreid.core.config.schema import AugmentConfig, BatchConfig
from greyreid.core.data.check import format_identity_shortage
from greyreid.core.data.ground_truth import get_exclusion_groups
from greyreid.core.data.loading.pillow import Size
from greyreid.core.data.table import ImageTable, encode_labels, group_rows_by_code
from greyreid.core.runtime.errors import UserError
from greyreid.kernels.transform import GAIN_STEP

_ERASE_ATTEMPTS = 16


@dataclass(frozen=True)
class BatchSpec:
    """The specification of one global batch of N images.

    Build it with `from_indices` where the images are rows of the training table, so that an
    `ImageSource` can serve them. One that is built from `paths` may name any files, and these are
    decoded on every use.

    Attributes:
        paths: The image files [N].
        augmentation: int32 [N, 11], from `sample_augmentation`.
        labels: The arrays that the method's losses need, by name.
    """

    paths: np.ndarray
    augmentation: np.ndarray
    labels: dict[str, np.ndarray]
    _indices: np.ndarray | None = field(default=None, repr=False, kw_only=True)

    @classmethod
    def from_indices(
        cls,
        table: ImageTable,
        indices: np.ndarray,
        augmentation: np.ndarray,
        labels: dict[str, np.ndarray],
    ) -> Self:
        """Specify the rows `indices` [N] of `table`: a method's `train` or `image_table`."""
        return cls(table.paths[indices], augmentation, labels, _indices=indices)

    def get_indices(self, table: ImageTable) -> np.ndarray | None:
        """Return the images' row indices [N] in `table`, or None if only `paths` identifies them.

        The indices are checked against `paths`, since an override of `Method.plan` may edit those.
        """
        indices = self._indices
        if indices is None or indices.min() < 0 or indices.max() >= len(table):
            return None
        return indices if np.array_equal(table.paths[indices], self.paths) else None


class PKSampler:
    """Samples P identities with K images each. Several datasets get equal parts of the P.

    Each epoch visits a dataset's identities in a new order. Across epochs, an identity's images
    are drawn without replacement, so that even a short run sees most of them.

    Attributes:
        identities: Each row's label [N], renumbered from 0 without gaps; -1 for excluded rows.
        rows: For each label, its row indices.
    """

    def __init__(
        self, split: ImageTable, batch: BatchConfig, seed: int, labels: np.ndarray | None = None
    ) -> None:
        """`labels` [N] replace the identities of `split`. A negative label excludes its row."""
        labels = assign_default_labels(split) if labels is None else labels
        included_rows = np.flatnonzero(labels >= 0)
        self.identities = np.full(len(split), -1)
        unique_labels, self.identities[included_rows] = np.unique(
            labels[included_rows], return_inverse=True
        )
        if message := format_identity_shortage(len(unique_labels), batch.identities):
            raise UserError(message)
        self.rows = [
            included_rows[rows] for rows in group_rows_by_code(self.identities[included_rows])
        ]
        sources = split.sources[[rows[0] for rows in self.rows]]
        self._source_identities = [np.flatnonzero(sources == s) for s in dict.fromkeys(sources)]
        self._source_quotas = _divide_evenly(
            batch.identities, list(map(len, self._source_identities))
        )
        self.batch, self.seed = batch, seed
        if batch.across_cameras:
            self._camera_groups = np.empty(len(split), int)
            for rows in group_rows_by_code(encode_labels(split.sources)[0]):
                self._camera_groups[rows] = get_exclusion_groups(split[rows])[1][0]

    def __call__(self, step: int) -> np.ndarray:
        """Return the row indices [P, K] of the batch at `step`."""
        instance_groups = []
        for identities, quota in zip(self._source_identities, self._source_quotas, strict=True):
            epoch, batch_index = divmod(step, len(identities) // quota)
            order = _get_epoch_permutation(len(identities), self.seed, epoch)
            for identity in identities[order[batch_index * quota :][:quota]]:
                instance_groups.append(self._sample_instances(identity, epoch))
        return np.stack(instance_groups)

    def _sample_instances(self, identity: int, epoch: int) -> np.ndarray:
        """Return the K row indices of `identity` in `epoch`."""
        rows, k = self.rows[identity], self.batch.instances
        group_count = -(-len(rows) // k)
        shuffle_index, group_index = divmod(epoch, group_count)
        rng = np.random.default_rng([self.seed, 1, identity, shuffle_index])
        order = rng.permutation(rows)
        if not self.batch.across_cameras:
            return order.take(range(group_index * k, (group_index + 1) * k), mode="wrap")
        # After sorting by camera, evenly spaced rows come from different cameras.
        cameras, codes = np.unique(self._camera_groups[order], return_inverse=True)
        order = order[rng.permutation(len(cameras))[codes].argsort(kind="stable")]
        offset = rng.permutation(group_count)[group_index]
        return order.take(offset + np.arange(k) * len(rows) // k, mode="wrap")


def assign_default_labels(split: ImageTable) -> np.ndarray:
    """Return an integer label [N] per row: by identity, else by track, else one per image."""
    if all(split.identities):
        return encode_labels(split.identities)[0]
    # Row numbers, unlike paths, keep their sort order when the data is moved.
    row_keys = np.array([f"\n{row:09}" for row in range(len(split))], object)
    fallback_keys = np.where(split.tracks != "", split.cameras + "\n" + split.tracks, row_keys)
    return encode_labels(np.where(split.identities != "", split.identities, "\n" + fallback_keys))[
        0
    ]


def _divide_evenly(total: int, limits: list[int]) -> list[int]:
    """Divide `total` as evenly as `limits` allow. The remainder goes to the largest limits."""
    if total < len(limits):
        raise UserError(
            f"batch.identities={total} must be at least the number of datasets, {len(limits)}"
        )
    quotas = [0] * len(limits)
    for assigned_count, index in enumerate(np.argsort(limits, kind="stable")):
        quotas[index] = min(limits[index], (total - sum(quotas)) // (len(limits) - assigned_count))
    return quotas


@lru_cache(maxsize=16)
def _get_epoch_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


def make_step_generator(seed: int, step: int) -> np.random.Generator:
    """Return the random generator for the augmentation of `step`."""
    return np.random.default_rng([seed, 2, step])


def sample_augmentation(
    rng: np.random.Generator, count: int, size: Size, config: AugmentConfig
) -> np.ndarray:
    """Sample the augmentation parameters of `count` images of `size`, for `make_views`.

    Returns:
        int32 [count, 11]: the flip flag, two shifts, the erased box (top, bottom, left, right),
        the greyscale flag, and three channel gains in multiples of `GAIN_STEP`.
    """
    max_shift = round(config.shift * size[1])
    shifts = rng.integers(-max_shift, max_shift, (2, count), endpoint=True)

    # Random erasing (Zhong et al. 2017): 2 to 40% of the area, at an aspect ratio of 0.3 to 3.3.
    # The first candidate box that fits inside the image is used.
    area = rng.uniform(0.02, 0.4, (count, _ERASE_ATTEMPTS)) * size[0] * size[1]
    aspect = np.exp(rng.uniform(np.log(0.3), -np.log(0.3), (count, _ERASE_ATTEMPTS)))
    candidates = np.sqrt([area * aspect, area / aspect]).round().astype(int)
    limits = np.array(size)[:, None]
    fit_mask = (candidates[0] < size[0]) & (candidates[1] < size[1])
    erase_mask = fit_mask.any(1) & (rng.random(count) < config.erase)
    box = np.where(erase_mask, candidates[:, np.arange(count), fit_mask.argmax(1)], 0)
    height, width = box
    top, left = rng.integers(limits - box, endpoint=True)

    flip, grey = rng.random(count) < config.flip, rng.random(count) < config.grey
    # Cameras differ more in brightness than in tint, and a strong tint changes clothing colours.
    brightness, tint = np.split(rng.uniform(-config.jitter, config.jitter, (4, count)), [1])
    gains = (((1 + brightness) * (1 + tint / 3) - 1) / GAIN_STEP).round()
    columns = [flip, *shifts, top, top + height, left, left + width, grey, *gains]
    return np.stack(columns, axis=1).astype(np.int32)
