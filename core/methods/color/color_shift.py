"""A generator that segments the garments and shifts their colours.

It synthesises no pixels, so it preserves folds, prints and contours.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greyreid.core.data.loading.pillow import Size
from greyreid.core.methods.color.labels import GARMENTS
from greyreid.core.methods.color.regions import (
    REGION_COUNT,
    GarmentMasks,
    compute_chromaticity,
    compute_masked_mean,
)
from greyreid.core.methods.color.translator import Translator, TranslatorSpec
from greyreid.core.runtime.devices import autocast_to_input_dtype

_MAX_COLOR_OFFSET = 0.3  # bounds the per-image adjustment of a target colour
_LUMA_STD_RANGE = 2  # this many standard deviations of a garment's luma must fit within [−1, 1]


class ColorShiftGenerator(Translator):
    """The generator that `ctgan.translator=dyer` selects.

    Attributes:
        locator: A U-Net that refines the spatial prior of `GarmentMasks`.
        dyes: The typical RGB value of each colour of each garment, [sum(color_counts), 3].
        tuner: An MLP that adjusts the target colour and the saturation for each image.
        mask_channels: For each translated garment, its channel in the masks.
    """

    dyes: Tensor

    def __init__(self, spec: TranslatorSpec, size: Size) -> None:
        super().__init__(spec, size)
        self.mask_channels = [GARMENTS.index(garment) for garment in spec.colors]
        self.locator = _PriorUNet(spec.channels, spec.blocks)
        self.register_buffer("dyes", torch.zeros(sum(self.color_counts), 3))
        output_layer = _zero_parameters(nn.Linear(64, 4))
        self.tuner = nn.Sequential(nn.Linear(len(self.dyes) + 6, 64), nn.SiLU(), output_layer)

    def forward(self, images: Tensor, colors: Tensor) -> Tensor:
        return self.shift_colors(images, self.predict_masks(images), colors)

    def translate_indexed(self, images: Tensor, indices: Tensor, colors: Tensor) -> Tensor:
        return self.shift_colors(images[indices], self.predict_masks(images)[indices], colors)

    def predict_masks(self, images: Tensor) -> Tensor:
        """Return soft masks [N, 2, H, W] of the upper and lower garments in `images`."""
        return GarmentMasks(images).compute_masks(self.locator(images))

    def shift_colors(self, images: Tensor, masks: Tensor, colors: Tensor) -> Tensor:
        """Recolour `images` [N, 3, H, W] within `masks` [N, 2, H, W] to `colors` [N, G]."""
        real = fake = images.float()
        garment_indices = torch.arange(len(self.mask_channels), device=colors.device)
        for g, channel in enumerate(self.mask_channels):
            condition = self.encode_colors(colors.where(garment_indices == g, -1))
            mask = masks[:, channel, None]
            blend_weights = mask * (colors[:, g, None, None, None] >= 0)
            shifted = self._shift_garment(real, mask, condition)
            fake = torch.addcmul(fake, blend_weights, shifted - real)
        return fake.clamp(-1, 1).to(images.dtype)

    def _shift_garment(self, images: Tensor, mask: Tensor, condition: Tensor) -> Tensor:
        """Decompose each pixel into the garment's mean colour, a luma offset and a residual.

        The mean colour is replaced by the target, and the other two components are only scaled.
        """
        mean_color = compute_masked_mean(mask, images)
        luma_offset = _compute_luma(images - mean_color)
        residual = images - mean_color - luma_offset * _compute_shading_direction(mean_color)
        tuner_input = torch.cat([condition, mean_color.flatten(1), images.mean((2, 3))], dim=1)
        adjustments = self.tuner(tuner_input).tanh()[..., None, None]
        color_offset, saturation = adjustments.split([3, 1], dim=1)
        target = (condition @ self.dyes)[..., None, None] + _MAX_COLOR_OFFSET * color_offset
        target = target.clamp(-0.9, 0.9)
        # The contrast is not learned: the critic would increase it, and so alter the pattern.
        luma_std = (compute_masked_mean(mask, luma_offset.square()) + 1e-4).sqrt()
        contrast = ((1 - _compute_luma(target).abs()) / (_LUMA_STD_RANGE * luma_std)).clamp(max=1)
        return (
            target
            + luma_offset * (contrast * _compute_shading_direction(target))
            + residual * ((1 + saturation) / 2)
        )


def restore_lightness(real: Tensor, fake: Tensor) -> Tensor:
    """Combine the luma of `real` with the chroma of `fake`, both [N, 3, H, W] in [−1, 1].

    The chroma is scaled down wherever the result would leave that range.
    """
    luma, chroma = _compute_luma(real), fake - _compute_luma(fake)
    max_scale = (1 - luma * chroma.sign()) / chroma.abs().clamp_min(1e-6)
    return (luma + chroma * max_scale.amin(1, keepdim=True).clamp(max=1)).clamp(-1, 1)


def _compute_luma(colors: Tensor) -> Tensor:
    red, green, blue = colors.split(1, dim=1)
    weights = Translator.palette.grey_weights
    return weights[0] * red + weights[1] * green + weights[2] * blue


def _compute_shading_direction(colors: Tensor) -> Tensor:
    """Return the change in each channel per unit of luma, at constant chromaticity."""
    chromaticity = compute_chromaticity(colors)
    return chromaticity / _compute_luma(chromaticity)


class _PriorUNet(nn.Module):
    """Predicts offsets [N, REGION_COUNT, H / 2, W / 2] to the spatial prior. They start at 0."""

    def __init__(self, channels: int, block_count: int) -> None:
        super().__init__()
        dims = [channels, 2 * channels, 4 * channels, 4 * channels]
        self.down = nn.ModuleList(_make_conv_block(a, b, stride=2) for a, b in pairwise([3, *dims]))
        self.middle = nn.ModuleList(
            _make_conv_block(dims[-1], dims[-1]) for _ in range(block_count)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in pairwise(dims))
        self.up = nn.ModuleList([nn.ReLU(), *(_make_conv_block(dim, dim) for dim in dims[1:-1])])
        self.last = _zero_parameters(nn.Conv2d(channels, REGION_COUNT, 1))

    def forward(self, images: Tensor) -> Tensor:
        with autocast_to_input_dtype(images):
            x, skips = images.contiguous(memory_format=torch.channels_last), []
            for down in self.down:
                x = down(x)
                skips.append(x)
            for block in self.middle:
                x = x + block(x)
            decoder_levels = list(zip(skips[:-1], self.narrow, self.up, strict=True))
            for skip, narrow, up in reversed(decoder_levels):
                x = up(skip + F.interpolate(narrow(x), skip.shape[2:]))
            return self.last(x).float().contiguous()


def _zero_parameters(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(1, out_channels), nn.ReLU())
