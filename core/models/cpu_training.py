"""Switches layers to equivalent implementations whose backward pass is faster on a CPU."""

import torch
from torch import Tensor, nn


def tune_for_cpu(module: nn.Module) -> None:
    """Modify `module` in place. Its state dict is unchanged."""
    unfuse_attention(module)  # the fused backward pass would take a quarter of a step
    for layer in module.modules():
        if type(layer) is nn.Conv2d and layer.groups > 1 and layer.kernel_size[1] > 3:
            layer.__class__ = _Float32Conv


def unfuse_attention(module: nn.Module) -> None:
    """Make timm's attention layers in `module` use explicit matrix products instead of SDPA."""
    for layer in module.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = False  # type: ignore[assignment]


class _Float32Conv(nn.Conv2d):
    """Ignores autocast: oneDNN's bf16 gradient of a large depthwise kernel is up to 25× slower."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float()).to(input.dtype)
