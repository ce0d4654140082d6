"""The base class of CTGAN's generators, which the paper calls translators."""

import torch
from torch import Tensor

from greyreid.core.data.loading.pillow import Size
from greyreid.core.methods.color.settings import GeneratorArchitecture
from greyreid.core.models.network import SerializableModule
from greyreid.core.runtime.errors import UserError
from greyreid.kernels import Palette


class TranslatorSpec(GeneratorArchitecture):
    """A stored generator's settings. `colors` lists the colour names of each translated garment."""

    colors: dict[str, tuple[str, ...]]


class Translator(SerializableModule):
    """T(x, c): recolours the garments in `images` [N, 3, H, W], whose range is [−1, 1].

    `forward(images, colors)` takes colour indices [N, G] for the G garments in `spec.colors`.
    Index −1 leaves that garment unchanged.

    Attributes:
        color_counts: The number of colours of each garment.
    """

    description = "a translator from the ctgan recipe, which only `recolor` accepts"
    spec_class = TranslatorSpec
    spec: TranslatorSpec
    palette = Palette(("rgb",), mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))

    def __init__(self, spec: TranslatorSpec, size: Size) -> None:
        if size[0] % 4 or size[1] % 4:
            raise UserError(f"the translator needs data.size in multiples of 4, not {list(size)}")
        super().__init__()
        self.spec, self.size = spec, size
        self.color_counts = [len(names) for names in spec.colors.values()]

    def translate_indexed(self, images: Tensor, indices: Tensor, colors: Tensor) -> Tensor:
        """Return `self(images[indices], colors)`. A subclass may reuse work for repeated images."""
        return self(images[indices], colors)

    def encode_colors(self, colors: Tensor) -> Tensor:
        """Map `colors` [N, G] to one-hot vectors [N, sum(color_counts)]; −1 encodes as zeros."""
        one_hots = [
            colors[:, g, None] == torch.arange(count, device=colors.device)
            for g, count in enumerate(self.color_counts)
        ]
        return torch.cat(one_hots, dim=1).float()
