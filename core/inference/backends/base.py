"""The interface between `Model` and a runtime: uint8 batches in, features out."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from greyreid.core.data.loading.pillow import Size

# On a CPU, a small batch keeps the activations in cache. A GPU needs a large one to be saturated.
_PIXELS_PER_BATCH = {"cpu": 2**19, "cuda": 2**23}


@dataclass(frozen=True)
class BatchPlan:
    """How a backend needs the images of one call to be batched and submitted."""

    batch_size: int  # the last batch may be smaller
    worker_count: int = 1  # the threads that call `embed_batch` concurrently
    stream_count: int = 1  # the batches that the runtime executes in parallel


class Backend(Protocol):
    """Computes one network's features. It reads no files, and threads may share it."""

    device: torch.device  # of its inputs and outputs
    precision: str  # "fp32", "bf16" or "fp16"

    def plan_batches(self, image_count: int) -> BatchPlan:
        """Return the fastest batching for a call on `image_count` images."""
        ...

    def embed_batch(self, images: Tensor, plan: BatchPlan) -> Tensor:
        """Return L2-normalised float32 features [N, D] of uint8 RGB `images` [N, H, W, 3].

        `plan` is a result of `plan_batches`, and N is at most `plan.batch_size`.
        """
        ...


def plan_serial_batches(size: Size, device: torch.device) -> BatchPlan:
    """Return the plan for a backend that uses all of `device` for each batch of `size` images."""
    return BatchPlan(max(1, _PIXELS_PER_BATCH[device.type] // math.prod(size)))
