"""Triton kernels of `make_views` and `rgb_to_grey`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from greyreid.kernels.dispatch import LAUNCH_OPTIONS
from greyreid.kernels.normalize import Palette
from greyreid.kernels.transform import AUGMENTATION_COLUMNS, GAIN_STEP

_CONFIG = {"BLOCK": 1024, "num_warps": 4} | LAUNCH_OPTIONS


@triton.jit
def _mix_channels(
    red: tl.tensor, green: tl.tensor, blue: tl.tensor, WEIGHTS: tl.constexpr
) -> tl.tensor:
    return red * WEIGHTS[0] + green * WEIGHTS[1] + blue * WEIGHTS[2]


@triton.jit
def _select_channel(channel: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.where(channel == 0, a, tl.where(channel == 1, b, c))


@triton.jit
def _apply_gain(intensity: tl.tensor, steps: tl.tensor, GAIN_STEP: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(intensity * (1 + steps.to(tl.float32) * GAIN_STEP), 0), 255)


@triton.jit
def _compute_hsv_channel(
    red: tl.tensor, green: tl.tensor, blue: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    red_sector_hue = green - blue + tl.where(blue > green, 6 * chroma, 0)
    hue = tl.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tl.where(value == red, red_sector_hue, hue) / tl.maximum(chroma, 1e-6)
    return _select_channel(channel, hue * (255 / 6), 255 * chroma / tl.maximum(value, 1e-6), value)


@triton.jit
def make_views_kernel(
    images: tl.tensor,  # [N, H, W, 3]
    augmentation: tl.tensor,  # [N, COLUMN_COUNT] or None; see transform.py
    views: tl.tensor,  # out [S, N, H, W, 3]
    n: tl.int32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    GAIN_STEP: tl.constexpr,
    STREAMS: tl.constexpr,
    SCALE: tl.constexpr,
    OFFSET: tl.constexpr,
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # One lane per output value, so that stores are contiguous; a pixel's three lanes share loads.
    SIZE: tl.constexpr = HEIGHT * WIDTH * 3
    image = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    channel, x, y = offsets % 3, offsets // 3 % WIDTH, offsets // (3 * WIDTH)

    in_bounds = offsets < SIZE
    if augmentation is not None:
        parameters = augmentation + image * COLUMN_COUNT
        erased = (y >= tl.load(parameters + 3)) & (y < tl.load(parameters + 4))
        erased &= (x >= tl.load(parameters + 5)) & (x < tl.load(parameters + 6))
        y += tl.load(parameters + 1)
        x += tl.load(parameters + 2)
        in_bounds &= (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
        x = tl.where(tl.load(parameters) != 0, WIDTH - 1 - x, x)

    pixel = images + image * SIZE + (y * WIDTH + x) * 3
    red = tl.load(pixel, mask=in_bounds, other=0).to(tl.float32)
    green = tl.load(pixel + 1, mask=in_bounds, other=0).to(tl.float32)
    blue = tl.load(pixel + 2, mask=in_bounds, other=0).to(tl.float32)
    if augmentation is not None:
        red = _apply_gain(red, tl.load(parameters + 8), GAIN_STEP)
        green = _apply_gain(green, tl.load(parameters + 9), GAIN_STEP)
        blue = _apply_gain(blue, tl.load(parameters + 10), GAIN_STEP)
        if tl.load(parameters + 7) != 0:
            red = _mix_channels(red, green, blue, WEIGHTS)
            green, blue = red, red

    scale = _select_channel(channel, SCALE[0], SCALE[1], SCALE[2])
    offset = _select_channel(channel, OFFSET[0], OFFSET[1], OFFSET[2])
    for stream in tl.static_range(len(STREAMS)):
        if STREAMS[stream] == "grey":
            view = _mix_channels(red, green, blue, WEIGHTS)
        elif STREAMS[stream] == "hsv":
            view = _compute_hsv_channel(red, green, blue, channel)
        else:
            view = _select_channel(channel, red, green, blue)
        view = view * scale + offset
        if augmentation is not None:
            view = tl.where(erased, 0, view)
        tl.store(views + (stream * n + image) * SIZE + offsets, view, mask=offsets < SIZE)


@triton.jit
def rgb_to_grey_kernel(
    images: tl.tensor,  # [N, 3, H × W], with any strides
    strides: tl.tuple,
    grey: tl.tensor,  # out [N, H × W]
    pixel_count: tl.int32,
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    pixels = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = pixels < pixel_count
    red_pointers = images + image * strides[0] + pixels * strides[2]
    red = tl.load(red_pointers, mask=in_bounds).to(tl.float32)
    green = tl.load(red_pointers + strides[1], mask=in_bounds).to(tl.float32)
    blue = tl.load(red_pointers + 2 * strides[1], mask=in_bounds).to(tl.float32)
    tl.store(
        grey + image * pixel_count + pixels,
        _mix_channels(red, green, blue, WEIGHTS),
        mask=in_bounds,
    )


def _get_view_constants(palette: Palette, height: int, width: int) -> dict[str, Any]:
    return {
        "HEIGHT": height,
        "WIDTH": width,
        "COLUMN_COUNT": len(AUGMENTATION_COLUMNS),
        "GAIN_STEP": GAIN_STEP,
        "STREAMS": palette.streams,
        "SCALE": palette.scale,
        "OFFSET": palette.offset,
        "WEIGHTS": tuple(map(float, palette.grey_weights)),
        **_CONFIG,
    }


def launch_make_views(
    views: Tensor, images: Tensor, palette: Palette, augmentation: Tensor | None
) -> None:
    """Fill `views` [S, N, H, W, 3] from uint8 `images` [N, H, W, 3], for the S streams."""
    n, height, width, _ = images.shape
    if augmentation is not None:
        augmentation = augmentation.to(images.device, torch.int32).contiguous()
    with torch.cuda.device_of(images):
        make_views_kernel[n, triton.cdiv(height * width * 3, _CONFIG["BLOCK"])](
            images.contiguous(),
            augmentation,
            views,
            n,
            **_get_view_constants(palette, height, width),
        )


def launch_rgb_to_grey(grey: Tensor, images: Tensor, weights: list[float]) -> Tensor:
    """Fill `grey` [N, 1, H, W] from `images` [N, 3, H, W], and return it."""
    planes = images.flatten(2)
    n, _, pixel_count = planes.shape
    with torch.cuda.device_of(images):
        rgb_to_grey_kernel[n, triton.cdiv(pixel_count, _CONFIG["BLOCK"])](
            planes, planes.stride(), grey, pixel_count, WEIGHTS=tuple(weights), **_CONFIG
        )
    return grey
