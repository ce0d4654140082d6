"""Triton kernels of training-mode BatchNorm followed by ReLU, on activations [M, C].

`stats` is float32 [4, C]: the fused scale, the fused shift, the mean and 1/σ.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from greyreid.kernels.dispatch import LAUNCH_OPTIONS

_CONFIG = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "num_warps": 8} | LAUNCH_OPTIONS
_MAX_PARTIAL_SUMS = 512  # enough programs to fill a GPU, and few enough for one program to reduce
_STATS_BLOCK_CHANNELS = 8


@triton.jit
def _locate_tile(
    block: tl.tensor,
    row_count: tl.int32,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the bounds mask of row block `block` in this program's columns."""
    rows = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    return rows.to(tl.int64) * C + columns, (rows < row_count) & (columns < C)


@triton.jit
def _load_channel_row(
    table: tl.tensor, row: tl.constexpr, C: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    return tl.load(table + row * C + columns, mask=columns < C, other=0)


@triton.jit
def apply_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)  # unlike `maximum`, this propagates NaN


@triton.jit
def update_running_stats(
    running: tl.tuple,
    channels: tl.tensor,
    in_bounds: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    row_count: tl.int32,
    MOMENTUM: tl.constexpr,
) -> None:
    """Update BatchNorm's running mean, running variance and batch counter."""
    previous = tl.load(running[0] + channels, mask=in_bounds)
    tl.store(running[0] + channels, previous + MOMENTUM * (mean - previous), mask=in_bounds)
    previous = tl.load(running[1] + channels, mask=in_bounds)
    unbiased = variance + variance / tl.maximum(row_count - 1, 1)
    tl.store(running[1] + channels, previous + MOMENTUM * (unbiased - previous), mask=in_bounds)
    if tl.program_id(0) == 0:
        tl.atomic_add(running[2], 1, sem="relaxed")


