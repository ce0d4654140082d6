"""A generator that synthesises pixels, based on StarGAN's (Choi et al. 2018)."""

from functools import partial

import torch
from torch import Tensor, nn

from greyreid.core.data.loading.pillow import Size
from greyreid.core.methods.color.translator import Translator, TranslatorSpec
from greyreid.core.runtime.devices import autocast_to_input_dtype


class StarGanGenerator(Translator):
    """A residual encoder-decoder, selected by `ctgan.translator=painter`."""

    def __init__(self, spec: TranslatorSpec, size: Size) -> None:
        super().__init__(spec, size)
        c = spec.channels
        make_block = partial(_ConditionalConvBlock, condition_dim=sum(self.color_counts))
        self.encoder = nn.ModuleList(
            [
                make_block(nn.Conv2d(3, c, 7, padding=3, bias=False)),
                make_block(nn.Conv2d(c, 2 * c, 4, 2, 1, bias=False)),
                make_block(nn.Conv2d(2 * c, 4 * c, 4, 2, 1, bias=False)),
            ]
        )
        self.residuals = nn.ModuleList(
            make_block(nn.Conv2d(4 * c, 4 * c, 3, padding=1, bias=False))
            for _ in range(2 * spec.blocks)
        )
        self.decoder = nn.ModuleList(
            make_block(nn.ConvTranspose2d(2 * channels, channels, 4, 2, 1, bias=False))
            for channels in (2 * c, c)
        )
        self.output = nn.Conv2d(c, 4, 3, padding=1)  # RGB, and the logit of a blending mask

    def forward(self, images: Tensor, colors: Tensor) -> Tensor:
        condition = self.encode_colors(colors)
        with autocast_to_input_dtype(images):
            x = images
            for block in self.encoder:
                x = block(x, condition).relu()
            for first, second in zip(self.residuals[::2], self.residuals[1::2], strict=True):
                x = x + second(first(x, condition).relu(), condition)
            for block in self.decoder:
                x = block(x, condition).relu()
            output = self.output(x)
        # With a blending mask, the network need not learn to reconstruct the background.
        return torch.lerp(images, output[:, :3].tanh(), output[:, 3:].sigmoid())


class _ConditionalConvBlock(nn.Module):
    """A convolution, then instance normalisation whose scale and shift depend on the condition."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d, condition_dim: int) -> None:
        super().__init__()
        self.conv, channels = conv, conv.out_channels
        # One group per channel equals instance normalisation, and preserves channels-last layout.
        self.norm = nn.GroupNorm(channels, channels, affine=False)
        self.style = nn.Linear(condition_dim, 2 * channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.style(condition)[..., None, None].chunk(2, dim=1)
        return torch.addcmul(shift, self.norm(self.conv(x)), 1 + scale)
