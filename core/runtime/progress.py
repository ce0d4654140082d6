"""Progress bars on standard error, shown only on rank 0."""

import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

# tqdm's default lock is a semaphore, whose resource tracker warns when a rank is terminated.
tqdm.set_lock(threading.RLock())


def show_progress(
    items: Iterable[Any] | None, description: str, quiet: bool = False, **options: Any
) -> tqdm:
    """Return a tqdm bar over `items` that appears after one second, unless `quiet` is set."""
    refresh_seconds = 0.2 if sys.stderr.isatty() else 5
    defaults: dict[str, Any] = {"unit": " images", "delay": 1, "mininterval": refresh_seconds}
    return tqdm(items, description, disable=quiet or not is_first_rank(), **defaults | options)


def is_first_rank(on_node: bool = False) -> bool:
    """Return whether this is rank 0 of the job or, with `on_node`, of its node.

    It reads the launcher's environment, so it works before the process group is initialised.
    """
    variable, slurm_variable = (
        ("LOCAL_RANK", "SLURM_LOCALID") if on_node else ("RANK", "SLURM_PROCID")
    )
    under_srun = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
    return (
        os.environ.get(variable, os.environ.get(slurm_variable, "0") if under_srun else "0") == "0"
    )
