"""Checks of the GPU driver, compute capability and C compiler, before any work starts."""

import os
import re
import shutil
import sysconfig
from pathlib import Path

import torch

from greyreid.core.runtime.errors import UserError

_CPU_HINT = "To use the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string"
_DEVICE_DIRECTORY = Path("/dev")


def require_no_gpu_expected() -> None:
    """Raise `UserError` if the environment indicates a GPU. Call it when torch finds none."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in ("", "-1", "NoDevFiles"):  # Slurm sets NoDevFiles.
        return
    # The `deepspeed` launcher, which sets LOCAL_SIZE, also lists CPU ranks in that variable.
    if visible_devices and "LOCAL_SIZE" not in os.environ:
        evidence = f"CUDA_VISIBLE_DEVICES={visible_devices} asks for a GPU"
    elif os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        evidence = "Slurm allocated a GPU to this job"
    elif "SLURM_JOB_ID" not in os.environ and any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")):
        evidence = "this machine has a GPU"
    else:
        return
    cuda = torch.version.cuda
    fix = (
        f"torch finds none. Check that `nvidia-smi` lists it and shows CUDA {cuda.split('.')[0]} "
        "or later; if not, update the driver"
        if cuda
        else "this torch was built without CUDA. Install one that has it"
    )
    raise UserError(f"{evidence}, but {fix}. {_CPU_HINT}")


def require_usable_gpu(device: torch.device) -> None:
    """Raise `UserError` if torch does not support `device`, or Triton has no C compiler."""
    major, minor = torch.cuda.get_device_capability(device)
    supported_capabilities = map(int, re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list())))
    if 10 * major + minor < (min_capability := min(supported_capabilities, default=0)):
        raise UserError(
            f"the {torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and "
            f"this torch needs {min_capability / 10}. Install a torch built for CUDA 12.6. "
            f"{_CPU_HINT}"
        )
    # Triton builds a small C module to launch its kernels.
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not (any(map(shutil.which, compilers)) and headers.exists()):
        raise UserError(
            "on a GPU, Triton needs a C compiler and Python's headers. Install them, as with "
            f"`apt install gcc python3-dev`. {_CPU_HINT}"
        )
