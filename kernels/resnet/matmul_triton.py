"""A Triton matrix product with a fused epilogue: bias, residual, ReLU or its gradient mask."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from greyreid.kernels.dispatch import LAUNCH_OPTIONS
from greyreid.kernels.resnet.norm_triton import apply_relu


@triton.jit
def fused_matmul_kernel(
    left: tl.tensor,  # [M, K]
    right: tl.tensor,  # [K, N], with RIGHT_STRIDES
    bias: tl.tensor,  # [N] or None
    residual: tl.tensor,  # [M, N] or None
    gate: tl.tensor,  # [M, N] or None
    out: tl.tensor,  # [M, N]
    column_sums: tl.tensor,  # out [row blocks, N], or None
    row_count: tl.int32,
    K: tl.constexpr,
    N: tl.constexpr,
    RIGHT_STRIDES: tl.constexpr,
    RELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Consecutive programs use the same rows, so `left` is read from global memory only once.
    row_block, column_block = (
        tl.program_id(0) // tl.cdiv(N, BLOCK_N),
        tl.program_id(0) % tl.cdiv(N, BLOCK_N),
    )
    rows = (row_block * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    columns = column_block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        left_k, right_k = (
            start + tl.arange(0, BLOCK_K)[None, :],
            start + tl.arange(0, BLOCK_K)[:, None],
        )
        a = tl.load(left + rows * K + left_k, mask=(rows < row_count) & (left_k < K), other=0)
        right_pointers = right + right_k * RIGHT_STRIDES[0] + columns * RIGHT_STRIDES[1]
        b = tl.load(right_pointers, mask=(right_k < K) & (columns < N), other=0)
        accumulator = tl.dot(a, b, accumulator, input_precision="tf32x3")

    offsets, in_bounds = rows * N + columns, (rows < row_count) & (columns < N)
    if bias is not None:
        accumulator += tl.load(bias + columns, mask=columns < N)
    result = accumulator.to(out.dtype.element_ty)
    if residual is not None:
        result += tl.load(residual + offsets, mask=in_bounds, other=0)
    if RELU:
        result = apply_relu(result)
    if gate is not None:
        result = tl.where(tl.load(gate + offsets, mask=in_bounds, other=0) > 0, result, 0)
        block_sums = tl.sum(result.to(tl.float32), axis=0)[None, :]
        tl.store(column_sums + row_block * N + columns, block_sums, mask=columns < N)
    tl.store(out + offsets, result, mask=in_bounds)


def _get_config(left: Tensor) -> dict[str, Any]:
    if left.dtype == torch.float32:
        return {
            "BLOCK_M": 64,
            "BLOCK_N": 32,
            "BLOCK_K": 32,
            "num_warps": 4,
            "num_stages": 3,
        } | LAUNCH_OPTIONS
    return {
        "BLOCK_M": 128,
        "BLOCK_N": 128,
        "BLOCK_K": 64,
        "num_warps": 8,
        "num_stages": 3,
    } | LAUNCH_OPTIONS


def compute_fused_matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    with_relu: bool = False,
) -> Tensor:
    """Return `left @ right + bias + residual` [M, N], followed by ReLU if `with_relu`."""
    return _launch_fused_matmul(left, right, bias, residual, None, None, with_relu)


def compute_gated_matmul(
    left: Tensor, right: Tensor, residual: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `left @ right + residual` [M, N], zeroed where `gate` ≤ 0, and its column sums [N]."""
    row_blocks = triton.cdiv(len(left), _get_config(left)["BLOCK_M"])
    column_sums = left.new_empty(row_blocks, right.shape[1], dtype=torch.float32)
    out = _launch_fused_matmul(left, right, None, residual, gate, column_sums, with_relu=False)
    return out, column_sums.sum(0)


def _launch_fused_matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    column_sums: Tensor | None,
    with_relu: bool,
) -> Tensor:
    (row_count, k), n, config = left.shape, right.shape[1], _get_config(left)
    out = left.new_empty(row_count, n)
    grid = (triton.cdiv(row_count, config["BLOCK_M"]) * triton.cdiv(n, config["BLOCK_N"]),)
    fused_matmul_kernel[grid](
        left,
        right,
        bias,
        residual,
        gate,
        out,
        column_sums,
        row_count,
        k,
        n,
        right.stride(),
        with_relu,
        **config,
    )
    return out
