"""Runs a timm ResNet on the fused layers, using the model's existing modules and parameters."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models import resnet
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from greyreid.kernels.resnet.layers import (
    Bottleneck,
    NormRelu,
    ParameterGradients,
    flatten_pixels,
    to_nchw,
    to_nhwc,
)
from greyreid.kernels.resnet.norm_triton import compute_partial_sums
from greyreid.kernels.resnet.pool_triton import compute_max_pool_backward, compute_max_pool_forward

_SUPPORTED_TYPES = {
    nn.Sequential,
    resnet.Bottleneck,
    nn.Conv2d,
    nn.BatchNorm2d,
    nn.ReLU,
    nn.Identity,
}


def can_fuse(model: Any) -> bool:
    """Return whether `model` is an unmodified bottleneck ResNet, such as ResNet-50 or ResNeXt."""
    if type(model) is not resnet.ResNet or type(model.conv1) is not nn.Conv2d:
        return False
    stages = _get_stages(model)
    layers = [layer for parent in (model.conv1, model.bn1, *stages) for layer in parent.modules()]
    return (
        type(model.maxpool) is nn.MaxPool2d
        and type(model.act1) is nn.ReLU
        and all(type(layer) in _SUPPORTED_TYPES for layer in layers)
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
        and all(layer.momentum for layer in layers if type(layer) is nn.BatchNorm2d)
        and all(_is_supported_stage(stage) for stage in stages)
    )


def compute_fused_features(model: Any, images: Tensor) -> Tensor:
    """Return `model.forward_features(images)` for training mode, in the dtype of `images`."""
    conv, norm = model.conv1, model.bn1
    with torch.cuda.device_of(images), torch.autocast("cuda", enabled=False):
        x = F.conv2d(images, conv.weight.to(images.dtype), None, conv.stride, conv.padding)
        x = _FusedStem.apply(to_nhwc(x), norm, norm.weight, norm.bias)
        for stage in _get_stages(model):
            x = _FusedStage.apply(x, stage, *stage.parameters())
    return to_nchw(x)


def _get_stages(model: Any) -> list[Any]:
    return [model.layer1, model.layer2, model.layer3, model.layer4]


def _is_supported_stage(stage: Any) -> bool:
    """The stage must consist of bottlenecks, the first with a 1×1 convolution-norm shortcut."""
    if stage[0].downsample is None:
        return False
    kernel_sizes = [getattr(layer, "kernel_size", None) for layer in stage[0].downsample]
    return kernel_sizes == [(1, 1), None] and all(type(b) is resnet.Bottleneck for b in stage)


class _FusedStem(torch.autograd.Function):
    """BatchNorm, ReLU and max-pooling of `x` [N, H, W, C]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: nn.BatchNorm2d, *parameters: Tensor) -> Tensor:
        ctx.layer = NormRelu(flatten_pixels(x), norm)
        ctx.input_shape, ctx.parameters = x.shape, parameters
        pooled, ctx.argmax_indices = compute_max_pool_forward(x, ctx.layer.stats)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients: ParameterGradients = {}
        grad_relu = compute_max_pool_backward(
            grad_output.contiguous(), ctx.argmax_indices, ctx.input_shape
        )
        grad_x = ctx.layer.backward(flatten_pixels(grad_relu), gradients).view(ctx.input_shape)
        return grad_x, None, *(gradients[parameter] for parameter in ctx.parameters)


class _FusedStage(torch.autograd.Function):
    """A sequence of blocks. In the backward pass, each applies the previous block's ReLU mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stage: nn.Sequential, *parameters: Tensor) -> Tensor:
        ctx.blocks, ctx.input_shape, ctx.parameters = [], x.shape, parameters
        for block in stage:
            ctx.blocks.append(Bottleneck(x, block))
            x = ctx.blocks[-1].output
        return x.detach()  # `ctx` references `x`, so returning it would create a reference cycle

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients: ParameterGradients = {}
        masked = flatten_pixels(
            torch.ops.aten.threshold_backward(grad_output, ctx.blocks[-1].output, 0).contiguous()
        )
        block_grads: tuple[Tensor, ...] = masked, compute_partial_sums(masked)[:, 0].sum(0)
        for block in reversed(ctx.blocks):
            block_grads = block.backward(*block_grads, gradients)
        grad_x = block_grads[0].view(ctx.input_shape)
        return grad_x, None, *(gradients[p].view_as(p) for p in ctx.parameters)
