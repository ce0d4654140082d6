"""A network with its preprocessing and normalisation, as one function of uint8 pixels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greyreid.core.data.loading.pillow import Size
from greyreid.core.models.network import Embedder
from greyreid.kernels import Palette, make_views
from greyreid.kernels.l2_norm import l2_normalize
from greyreid.kernels.normalize import compute_weighted_grey
from greyreid.kernels.transform import AUGMENTATION_COLUMNS


class EmbeddingPipeline(nn.Module):
    """Maps uint8 RGB images [N, H, W, 3] to the L2-normalised features [N, D] of `branches`.

    With `grey`, the images are converted to greyscale before every stream. It uses only standard
    operators, so that it can be traced for OpenVINO and ONNX.
    """

    def __init__(self, network: Embedder, branches: Sequence[str], grey: bool = False) -> None:
        super().__init__()
        self.network, self.branches, self.grey = network, list(branches), grey
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        pixels, palette = self.convert_to_pixels(images), self.network.palette
        if self.grey:
            pixels = compute_weighted_grey(pixels, palette.grey_weights).repeat(1, 3, 1, 1)
        return l2_normalize(self.network(palette(pixels), self.branches))

    def convert_to_pixels(self, images: Tensor) -> Tensor:
        """Return the input `images` as float RGB [N, 3, H, W] in 0…255."""
        return images.permute(0, 3, 1, 2).float()


def make_inference_views(
    images: Tensor, palette: Palette, grey: bool, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """Return each stream's input [N, 3, H, W] for uint8 `images` [N, H, W, 3].

    This is the preprocessing of `EmbeddingPipeline` as a fused kernel, which cannot be traced.
    """
    augmentation = None
    if grey:
        augmentation = images.new_zeros(len(images), len(AUGMENTATION_COLUMNS), dtype=torch.int32)
        augmentation[:, AUGMENTATION_COLUMNS.index("grey")] = 1
    return make_views(images, palette, augmentation, dtype)


def make_probe_images(size: Size, count: int = 4) -> Tensor:
    """Return fixed uint8 colour patterns [count, H, W, 3], to compare a runtime with PyTorch."""
    patches = torch.rand(count, 3, 12, 4, generator=torch.Generator().manual_seed(0))
    pixels = (255 * F.interpolate(patches, size, mode="bilinear")).round()
    return pixels.byte().permute(0, 2, 3, 1).contiguous()
