"""The PyTorch backend: for a GPU, and for networks that OpenVINO does not run on a CPU."""

import torch
from torch import Tensor, nn

from greyreid.core.inference.backends.base import BatchPlan, plan_serial_batches
from greyreid.core.inference.folding import fold_batchnorm
from greyreid.core.inference.pipeline import EmbeddingPipeline, make_inference_views
from greyreid.kernels.l2_norm import l2_normalize


class TorchBackend:
    """Runs `pipeline` eagerly. Its network is modified in place: BatchNorm layers are folded, and
    the weights move to `device` in channels-last order."""

    def __init__(
        self, pipeline: EmbeddingPipeline, device: torch.device, allow_low_precision: bool
    ) -> None:
        self._pipeline, self.device = pipeline, device
        network = pipeline.network
        example = torch.randn(1, 3, *network.size, generator=torch.Generator().manual_seed(0))
        if torch_network := network.torch_network:
            torch_network.backbones = nn.ModuleList(
                fold_batchnorm(backbone.cpu(), example) for backbone in torch_network.backbones
            )
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # fp16 has three more mantissa bits than bf16, which agreement with a CPU's features needs.
        self.precision = "fp16" if allow_low_precision and device.type == "cuda" else "fp32"

    def plan_batches(self, image_count: int) -> BatchPlan:
        return plan_serial_batches(self._pipeline.network.size, self.device)

    @torch.inference_mode()
    def embed_batch(self, images: Tensor, plan: BatchPlan) -> Tensor:
        pipeline = self._pipeline
        dtype = torch.float16 if self.precision == "fp16" else torch.float32
        views = make_inference_views(images, pipeline.network.palette, pipeline.grey, dtype)
        return l2_normalize(pipeline.network(views, pipeline.branches))
