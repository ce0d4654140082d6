"""Converts a method's batch specifications into batches on the device."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cached_property
from itertools import groupby, tee

import numpy as np
import torch

from greyreid.core.config.schema import Config
from greyreid.core.data.loading.pillow import Size
from greyreid.core.data.loading.source import (
    ImageSource,
    decode_batches,
    open_image_source,
    to_device,
)
from greyreid.core.data.sampler import BatchSpec
from greyreid.core.methods.method import Batch, Method
from greyreid.core.runtime import devices, ranks
from greyreid.kernels import make_views

# The step, its specification, and its row indices in `Method.image_table` if it has any.
_Request = tuple[int, BatchSpec, np.ndarray | None]


class BatchLoader:
    """Loads this rank's shard of each batch of `method`.

    One loader serves a run. It keeps its `ImageSource` across rounds, until the input size changes.
    """

    def __init__(self, method: Method) -> None:
        self._method, self._table = method, method.image_table
        self._dtype = get_compute_dtype(method.config, method.device)
        self._source: ImageSource | None = None
        index_by_name = {name: index for index, name in enumerate(method.camera_names)}
        self._camera_indices = np.fromiter(
            (index_by_name.get(name, -1) for name in self._table.cameras),
            np.int64,
            len(self._table),
        )

    def iter_batches(self, steps: range) -> Generator[Batch, None, None]:
        """Yield the batches of `steps`, which must lie in one round, since they are prefetched."""
        for size, same_size_steps in groupby(steps, self._method.get_input_size):
            requests = self._iter_requests(same_size_steps)
            for has_indices, group in groupby(requests, lambda request: request[2] is not None):
                yield from self._load_requests(group, size, has_indices)

    def _iter_requests(self, steps: Iterable[int]) -> Generator[_Request, None, None]:
        """After one specification without indices, all go by path: each switch stops a decoder."""
        has_indices = True
        for step in steps:
            spec = self._method.plan(step)
            indices = spec.get_indices(self._table) if has_indices else None
            has_indices = indices is not None
            yield step, spec, indices

    def _load_requests(
        self, requests: Iterable[_Request], size: Size, has_indices: bool
    ) -> Generator[Batch, None, None]:
        method, device = self._method, self._method.device
        requests, prefetched = tee(requests)
        if has_indices:
            shards = (ranks.share(indices) for *_, indices in prefetched if indices is not None)
            image_batches = self._get_source(size).iter_batches(shards)
        else:
            paths = (ranks.share(spec.paths).tolist() for _, spec, _ in prefetched)
            image_batches = decode_batches(paths, size, device, method.config.data.decoder)
        with closing(image_batches):
            for (step, spec, indices), images in zip(requests, image_batches, strict=True):
                augmentation = to_device(ranks.share(spec.augmentation), device)
                yield Batch(
                    make_views(images, method.network.palette, augmentation, self._dtype),
                    {name: to_device(values, device) for name, values in spec.labels.items()},
                    images,
                    augmentation,
                    step,
                    to_device(ranks.share(self._get_cameras(spec, indices)), device),
                )

    def _get_source(self, size: Size) -> ImageSource:
        if self._source is None or self._source.size != size:
            self._source = None  # frees its memory before the next source allocates
            device, decoder = self._method.device, self._method.config.data.decoder
            self._source = open_image_source(self._table.paths, size, device, decoder)
        return self._source

    def _get_cameras(self, spec: BatchSpec, indices: np.ndarray | None) -> np.ndarray:
        if indices is not None:
            return self._camera_indices[indices]
        return np.array([self._camera_by_path.get(path, -1) for path in spec.paths], np.int64)

    @cached_property
    def _camera_by_path(self) -> dict[str, int]:
        return dict(zip(self._table.paths, self._camera_indices.tolist(), strict=True))


def load_batches(method: Method, steps: range) -> Generator[Batch, None, None]:
    """Yield the batches of `method` for `steps` of one round, from a new `BatchLoader`."""
    yield from BatchLoader(method).iter_batches(steps)


def get_compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    """Return the dtype of the views, and thus of the backbones, for `train.precision`."""
    precision, has_bf16 = config.train.precision, devices.has_bf16(device)
    if device.type == "cpu" or precision == "fp32":
        return torch.bfloat16 if precision == "bf16" and has_bf16 else torch.float32
    if has_bf16 and precision != "fp16":
        return torch.bfloat16
    # Under ZeRO, a rank detects fp16 overflow only in its shard, so the loss scales would diverge.
    return torch.float32 if config.cluster.zero_stage else torch.float16