@triton.jit
def partial_sums_kernel(
    x: tl.tensor,  # [M, C]
    grad_output: tl.tensor,  # [M, C] or None
    stats: tl.tensor,  # [4, C] or None
    sums: tl.tensor,  # out [programs, 2, C]
    row_count: tl.int32,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    first_sum = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    second_sum = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    if grad_output is not None:
        scale, shift = (
            _load_channel_row(stats, 0, C, BLOCK_COLUMNS),
            _load_channel_row(stats, 1, C, BLOCK_COLUMNS),
        )
        mean = _load_channel_row(stats, 2, C, BLOCK_COLUMNS)
    for block in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        offsets, in_bounds = _locate_tile(block, row_count, C, BLOCK_ROWS, BLOCK_COLUMNS)
        values = tl.load(x + offsets, mask=in_bounds, other=0).to(tl.float32)
        term = values
        if grad_output is not None:
            term = tl.load(grad_output + offsets, mask=in_bounds, other=0).to(tl.float32)
            term = tl.where(values * scale + shift > 0, term, 0)
            values -= mean
        first_sum += term
        second_sum += term * values
    if grad_output is not None:
        second_sum *= _load_channel_row(stats, 3, C, BLOCK_COLUMNS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    out = sums + tl.program_id(0) * 2 * C + columns
    tl.store(out, tl.sum(first_sum, axis=0), mask=columns < C)
    tl.store(out + C, tl.sum(second_sum, axis=0), mask=columns < C)


@triton.jit
def batch_stats_kernel(
    sums: tl.tensor,  # [parts, 2, C]
    affine: tl.tuple,
    running: tl.tuple,
    stats: tl.tensor,  # out [4, C]
    row_count: tl.int32,
    part_count: tl.int32,
    C: tl.constexpr,
    EPS: tl.constexpr,
    MOMENTUM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    part, in_bounds = tl.arange(0, BLOCK_PARTS)[:, None], channels < C
    pointers, mask = (
        sums + part * 2 * C + channels[None, :],
        (part < part_count) & in_bounds[None, :],
    )
    mean = tl.sum(tl.load(pointers, mask=mask, other=0), axis=0) / row_count
    variance = apply_relu(
        tl.sum(tl.load(pointers + C, mask=mask, other=0), axis=0) / row_count - mean * mean
    )
    inv_std = tl.rsqrt(variance + EPS)
    scale = tl.load(affine[0] + channels, mask=in_bounds) * inv_std
    shift = tl.load(affine[1] + channels, mask=in_bounds) - mean * scale
    tl.store(stats + channels, scale, mask=in_bounds)
    tl.store(stats + C + channels, shift, mask=in_bounds)
    tl.store(stats + 2 * C + channels, mean, mask=in_bounds)
    tl.store(stats + 3 * C + channels, inv_std, mask=in_bounds)
    update_running_stats(running, channels, in_bounds, mean, variance, row_count, MOMENTUM)


@triton.jit
def norm_relu_kernel(
    x: tl.tensor,  # [M, C]
    grad_output: tl.tensor,  # [M, C] or None
    stats: tl.tensor,
    grad_affine: tl.tensor,  # [2, C] or None: the gradients of the bias and the weight
    out: tl.tensor,  # [M, C]: the activations, or with `grad_output` the gradient of x
    row_count: tl.int32,
    C: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    offsets, in_bounds = _locate_tile(tl.program_id(0), row_count, C, BLOCK_ROWS, BLOCK_COLUMNS)
    values, scale = (
        tl.load(x + offsets, mask=in_bounds).to(tl.float32),
        _load_channel_row(stats, 0, C, BLOCK_COLUMNS),
    )
    result = apply_relu(values * scale + _load_channel_row(stats, 1, C, BLOCK_COLUMNS))
    if grad_output is not None:
        gradient = tl.where(
            result > 0, tl.load(grad_output + offsets, mask=in_bounds).to(tl.float32), 0
        )
        variance_term = (
            _load_channel_row(stats, 3, C, BLOCK_COLUMNS)
            * _load_channel_row(grad_affine, 1, C, BLOCK_COLUMNS)
            / row_count
        )
        gradient -= (
            _load_channel_row(grad_affine, 0, C, BLOCK_COLUMNS) / row_count
            + (values - _load_channel_row(stats, 2, C, BLOCK_COLUMNS)) * variance_term
        )
        result = scale * gradient
    tl.store(out + offsets, result, mask=in_bounds)


def compute_partial_sums(
    x: Tensor, grad_output: Tensor | None = None, stats: Tensor | None = None
) -> Tensor:
    """Return partial column sums [parts, 2, C], which the caller reduces over the first axis.

    They are sums of x and x². With `grad_output` and `stats`, they are instead the gradients of
    BatchNorm's bias and weight.
    """
    row_blocks, column_blocks = _get_grid(x)
    part_count = min(row_blocks, triton.cdiv(_MAX_PARTIAL_SUMS, column_blocks))
    sums = x.new_empty(part_count, 2, x.shape[1], dtype=torch.float32)
    partial_sums_kernel[part_count, column_blocks](x, grad_output, stats, sums, *x.shape, **_CONFIG)
    return sums


def compute_batch_stats(x: Tensor, layer: nn.BatchNorm2d) -> Tensor:
    """Return the `stats` [4, C] of `x` [M, C], and update the running statistics of `layer`."""
    (row_count, c), sums = x.shape, compute_partial_sums(x)
    stats = sums.new_empty(4, c)
    batch_stats_kernel[(triton.cdiv(c, _STATS_BLOCK_CHANNELS),)](
        sums,
        *get_norm_state(layer),
        stats,
        row_count,
        len(sums),
        C=c,
        EPS=layer.eps,
        MOMENTUM=layer.momentum,
        BLOCK_PARTS=_MAX_PARTIAL_SUMS,
        BLOCK_CHANNELS=_STATS_BLOCK_CHANNELS,
        **LAUNCH_OPTIONS,
    )
    return stats


def apply_norm_relu(
    x: Tensor, stats: Tensor, grad_output: Tensor | None = None, grad_affine: Tensor | None = None
) -> Tensor:
    """Return the activations [M, C] of `x`.

    With `grad_output` [M, C] and `grad_affine` [2, C], return the gradient of `x` instead.
    """
    out = torch.empty_like(x)
    norm_relu_kernel[_get_grid(x)](x, grad_output, stats, grad_affine, out, *x.shape, **_CONFIG)
    return out


def get_norm_state(layer: nn.BatchNorm2d) -> tuple[tuple[Tensor | None, ...], ...]:
    """Return the kernel arguments `affine` and `running` for `layer`."""
    running = layer.running_mean, layer.running_var, layer.num_batches_tracked
    return (layer.weight, layer.bias), running


def _get_grid(x: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(x), _CONFIG["BLOCK_ROWS"]), triton.cdiv(
        x.shape[1], _CONFIG["BLOCK_COLUMNS"]
    )
