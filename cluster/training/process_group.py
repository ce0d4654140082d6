"""Sets up `torch.distributed` under deepspeed, torchrun, srun or no launcher."""

import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from greyreid.cluster.exit_codes import LostRank
from greyreid.cluster.training.deepspeed_phase import destroy_process_group
from greyreid.core.runtime import ranks
from greyreid.core.runtime.devices import select_device
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.scoped import override_environment
from greyreid.core.runtime.workers import get_local_cpu_count

_MIN_STARTUP_TIMEOUT_SECONDS = 600
_FILE_VISIBILITY_TIMEOUT_SECONDS = 20  # network file systems cache directory listings


@contextmanager
def init_process_group(timeout: float) -> Iterator[torch.device]:
    """Join the launcher's process group, or create one of size 1, and yield this rank's device.

    `timeout` bounds each collective, in seconds, but is raised to allow for a slow start-up. On
    exit, all process state is restored, except that a launcher's group stays for later runs.
    """
    with ExitStack() as cleanup:
        cleanup.enter_context(override_environment())
        _export_slurm_ranks()
        device = _select_local_device()
        if on_gpu := device.type == "cuda":
            if torch.cuda.is_initialized():  # otherwise restoring it would initialise GPU 0
                cleanup.callback(torch.cuda.set_device, torch.cuda.current_device())
            torch.cuda.set_device(device)
            cleanup.callback(
                setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark
            )
            torch.backends.cudnn.benchmark = True
        cleanup.enter_context(
            torch.random.fork_rng([device] if on_gpu and torch.cuda.is_initialized() else [])
        )
        if not dist.is_initialized():
            # CPU tensors go through gloo, so that control messages do not synchronise the GPU.
            backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
            if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                cleanup.callback(setattr, sys, "excepthook", sys.excepthook)
                _init_single_process_group(backend)
                cleanup.callback(destroy_process_group)
            else:
                dist.init_process_group(
                    backend, timeout=timedelta(seconds=max(timeout, _MIN_STARTUP_TIMEOUT_SECONDS))
                )
        if ranks.get_world_size() > 1:
            if on_gpu:
                _require_distinct_gpus(device)
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(torch.get_num_threads(), get_local_cpu_count()))
        yield device


def _select_local_device() -> torch.device:
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if not torch.cuda.is_available():
        return select_device()
    if (gpu_count := torch.cuda.device_count()) == 1:  # as under `srun --gpus-per-task=1`
        local_rank = 0
    elif local_rank >= gpu_count:
        raise UserError(
            f"LOCAL_RANK={local_rank}, but this node has {gpu_count} GPUs; start one rank per GPU"
        )
    os.environ["LOCAL_RANK"] = str(local_rank)  # DeepSpeed uses it as the device index
    return select_device(f"cuda:{local_rank}")


def _require_distinct_gpus(device: torch.device) -> None:
    """Raise `UserError` if two ranks use one GPU of one host, which NCCL does not support."""
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    gpu_ids = ranks.all_gather_objects((host, str(torch.cuda.get_device_properties(device).uuid)))
    if len(set(gpu_ids)) < len(gpu_ids):
        raise UserError("several ranks use the same GPU; start one rank per GPU")


def _init_single_process_group(backend: str) -> None:
    """Bind to loopback: by default, gloo resolves the host name and listens on that network."""
    if sys.platform == "linux":
        if not psutil.net_if_stats()["lo"].isup:
            raise UserError("training needs the loopback interface; run `ip link set lo up`")
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def _export_slurm_ranks() -> None:
    """Translate the environment of an `srun` task into the variables that torch reads."""
    env = os.environ
    if "RANK" not in env and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        env["RANK"], env["LOCAL_RANK"] = env["SLURM_PROCID"], env["SLURM_LOCALID"]
        env["WORLD_SIZE"] = env["SLURM_STEP_NUM_TASKS"]
        env.setdefault("MASTER_PORT", str(20_000 + int(env["SLURM_JOB_ID"]) % 10_000))
        if env.get("SLURM_STEP_NUM_NODES") == "1":
            env.setdefault("MASTER_ADDR", "127.0.0.1")
        if "MASTER_ADDR" not in env:
            raise UserError("under srun, set MASTER_ADDR to the job's first node")


@contextmanager
def translate_distributed_errors() -> Iterator[None]:
    """Re-raise communication errors as `LostRank`."""
    try:
        yield
    except RuntimeError as error:
        if ranks.get_world_size() > 1 and (
            isinstance(error, dist.DistError) or "gloo" in str(error)
        ):
            raise LostRank(f"lost contact with another rank: {error}") from None
        raise


class AsyncStopFlag:
    """The logical OR of one flag per rank, reduced asynchronously on the CPU."""

    def __init__(self, is_set: bool) -> None:
        self._set_count = torch.tensor(int(is_set))
        self._work = None
        if ranks.get_world_size() > 1:
            self._work = dist.all_reduce(self._set_count, async_op=True)

    def wait_for_result(self) -> bool:
        if self._work:
            self._work.wait()
        return bool(self._set_count)


def require_shared_directory(directory: Path) -> None:
    """Raise `UserError` unless every rank sees a file that rank 0 creates in `directory`."""
    if ranks.get_world_size() == 1:
        return
    probe = directory / f".partial-probe-{ranks.all_gather_objects(uuid.uuid4().hex)[0]}"
    with ranks.fail_on_all_ranks():
        if ranks.get_rank() == 0:
            probe.touch()
    try:
        with ranks.fail_on_all_ranks():
            deadline = time.monotonic() + _FILE_VISIBILITY_TIMEOUT_SECONDS
            while probe not in directory.glob(".partial-probe-*"):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"rank {ranks.get_rank()} cannot see {directory}; use shared storage"
                    )
                time.sleep(0.2)
    finally:
        probe.unlink(missing_ok=True)
