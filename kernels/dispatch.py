"""Selects between an operation's Triton and PyTorch implementations."""

import os
from typing import Any

from torch import Tensor

# Passed to every launch. Unless FMA fusion is explicit, Triton warns that its default will change.
LAUNCH_OPTIONS: dict[str, Any] = {"enable_fp_fusion": True}


def should_use_triton(tensor: Tensor) -> bool:
    """Return whether `tensor` is on a CUDA device, or Triton's interpreter is enabled."""
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
