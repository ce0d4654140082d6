"""Times several implementations of one task, interleaved so that noise affects all equally."""

import ctypes
import gc
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import psutil
import torch

from greyreid.core.runtime.devices import select_device
from greyreid.kernels.products import compute_inner_products

Workload = Callable[[], Any]
Result = dict[str, Any]

DEVICE = select_device()
ON_GPU = DEVICE.type == "cuda"
GREYREID = "greyreid"

_MIN_SAMPLE_SECONDS = 0.05  # A faster call is repeated within each sample.


def compare_implementations(
    case: str,
    implementations: dict[str, Workload],
    outputs_agree: Callable[[Any, Any], bool] | None,
    rounds: int = 5,
    flops: float = 0,
    bytes_moved: float = 0,
) -> Result:
    """Check that `implementations` agree, time them, and return the result for `case`.

    Args:
        case: The case's name in the results.
        implementations: Callables by name. The first is greyreid's, named `GREYREID`.
        outputs_agree: Compares greyreid's output with another's. None skips the check.
        rounds: Samples per implementation. With 0, the first call's duration is reported.
        flops: Floating-point operations per call, for a compute-bound task.
        bytes_moved: Bytes read and written per call, for a memory-bound task.
    """
    outputs, first_durations, peak_bytes = {}, {}, {}
    for name, function in implementations.items():
        with PeakMemory() as memory:
            start = time.perf_counter()
            outputs[name] = function()
            _synchronize_device()
            first_durations[name] = time.perf_counter() - start
        peak_bytes[name] = memory.bytes
        if outputs_agree and not outputs_agree(outputs[GREYREID], outputs[name]):
            raise AssertionError(f"{case}: the output of {name} differs from that of {GREYREID}")
    del outputs
    repeat_counts = {
        name: 1
        if first_durations[name] > 1
        else max(1, int(_MIN_SAMPLE_SECONDS / measure_seconds(function)))
        for name, function in implementations.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(rounds):
        for name, function in implementations.items():
            samples[name].append(measure_seconds(function, repeat_counts[name]))
    measurements = {
        name: summarize_samples(samples[name] or [first_durations[name]])
        | {"peak_bytes": peak_bytes[name]}
        for name in implementations
    }
    return build_result(case, measurements, flops, bytes_moved)


def run_in_subprocess(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in a new process, so that greyreid's allocator tuning helps no baseline."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _enable_fork) as pool:
        return pool.submit(function, *arguments).result()


def build_result(
    case: str,
    measurements: dict[str, Result],
    flops: float = 0,
    bytes_moved: float = 0,
    **metadata: Any,
) -> Result:
    """Return the stored form of `measurements`, with each baseline's time relative to greyreid's.

    `share_of_limit` is the fraction of the device's measured peak rate that greyreid reaches.
    """
    median = measurements[GREYREID]["median"]
    ratios = {
        name: measurement["median"] / median
        for name, measurement in measurements.items()
        if name != GREYREID
    }
    utilization = None
    if flops:
        utilization = flops / _measure_peak_flops() / median
    elif bytes_moved:
        utilization = bytes_moved / _measure_copy_bandwidth() / median
    return {
        "case": case,
        "sides": measurements,
        "ratios": ratios,
        "share_of_limit": utilization,
        **metadata,
    }


def summarize_samples(samples: list[float]) -> Result:
    """Return the median, minimum, maximum and count of `samples`, under their stored keys."""
    return {
        "median": statistics.median(samples),
        "least": min(samples),
        "most": max(samples),
        "samples": len(samples),
    }


def measure_seconds(function: Workload, repeat_count: int = 1) -> float:
    """Return the mean duration of `repeat_count` calls of `function`, device work included."""
    _synchronize_device()
    start = time.perf_counter()
    for _ in range(repeat_count):
        function()
    _synchronize_device()
    return (time.perf_counter() - start) / repeat_count


class PeakMemory:
    """Measures the peak memory that a block adds: GPU memory if it uses any, otherwise resident."""

    bytes: int  # set on exit

    def __enter__(self) -> "PeakMemory":
        gc.collect()
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            malloc_trim(0)
        self._process, self._stop_event = psutil.Process(), threading.Event()
        self._initial_bytes = self._peak_bytes = self._get_resident_bytes()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
            self._initial_gpu_bytes = torch.cuda.memory_allocated()
        self._polling_thread = threading.Thread(target=self._poll_memory)
        self._polling_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._polling_thread.join()
        gpu_bytes = torch.cuda.max_memory_allocated() - self._initial_gpu_bytes if ON_GPU else 0
        self.bytes = gpu_bytes or self._peak_bytes - self._initial_bytes

    def _get_resident_bytes(self) -> int:
        """Return this process's resident memory, plus the unshared pages of its children."""
        total = self._process.memory_info().rss
        for child in self._process.children():
            with suppress(psutil.Error):
                total += child.memory_full_info().uss
        return total

    def _poll_memory(self) -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = self._stop_event.wait(0.01)
            self._peak_bytes = max(self._peak_bytes, self._get_resident_bytes())


@cache
def _measure_peak_flops() -> float:
    """Return the FLOP/s of a large matrix product: in fp32 on a CPU, and in bf16 on a GPU."""
    size, dtype = (8192, torch.bfloat16) if ON_GPU else (2048, torch.float32)
    matrix = torch.randn(size, size, device=DEVICE, dtype=dtype)
    return (
        2
        * size**3
        / min(measure_seconds(lambda: compute_inner_products(matrix, matrix)) for _ in range(10))
    )


@cache
def _measure_copy_bandwidth() -> float:
    """Return the bytes read plus the bytes written per second, for a large copy."""
    source, target = torch.zeros(2, 2**28, dtype=torch.uint8, device=DEVICE)
    return 2**29 / min(measure_seconds(lambda: target.copy_(source)) for _ in range(10))


def _enable_fork() -> None:
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers


def _synchronize_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()
