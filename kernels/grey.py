"""Greyscale conversion as a weighted sum of channels (equation 1 of the GreyReID paper)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from greyreid.kernels.dispatch import should_use_triton
from greyreid.kernels.normalize import GREY_WEIGHTS, compute_weighted_grey


def rgb_to_grey(images: Tensor, weights: Sequence[float] = GREY_WEIGHTS) -> Tensor:
    """Convert RGB images to greyscale, differentiably.

    Args:
        images: [N, 3, H, W], in any dtype and memory layout.
        weights: The weights of red, green and blue.

    Returns:
        [N, 1, H, W], in the dtype of `images`, or float32 if that is an integer type.

    Raises:
        ValueError: If `images` or `weights` does not have three channels.
    """
    if images.ndim != 4 or images.shape[1] != 3 or len(weights) != 3:
        raise ValueError(
            "images must be [N, 3, H, W], with three weights; "
            f"got {list(images.shape)} and {len(weights)} weights"
        )
    if should_use_triton(images):
        return _rgb_to_grey_op(images, [float(weight) for weight in weights])
    return compute_weighted_grey(images, weights).to(_get_output_dtype(images))


def _get_output_dtype(images: Tensor) -> torch.dtype:
    return images.dtype if images.is_floating_point() else torch.float32


def _allocate_output(images: Tensor, weights: list[float]) -> Tensor:
    return images.new_empty(images.shape[0], 1, *images.shape[2:], dtype=_get_output_dtype(images))


@torch.library.custom_op("greyreid::rgb_to_grey", mutates_args=())
def _rgb_to_grey_op(images: Tensor, weights: list[float]) -> Tensor:
    from greyreid.kernels import views_triton

    return views_triton.launch_rgb_to_grey(_allocate_output(images, weights), images, weights)


def _setup_context(ctx: Any, inputs: tuple[Tensor, list[float]], output: Tensor) -> None:
    ctx.weights = inputs[1]


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
    return torch.cat([grad_output * weight for weight in ctx.weights], dim=1), None


_rgb_to_grey_op.register_fake(_allocate_output)
_rgb_to_grey_op.register_autograd(_compute_gradients, setup_context=_setup_context)
