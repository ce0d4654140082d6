"""The input side of an export: its pixel format, its resizing, and how to feed it."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from greyreid.core.data.loading.pillow import Size
from greyreid.core.inference.input_formats import INPUT_FORMATS, InputFormat
from greyreid.core.inference.model import Model
from greyreid.core.inference.pipeline import EmbeddingPipeline
from greyreid.core.models.cpu_training import unfuse_attention


class ExportPipeline(EmbeddingPipeline):
    """Maps float RGB [N, 3, H, W] of `input_size`, in `input_format`, to the features of `model`.

    It resizes its input to the model's size as `Model.embed` does.
    """

    def __init__(self, model: Model, input_format: InputFormat, input_size: Size) -> None:
        super().__init__(model.network, list(model.branch_dims))
        unfuse_attention(self)  # fused attention exports with shape arithmetic
        self.input_palette, self.input_size = INPUT_FORMATS[input_format], input_size
        self.height_matrix, self.width_matrix = map(_build_resize_matrix, input_size, model.size)

    def convert_to_pixels(self, images: Tensor) -> Tensor:
        palette = self.input_palette
        scale, offset = images.new_tensor([palette.scale, palette.offset]).view(2, 3, 1, 1)
        pixels = (images - offset) / scale
        if self.input_size != self.network.size:
            pixels = ((pixels @ self.width_matrix).mT @ self.height_matrix).mT
        # Hue is discontinuous where two channels are equal, so they must be exactly equal.
        return pixels.round() if "hsv" in self.network.palette.streams else pixels

    def prepare_input(self, images: Tensor) -> Tensor:
        """Convert uint8 `images` [N, H, W, 3] to this pipeline's input [N, 3, H, W]."""
        return self.input_palette(images.permute(0, 3, 1, 2).float())[0].contiguous()


def split_feeds(session: Any, images: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Split `images` [N, 3, H, W] into inputs for `session`; repeat images to fill a batch."""
    batch_size = session.get_inputs()[0].shape[0]
    if not isinstance(batch_size, int):
        return [{"images": images}]
    return [
        {"images": np.resize(images[start : start + batch_size], (batch_size, *images.shape[1:]))}
        for start in range(0, len(images), batch_size)
    ]


def run_export(session: Any, images: np.ndarray) -> np.ndarray:
    """Return the features [N, D] of `images` [N, 3, H, W] from the ONNX Runtime `session`."""
    features = [session.run(None, feed)[0] for feed in split_feeds(session, images)]
    return np.concatenate(features)[: len(images)]


def _build_resize_matrix(input_length: int, output_length: int) -> Tensor:
    """Return antialiased bilinear resizing of one axis as a matrix [input_length, output_length].

    Few runtimes support antialiasing in their Resize operator.
    """
    identity, shape = torch.eye(input_length)[None, None], (input_length, output_length)
    return F.interpolate(identity, shape, mode="bilinear", antialias=True)[0, 0]
