"""Triton kernels of the stem's BatchNorm, ReLU and 3×3 max-pooling with stride 2."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greyreid.kernels.dispatch import LAUNCH_OPTIONS
from greyreid.kernels.resnet.norm_triton import apply_relu

_CONFIG = {"BLOCK_PIXELS": 32, "BLOCK_COLUMNS": 64, "num_warps": 8} | LAUNCH_OPTIONS


@triton.jit
def _locate_pixels(
    pixel_count: tl.int32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's image, y, x and channel indices, offsets and bounds mask."""
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channel = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    image, y, x = pixel // (HEIGHT * WIDTH), pixel // WIDTH % HEIGHT, pixel % WIDTH
    return (
        image,
        y,
        x,
        channel,
        pixel.to(tl.int64) * C + channel,
        (pixel < pixel_count) & (channel < C),
    )


@triton.jit
def max_pool_forward_kernel(
    inputs: tl.tensor,  # [N, H, W, C]
    stats: tl.tensor,
    pooled: tl.tensor,  # out [N, h, w, C]
    argmax_indices: tl.tensor,  # out [N, h, w, C]: the index in the 3×3 window
    pixel_count: tl.int32,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    image, y, x, channel, out_offsets, in_bounds = _locate_pixels(
        pixel_count, (H + 1) // 2, (W + 1) // 2, C, BLOCK_PIXELS, BLOCK_COLUMNS
    )
    scale = tl.load(stats + channel, mask=channel < C)
    best_value = tl.full([BLOCK_PIXELS, BLOCK_COLUMNS], -float("inf"), tl.float32)
    best_index = tl.zeros([BLOCK_PIXELS, BLOCK_COLUMNS], tl.int32)
    for window_index in tl.static_range(9):
        row, column = 2 * y - 1 + window_index // 3, 2 * x - 1 + window_index % 3
        in_window = in_bounds & (row >= 0) & (row < H) & (column >= 0) & (column < W)
        offsets = ((image * H + row) * W + column).to(tl.int64) * C + channel
        value = tl.load(inputs + offsets, mask=in_window).to(tl.float32) * scale
        is_better = in_window & ~(value <= best_value)
        best_value, best_index = (
            tl.where(is_better, value, best_value),
            tl.where(is_better, window_index, best_index),
        )
    tl.store(
        pooled + out_offsets,
        apply_relu(best_value + tl.load(stats + C + channel, mask=channel < C)),
        mask=in_bounds,
    )
    tl.store(argmax_indices + out_offsets, best_index, mask=in_bounds)


@triton.jit
def max_pool_backward_kernel(
    grad_output: tl.tensor,  # [N, h, w, C]
    argmax_indices: tl.tensor,  # [N, h, w, C]
    grad_input: tl.tensor,  # out [N, H, W, C]
    pixel_count: tl.int32,
    H: tl.constexpr,
    W: tl.constexpr,
    C: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    image, y, x, channel, out_offsets, in_bounds = _locate_pixels(
        pixel_count, H, W, C, BLOCK_PIXELS, BLOCK_COLUMNS
    )
    total = tl.zeros([BLOCK_PIXELS, BLOCK_COLUMNS], tl.float32)
    for window in tl.static_range(4):  # a pixel lies in at most two windows along each axis
        row, column = y // 2 + window // 2, x // 2 + window % 2
        window_y, window_x = y - 2 * row + 1, x - 2 * column + 1
        in_window = in_bounds & (window_y >= 0) & (window_x >= 0) & (2 * row < H) & (2 * column < W)
        pixel = (image * ((H + 1) // 2) + row) * ((W + 1) // 2) + column
        offsets = pixel.to(tl.int64) * C + channel
        is_argmax = (
            tl.load(argmax_indices + offsets, mask=in_window, other=0) == 3 * window_y + window_x
        )
        total += tl.where(
            is_argmax, tl.load(grad_output + offsets, mask=in_window, other=0).to(tl.float32), 0
        )
    tl.store(grad_input + out_offsets, total, mask=in_bounds)


def compute_max_pool_forward(inputs: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    """Apply BatchNorm with `stats` [4, C], ReLU and max-pooling to `inputs` [N, H, W, C].

    Returns the result [N, h, w, C], and the int8 index of each maximum within its window.
    """
    n, h, w, c = inputs.shape
    pooled = inputs.new_empty(n, (h + 1) // 2, (w + 1) // 2, c)
    argmax_indices, pixel_count = torch.empty_like(pooled, dtype=torch.int8), pooled.numel() // c
    max_pool_forward_kernel[_get_grid(pixel_count, c)](
        inputs, stats, pooled, argmax_indices, pixel_count, h, w, c, **_CONFIG
    )
    return pooled, argmax_indices


def compute_max_pool_backward(
    grad_output: Tensor, argmax_indices: Tensor, input_shape: torch.Size
) -> Tensor:
    """Route `grad_output` [N, h, w, C] to the maxima, in a gradient of `input_shape`."""
    grad_input, (n, h, w, c) = grad_output.new_empty(input_shape), input_shape
    max_pool_backward_kernel[_get_grid(n * h * w, c)](
        grad_output, argmax_indices, grad_input, n * h * w, h, w, c, **_CONFIG
    )
    return grad_input


def _get_grid(pixel_count: int, channels: int) -> tuple[int, int]:
    return triton.cdiv(pixel_count, _CONFIG["BLOCK_PIXELS"]), triton.cdiv(
        channels, _CONFIG["BLOCK_COLUMNS"]
    )
