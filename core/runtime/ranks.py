"""Sharding and collectives over the ranks of a job. With one rank, none of them communicates.

Rank r of W holds the samples r, r + W, r + 2W, …, so every rank sees a mix of identities.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from greyreid.core.runtime.errors import UserError


def get_rank() -> int:
    """Return the index of this process in the job, or 0 outside a job."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes in the job, or 1 outside a job."""
    return dist.get_world_size() if dist.is_initialized() else 1


def share[Rows: (Tensor, np.ndarray)](rows: Rows) -> Rows:
    """Select this rank's shard of a global batch.

    Args:
        rows: A tensor or array [N, ...].

    Returns:
        The rows r, r + W, r + 2W, … for rank r of W.
    """
    return rows[get_rank() :: get_world_size()]


def gather(rows: Tensor) -> Tensor:
    """Assemble the global batch from every rank's shard, in the original order.

    Args:
        rows: This rank's shard [N / W, ...], for W ranks.

    Returns:
        The global batch [N, ...]. Its gradient is summed over the ranks.
    """
    return rows if get_world_size() == 1 else _Gather.apply(rows)


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum the contiguous tensor `values` over the ranks in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values


def all_gather_objects[T](value: T) -> list[T]:
    """Return every rank's picklable `value`, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def fail_on_all_ranks() -> Iterator[None]:
    """If any rank raises `UserError` in the block, raise it on all ranks.

    The block must contain no collective operation.
    """
    local_error = None
    try:
        yield
    except UserError as error:
        local_error = error
    if first_error := next(filter(None, all_gather_objects(local_error)), None):
        raise local_error or first_error


def gather_shards(rows: np.ndarray) -> np.ndarray:
    """Invert `share` for the array `rows`. Shards may differ in length."""
    shards = all_gather_objects(rows)
    if len(shards) == 1:
        return rows
    global_rows = np.empty((sum(map(len, shards)), *rows.shape[1:]), rows.dtype)
    for shard_index, shard in enumerate(shards):
        global_rows[shard_index :: len(shards)] = shard
    return global_rows


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        shards = rows.new_empty(get_world_size(), *rows.shape)
        dist.all_gather_into_tensor(shards.flatten(0, 1), rows.contiguous())
        return shards.transpose(0, 1).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return share(all_reduce_sum(grad_output.clone(memory_format=torch.contiguous_format)))
