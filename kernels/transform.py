"""The parameters of an augmentation, and its CPU implementation.

An augmentation is an int32 array [N, 11] with the columns `AUGMENTATION_COLUMNS`. Its steps are:

1. `flip` mirrors the image horizontally.
2. Output pixel (y, x) takes pixel (y + `shift_y`, x + `shift_x`), or black if that is outside.
3. `red`, `green` and `blue` scale their channels by 1 + value × `GAIN_STEP`, clamped to [0, 255].
4. `grey` converts the image to greyscale, for all streams.
5. After normalisation, the box [`top`:`bottom`, `left`:`right`] is set to 0.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

AUGMENTATION_COLUMNS = (
    *("flip", "shift_y", "shift_x", "top", "bottom", "left", "right"),
    *("grey", "red", "green", "blue"),
)
GAIN_STEP = 1 / 1024  # a power of two, so that all implementations compute identical intensities

_GEOMETRY_COLUMNS, _BOX_COLUMNS, _GREY_COLUMN, _GAIN_COLUMNS = (
    slice(3),
    slice(3, 7),
    7,
    slice(8, 11),
)


def transform_images(
    images: Tensor, augmentation: np.ndarray, grey_weights: Sequence[float]
) -> Tensor:
    """Apply steps 1 to 4 to uint8 `images` [N, H, W, 3]. Returns float32 in [0, 255]."""
    _, height, width, _ = images.shape
    pixels = _flip_and_shift(images, augmentation[:, _GEOMETRY_COLUMNS]).float()
    if (gain_steps := augmentation[:, _GAIN_COLUMNS]).any():
        gains = torch.from_numpy(1 + gain_steps * GAIN_STEP).float().repeat(1, width)
        pixels.view(-1, height, 3 * width).mul_(gains[:, None]).clamp_(0, 255)
    for i in np.flatnonzero(augmentation[:, _GREY_COLUMN]).tolist():
        pixels[i] = pixels[i] @ pixels.new_tensor(grey_weights)[:, None]
    return pixels


def erase_boxes(views: Tensor, augmentation: np.ndarray) -> None:
    """Apply step 5 in place to the normalised `views` [S, N, H, W, 3]."""
    # NumPy has less overhead per slice assignment than PyTorch, but has no bf16.
    view_bytes = views.view(torch.uint8).numpy()
    for i, (top, bottom, left, right) in enumerate(augmentation[:, _BOX_COLUMNS].tolist()):
        view_bytes[:, i, top:bottom, left:right] = 0


def _flip_and_shift(images: Tensor, geometry: np.ndarray) -> Tensor:
    """Transform uint8 `images` [N, H, W, 3] by `geometry` [N, 3]: flip, shift_y and shift_x."""
    if not geometry.any():
        return images.contiguous()
    # `flip` is vectorised only for channels-last [N, 3, H, W].
    output = images.permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1).contiguous()
    _, height, width, _ = images.shape
    for i, (flip, dy, dx) in enumerate(geometry.tolist()):
        image = output.numpy()[i]
        if not flip:
            image[:] = images.numpy()[i]
        if dy or dx:
            padded = np.pad(image, [(max(-d, 0), max(d, 0)) for d in (dy, dx, 0)])
            image[:] = padded[max(dy, 0) :, max(dx, 0) :][:height, :width]
    return output
