"""A stored model that is used in training but never updated, such as a teacher."""

import torch
import torch.nn.functional as F
from torch import Tensor

from greyreid.core.methods.method import Batch
from greyreid.core.models.storage import StoredModel
from greyreid.core.runtime.files import StrPath
from greyreid.kernels import make_views
from greyreid.kernels.l2_norm import l2_normalize


class Frozen:
    """A stored model that stays in eval mode.

    It is not an `nn.Module`, so `train()` and optimisers cannot reach it. List its setting in the
    config's `model_keys`, so that the run inherits its provenance.

    Args:
        model: A run directory or a model directory.
        device: The device to run it on.
        trust_code: Whether to import the model's network class, if that is a custom one.
        flip: If False, disables the model's `flip_average`, which halves the cost.

    Attributes:
        embedding_dim: The feature dimension D.
    """

    def __init__(
        self, model: StrPath, device: torch.device, trust_code: bool = False, flip: bool = True
    ) -> None:
        self._network = StoredModel.from_directory(model).load_embedder(trust_code).to(device)
        if not flip and (layers := self._network.torch_network):
            layers.disable_flip_average()
        self.embedding_dim = sum(self._network.widths.values())

    @torch.no_grad()
    def describe(self, batch: Batch) -> Tensor:
        """Embed a batch, with its augmentation but at this model's size and normalisation.

        Args:
            batch: The batch, of which this rank holds n images.

        Returns:
            L2-normalised features [n, D], without gradients.
        """
        network, dtype = self._network, batch.views[0].dtype
        views = make_views(batch.images, network.palette, batch.augmentation)
        if views[0].shape[2:] != network.size:
            views = [F.interpolate(v, network.size, mode="bilinear", antialias=True) for v in views]
        return l2_normalize(network([view.to(dtype) for view in views]))

    def judge(self, pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Embed images differentiably, for a loss on generated pixels.

        Args:
            pixels: Float RGB images [N, 3, H, W] in the range 0 to 255, of any size.
            dtype: The dtype in which the backbone computes.

        Returns:
            L2-normalised features [N, D], whose gradients flow back to `pixels`.
        """
        resized = F.interpolate(pixels, self._network.size, mode="bilinear")
        return l2_normalize(self._network([v.to(dtype) for v in self._network.palette(resized)]))
