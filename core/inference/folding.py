"""Folds each BatchNorm layer into the preceding convolution, for inference."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

_MAX_RELATIVE_ERROR = 1e-4


@torch.no_grad()
def fold_batchnorm(model: nn.Module, example: Tensor) -> nn.Module:
    """Return a folded copy of `model`, or `model` itself if folding changes its output.

    `model` must be in eval mode. The convolution-BatchNorm pairs are detected by running the
    input `example`, so any architecture is supported.
    """
    folded = copy.deepcopy(model)
    layer_names = {layer: name for name, layer in folded.named_modules()}
    conv_by_norm: dict[Any, Any] = {}
    last_conv: nn.Module | None = None
    last_conv_output: Tensor | None = None

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_conv, last_conv_output
        if isinstance(layer, nn.Conv2d):
            last_conv, last_conv_output = layer, output
        elif inputs[0] is last_conv_output and layer.running_var is not None:
            conv_by_norm[layer] = last_conv

    hooks = [
        layer.register_forward_hook(record_call)
        for layer in layer_names
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)
    ]
    expected = _flatten_output(folded(example))
    for hook in hooks:
        hook.remove()

    for norm, conv in conv_by_norm.items():
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight,
            conv.bias,
            norm.running_mean,
            norm.running_var,
            norm.eps,
            norm.weight,
            norm.bias,
        )
        # timm's `BatchNormAct2d` includes the activation, which must remain.
        folded.set_submodule(layer_names[norm], getattr(norm, "act", nn.Identity()))
    error = (_flatten_output(folded(example)) - expected).norm()
    return folded if error <= _MAX_RELATIVE_ERROR * expected.norm() else model


def _flatten_output(output: Tensor | tuple[Tensor | None, ...]) -> Tensor:
    tensors = output if isinstance(output, tuple) else (output,)
    return torch.cat([tensor.flatten() for tensor in tensors if tensor is not None])
