"""The colour space and normalisation of each input stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

Stream = Literal["rgb", "grey", "hsv"]
ChannelValues = tuple[float, float, float]

GREY_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Palette:
    """The colour space and normalisation of a model's inputs, in training, inference and export.

    Attributes:
        streams: The colour space of each stream: `rgb`, `grey` or `hsv`.
        mean: The per-channel mean to subtract, for intensities in [0, 1].
        std: The per-channel standard deviation to divide by.
        grey_weights: The weights of red, green and blue in the greyscale conversion.
    """

    streams: tuple[Stream, ...] = ("rgb", "grey")
    mean: ChannelValues = IMAGENET_MEAN
    std: ChannelValues = IMAGENET_STD
    grey_weights: ChannelValues = GREY_WEIGHTS

    def __post_init__(self) -> None:
        if not self.streams or not set(self.streams) <= set(get_args(Stream)):
            raise ValueError(f"streams must be among {get_args(Stream)}, not {self.streams}")

    @property
    def scale(self) -> tuple[float, ...]:
        """The per-channel factor in `intensity * scale + offset`, for intensities in [0, 255]."""
        return tuple(1 / (255 * std) for std in self.std)

    @property
    def offset(self) -> tuple[float, ...]:
        """The per-channel offset in `intensity * scale + offset`."""
        return tuple(-mean / std for mean, std in zip(self.mean, self.std, strict=True))

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        """Convert and normalise images, differentiably.

        Args:
            pixels: Floating-point RGB images [N, 3, H, W] in [0, 255].

        Returns:
            One normalised [N, 3, H, W] tensor per stream.
        """
        if pixels.is_cuda:  # a host-to-device copy would synchronise the stream
            scalars = [pixels.new_full((), value) for value in (*self.scale, *self.offset)]
            scale, offset = torch.stack(scalars).view(2, 3, 1, 1)
        else:
            scale, offset = pixels.new_tensor([self.scale, self.offset]).view(2, 3, 1, 1)
        return [self._convert_colors(pixels, stream) * scale + offset for stream in self.streams]

    def _convert_colors(self, pixels: Tensor, stream: Stream) -> Tensor:
        """Convert RGB `pixels` to the colour space `stream`, in [0, 255]. Grey has one channel."""
        if stream == "grey":
            return compute_weighted_grey(pixels, self.grey_weights)
        return rgb_to_hsv(pixels) if stream == "hsv" else pixels


def compute_weighted_grey(images: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the weighted channel sum [N, 1, H, W] of `images` [N, 3, H, W], in float32 or wider.

    It uses only standard PyTorch operators, so it can be exported.
    """
    red, green, blue = images.to(torch.promote_types(images.dtype, torch.float32)).split(1, dim=1)
    return (red * weights[0]).add_(green, alpha=weights[1]).add_(blue, alpha=weights[2])


def rgb_to_hsv(pixels: Tensor) -> Tensor:
    """Convert `pixels` [N, 3, H, W] from RGB to HSV. All channels of both are in [0, 255]."""
    red, green, blue = pixels.split(1, dim=1)
    value = pixels.amax(1, keepdim=True)
    chroma = value - pixels.amin(1, keepdim=True)
    # Hue in units of 60°, times chroma. In the red sector it wraps around if blue exceeds green.
    red_sector_hue = green - blue + 6 * chroma * (blue > green)
    hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, red_sector_hue, hue) / chroma.clamp_min(1e-6)
    return torch.cat([hue * (255 / 6), 255 * chroma / value.clamp_min(1e-6), value], dim=1)
