"""Pairwise inner products at full precision, by the fastest implementation on each device."""

import torch
from torch import Tensor

_MIN_MULTIPLICATIONS_FOR_ONEDNN = 2**21
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def compute_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T` [M, N], for `left` [M, D] and `right` [N, D], without a gradient.

    The result has the inputs' precision, whatever the caller's autocast and TF32 settings.
    """
    is_large = left.numel() * len(right) >= _MIN_MULTIPLICATIONS_FOR_ONEDNN
    if _HAS_ONEDNN and is_large and left.is_cpu and left.dtype == torch.float32:
        # `matmul` calls MKL, which has half this throughput on non-Intel processors.
        left, right = left.detach().contiguous(), right.detach().contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    if left.is_cuda and left.dtype == torch.float32 and _is_tf32_enabled():
        # TF32's 10-bit mantissa would reorder a ranking.
        return (left.detach().double() @ right.detach().double().T).float()
    with torch.autocast(left.device.type, enabled=False):
        return left.detach() @ right.detach().T


def _is_tf32_enabled() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
