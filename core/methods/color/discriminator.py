"""CTGAN's discriminator, a WGAN critic based on StarGAN's (Choi et al. 2018)."""

from itertools import pairwise

from torch import Tensor, nn

from greyreid.core.data.loading.pillow import Size
from greyreid.core.runtime.devices import autocast_to_input_dtype
from greyreid.core.runtime.errors import UserError


class Critic(nn.Module):
    """D(x): a PatchGAN critic with an auxiliary colour classifier.

    Args:
        color_counts: The number of colours of each garment.
        size: The input (height, width).
        channels: The first layer's output channels. Each further layer doubles them.
        layer_count: The number of stride-2 convolutions.
    """

    def __init__(
        self, color_counts: list[int], size: Size, channels: int, layer_count: int
    ) -> None:
        super().__init__()
        output_size = (size[0] >> layer_count, size[1] >> layer_count)
        if not all(output_size):
            raise UserError(
                f"ctgan.critic_layers={layer_count} is too many for data.size={list(size)}; "
                f"set it to at most {min(size).bit_length() - 1}"
            )
        dims = [3, *(channels << layer for layer in range(layer_count))]
        self.body = nn.Sequential()
        for in_channels, out_channels in pairwise(dims):
            self.body.extend([nn.Conv2d(in_channels, out_channels, 4, 2, 1), nn.LeakyReLU(0.01)])
        self.source = nn.Conv2d(dims[-1], 1, 3, padding=1, bias=False)
        self.color = nn.Conv2d(dims[-1], sum(color_counts), output_size, bias=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map `images` [N, 3, H, W] to mean patch scores [N] and logits [N, sum(color_counts)]."""
        with autocast_to_input_dtype(images):
            features = self.body(images)
        features = features.float()
        return self.source(features).mean((1, 2, 3)), self.color(features).flatten(1)
