"""Device selection, and the precision that a device computes in."""

import re
from contextlib import AbstractContextManager, nullcontext

import torch

from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.gpu_checks import require_no_gpu_expected, require_usable_gpu


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Validate and return the device `name`. The default is the GPU if there is one, or the CPU."""
    if not name and not torch.cuda.is_available():
        require_no_gpu_expected()
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9]\d?))?", name, re.ASCII):
        raise UserError(f"device={name!r} is not supported; use cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            require_no_gpu_expected()
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"there is no GPU {name}; use cpu")
        require_usable_gpu(device)
    return device


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 that is faster than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    # On Intel, bf16 vector instructions have half the throughput of fp32. Only AMX is faster.
    return bool(
        capabilities.get(
            "amx_bf16" if "Intel" in capabilities.get("cpu_name", "") else "avx512_bf16"
        )
    )


def autocast_to_input_dtype(images: torch.Tensor) -> AbstractContextManager[object]:
    """Return a context in which float32 layers compute in the dtype of `images`."""
    is_reduced_precision = images.dtype in (torch.bfloat16, torch.float16)
    if not (is_reduced_precision or torch.is_autocast_enabled(images.device.type)):
        return nullcontext()  # an autocast block is exported as a subgraph, which OpenVINO misreads
    return torch.autocast(
        images.device.type, images.dtype if is_reduced_precision else None, is_reduced_precision
    )
