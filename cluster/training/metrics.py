"""Accumulates losses on the device between logging steps, and measures throughput."""

import math
import time
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from greyreid.cluster.exit_codes import Diverged
from greyreid.core.methods.method import select_losses
from greyreid.core.runtime import ranks


class MetricsAccumulator:
    """Collects each step's losses without synchronising the device."""

    def __init__(self, global_batch_size: int) -> None:
        self._global_batch_size = global_batch_size
        self._pending: list[tuple[int, list[str], Tensor]] = []  # (step, loss names, values)
        self.reset_timer()

    def reset_timer(self) -> None:
        self._start_time, self._data_wait_seconds = time.perf_counter(), 0.0

    def time_batches[T](self, batches: Iterable[T]) -> Iterator[T]:
        """Yield `batches`, and add the time spent waiting for each to `data_wait`."""
        request_time = time.perf_counter()
        for batch in batches:
            self._data_wait_seconds += time.perf_counter() - request_time
            yield batch
            request_time = time.perf_counter()

    def add_losses(self, step: int, loss_dict: dict[str, Tensor]) -> None:
        if loss_dict:
            self._pending.append((step, list(loss_dict), torch.stack(list(loss_dict.values()))))

    def flush_metrics(self) -> dict[str, float]:
        """Return the latest losses, averaged over ranks, and the throughput since `reset_timer`.

        This synchronises the device, and raises `Diverged` if any pending loss is not finite.
        """
        if not self._pending:
            return {}
        pending, self._pending = self._pending, []
        all_values = torch.cat([values for *_, values in pending]).float()
        all_values = ranks.all_reduce_sum(all_values).cpu() / ranks.get_world_size()
        elapsed_seconds = time.perf_counter() - self._start_time
        step_values = all_values.split([len(names) for _, names, _ in pending])
        # Only the first non-finite step identifies the cause: after it, every loss is NaN.
        for (step, names, _), values in zip(pending, step_values, strict=True):
            loss_dict = dict(zip(names, values.tolist(), strict=True))
            if failures := [f"{n} is {v}" for n, v in loss_dict.items() if not math.isfinite(v)]:
                raise _make_divergence_error(f"at step {step}, {', '.join(failures)}")
        return {
            "loss": sum(select_losses(loss_dict)),
            **loss_dict,
            "images_per_second": len(pending) * self._global_batch_size / elapsed_seconds,
            "data_wait": self._data_wait_seconds / elapsed_seconds,
        }


def require_finite(tensors: dict[str, Tensor], step: int) -> None:
    """Raise `Diverged` if any of `tensors`, taken after `step`, holds NaN or infinity."""
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise _make_divergence_error(f"after step {step}, {name} is not finite")


def _make_divergence_error(detail: str) -> Diverged:
    return Diverged(
        f"training diverged: {detail}. This state was not checkpointed; try a lower optimizer.lr"
    )
