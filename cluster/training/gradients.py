"""Averages gradients over ranks in a few flat buckets, overlapped with the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from greyreid.core.models.backbones.backbone import find_backbones
from greyreid.core.runtime import ranks

# The fraction of a backbone's parameters in its first bucket. A ResNet's last stage holds about
# this many, and its gradients are ready first.
_FIRST_BUCKET_FRACTION = 0.6
_ALIGNMENT = 64  # elements


class GradientReducer:
    """All-reduces the gradients of `module`, whose weights must be unsharded (ZeRO stage 0)."""

    def __init__(self, module: nn.Module) -> None:
        self._buckets = [_Bucket(weights) for weights in _group_weights(module) if weights]
        self._work_handles: list[Any] = []
        self._is_active = False  # the hooks also fire for other phases that train these weights
        for bucket in self._buckets:
            for weight in bucket.weights:
                weight.register_post_accumulate_grad_hook(partial(self._mark_ready, bucket))

    @contextmanager
    def average_gradients(self) -> Iterator[None]:
        """Wrap one backward pass. On exit, each weight's `grad` is the mean over ranks."""
        for bucket in self._buckets:
            bucket.pending_count = len(bucket.weights)
        self._is_active = True
        try:
            yield
        finally:
            self._is_active = False
        for bucket in self._buckets:
            if bucket.pending_count:  # the loss did not depend on all of its weights
                bucket.pack_gradients()
        self._launch_ready_buckets()
        for handle in self._work_handles:
            handle.wait()
        self._work_handles.clear()

    def _mark_ready(self, bucket: "_Bucket", _: Tensor) -> None:
        if not self._is_active:
            return
        bucket.pending_count -= 1
        if not bucket.pending_count:
            bucket.pack_gradients()
            self._launch_ready_buckets()

    def _launch_ready_buckets(self) -> None:
        """Launch in bucket order, since collectives must have the same order on all ranks."""
        for bucket in self._buckets[len(self._work_handles) :]:
            if bucket.pending_count:
                return
            with torch.cuda.stream(bucket.stream):
                self._work_handles.append(dist.all_reduce(bucket.flat_gradients, async_op=True))


class _Bucket:
    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, self.pending_count = weights, len(weights)
        *offsets, size = accumulate(
            (w.numel() + -w.numel() % _ALIGNMENT for w in weights), initial=0
        )
        self.flat_gradients = weights[0].new_zeros(size)
        self.stream: torch.cuda.Stream | None = None
        self._views = [
            self.flat_gradients.as_strided(weight.shape, weight.stride(), offset)
            for weight, offset in zip(weights, offsets, strict=True)
        ]

    def pack_gradients(self) -> None:
        """Move the gradients into `flat_gradients`, divided by the world size."""
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.weights]
        torch._foreach_copy_(self._views, gradients)
        self.flat_gradients /= ranks.get_world_size()
        for weight, view in zip(self.weights, self._views, strict=True):
            weight.grad = view
        self.pending_count = 0
        self.stream = torch.cuda.current_stream() if self.flat_gradients.is_cuda else None


def _group_weights(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield the buckets in backward order: the heads, then two for each backbone.

    No bucket spans two backbones, since these may run on different CUDA streams.
    """
    backbones = find_backbones(module)
    backbone_weights = {weight for backbone in backbones for weight in backbone.parameters()}
    yield [w for w in module.parameters() if w.requires_grad and w not in backbone_weights]
    for backbone in reversed(backbones):
        weights: list[Tensor] = [w for w in backbone.parameters() if w.requires_grad]
        weights.reverse()
        totals = list(accumulate(weight.numel() for weight in weights))
        split_index = sum(total <= _FIRST_BUCKET_FRACTION * totals[-1] for total in totals)
        yield weights[:split_index]
        yield weights[split_index:]
