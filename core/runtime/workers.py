"""Ordered parallel maps on threads, and on processes for work that holds the GIL."""

import ctypes
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.progress import show_progress

_MIN_ITEMS_FOR_PROCESSES = 256


def get_local_cpu_count() -> int:
    """Return the node's available CPUs divided by its number of ranks, and at least 1."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # torchrun sets LOCAL_WORLD_SIZE, and deepspeed sets LOCAL_SIZE.
    local_rank_count = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
    return max(1, (cpu_count or 1) // int(local_rank_count or 1))


def map_in_processes(
    function: Callable[[Any], Any], items: Sequence[Any], description: str
) -> list[Any]:
    """Apply `function` to `items` in worker processes, with a progress bar named `description`.

    The workers are forked, so that scripts need no main guard. `function` must not use torch.
    """
    if len(items) < _MIN_ITEMS_FOR_PROCESSES or get_local_cpu_count() == 1:
        return list(show_progress(map(function, items), description, total=len(items)))
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    from multiprocessing import get_context

    pool = ProcessPoolExecutor(get_local_cpu_count(), get_context("fork"), _initialize_worker)
    try:
        chunk_size = min(1024, max(64, len(items) // (64 * get_local_cpu_count())))
        return list(
            show_progress(
                pool.map(function, items, chunksize=chunk_size), description, total=len(items)
            )
        )
    except BrokenProcessPool:
        raise UserError(
            f"a worker process was killed while {description}, perhaps for lack of memory; "
            "repeat the command"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads[T](
    function: Callable[[Any], T], items: Iterable[Any], threads: int, prefetch_depth: int
) -> Generator[T, None, None]:
    """Yield `function(item)` in order, computing up to `prefetch_depth` results in advance."""
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_depth:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def set_parent_death_signal() -> None:
    """Request SIGTERM for this process when its parent dies, even by SIGKILL."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1  # from prctl.h
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGTERM)


def _initialize_worker() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    set_parent_death_signal()
