"""Turns a uint8 batch into each stream's input: augmentation, colour conversion, normalisation."""

import math

import numpy as np
import torch
from torch import Tensor

from greyreid.kernels.dispatch import should_use_triton
from greyreid.kernels.normalize import Palette, Stream, rgb_to_hsv
from greyreid.kernels.transform import AUGMENTATION_COLUMNS, erase_boxes, transform_images

_GREY_GROUP_SIZE = 8  # pixels per row of the greyscale matrix product
_PIXELS_PER_CHUNK = 2**19  # so that a chunk's intermediate results fit in the CPU cache


def make_views(
    images: Tensor,
    palette: Palette,
    augmentation: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    """Augment and normalise a batch, for each of a model's streams.

    Args:
        images: uint8 RGB images [N, H, W, 3].
        palette: The streams' colour spaces and normalisation.
        augmentation: int32 [N, 11], with the columns `flip`, `shift_y`, `shift_x`; the erased box
            `top`, `bottom`, `left`, `right`; `grey`; and the gains `red`, `green`, `blue`, in steps
            of 1/1024. None, or a row of zeros, applies no augmentation.
        dtype: The dtype of the result.

    Returns:
        One channels-last [N, 3, H, W] tensor per stream.

    Raises:
        ValueError: If `images` or `augmentation` has another shape, or `images` is not uint8.
    """
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise ValueError(
            f"images must be uint8 [N, H, W, 3]; got {images.dtype} {list(images.shape)}"
        )
    if augmentation is not None and augmentation.shape != (len(images), len(AUGMENTATION_COLUMNS)):
        raise ValueError(
            f"augmentation must be [{len(images)}, {len(AUGMENTATION_COLUMNS)}]; "
            f"got {list(augmentation.shape)}"
        )
    views = images.new_empty(len(palette.streams), *images.shape, dtype=dtype)
    if should_use_triton(images):
        from greyreid.kernels import views_triton

        views_triton.launch_make_views(views, images, palette, augmentation)
    else:
        _make_views_on_cpu(views, images, palette, augmentation)
    return list(views.permute(0, 1, 4, 2, 3))


def _make_views_on_cpu(
    views: Tensor, images: Tensor, palette: Palette, augmentation: Tensor | None
) -> None:
    """Fill `views` [S, N, H, W, 3], in a few large operations on contiguous memory."""
    image_count, height, width, _ = images.shape
    if augmentation is None:
        parameters = np.zeros((image_count, len(AUGMENTATION_COLUMNS)), int)
    else:
        parameters = augmentation.numpy()
    chunk_size = max(1, _PIXELS_PER_CHUNK // (height * width))
    for start in range(0, image_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        pixels = transform_images(images[chunk], parameters[chunk], palette.grey_weights)
        for view, stream in zip(views[:, chunk], palette.streams, strict=True):
            float32_view = view if view.dtype == torch.float32 else torch.empty_like(pixels)
            _normalize_stream(pixels, palette, stream, float32_view)
            view.copy_(float32_view)
    erase_boxes(views, parameters)


def _normalize_stream(pixels: Tensor, palette: Palette, stream: Stream, out: Tensor) -> None:
    """Write the input of `stream` to `out`, from float RGB `pixels` [N, H, W, 3]."""
    if stream == "hsv":
        pixels = rgb_to_hsv(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()
    # Process groups of pixels: an innermost dimension of 3 would not fill a SIMD register.
    group_size = pixels.shape[2]
    if stream == "grey":
        group_size = math.gcd(pixels.numel() // 3, _GREY_GROUP_SIZE)
    scale, offset = torch.tensor([palette.scale, palette.offset]).repeat(1, group_size)
    rows, out = pixels.view(-1, 3 * group_size), out.view(-1, 3 * group_size)
    if stream == "grey":  # one block-diagonal matrix both mixes and scales the channels
        weights = torch.tensor(palette.grey_weights)[:, None].repeat(1, 3)
        torch.addmm(offset, rows, torch.kron(torch.eye(group_size), weights) * scale, out=out)
    else:
        torch.addcmul(offset, rows, scale, out=out)
