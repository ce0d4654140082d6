"""Creates the timm or torchvision model that a `Backbone` wraps as its `body`."""

import difflib
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from greyreid.core.config.schema import Architecture
from greyreid.core.data.loading.pillow import Size
from greyreid.core.runtime.errors import UserError, summarize_error


class UnsupportedSettingsError(Exception):
    """The model cannot be built, or returns no feature map, with these settings.

    Callers translate it to a `UserError` that suggests other settings.
    """


def validate_backbone_name(name: str) -> None:
    """Raise `UserError` unless `name` is `alexnet`, or a timm model with a valid weights tag."""
    if name != "alexnet" and not timm.is_model(name):
        nearest = difflib.get_close_matches(name[:80], timm.list_models(), n=1, cutoff=0)[0]
        raise UserError(f"model.backbone: timm has no {name!r}; did you mean {nearest}?")
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag after the dot
        raise UserError(f"model.backbone: {summarize_error(error)}") from None


def create_body(spec: Architecture, size: Size, download: bool) -> nn.Module:
    """Create `spec.backbone` for inputs of `size`, with its published weights if `download`."""
    try:
        if spec.backbone == "alexnet":
            weights = "IMAGENET1K_V1" if download else None
            return torchvision.models.alexnet(weights=weights).features
        return _create_timm_model(spec, size, download)
    except Exception as error:  # timm and the hub's client raise many exception types
        if not download:
            raise UnsupportedSettingsError(summarize_error(error)) from None
        create_body(spec, size, download=False)  # raises if the settings are the actual cause
        raise UserError(
            f"could not download the weights of {spec.backbone} ({summarize_error(error)}). "
            "On a node without network access, copy the weights file to it and set "
            "model.pretrained=FILE"
        ) from None


def get_patch_size(body: nn.Module) -> tuple[int, ...]:
    """Return the (height, width) of `body`'s non-overlapping input patches, or else (1, 1)."""
    stem = next((layer for layer in body.modules() if type(layer) is nn.Conv2d), None)
    if stem is None or stem.in_channels != 3:
        return (1, 1)
    is_patch_embedding = stem.stride == stem.kernel_size and not any(stem.padding)
    return stem.stride if is_patch_embedding else (1, 1)


def rewrite_strided_pointwise_convs(body: nn.Module) -> None:
    """Replace the stride of 1×1 convolutions with few input channels by equivalent subsampling.

    Such a layer, as in FastViT's stem, corrupts memory in oneDNN's channels-last backward pass
    (torch 2.14).
    """
    for layer in body.modules():
        if type(layer) is not nn.Conv2d or layer.in_channels >= 16:
            continue
        if (layer.kernel_size, layer.stride, layer.padding) == ((1, 1), (2, 2), (0, 0)):
            layer.stride = (1, 1)
            layer.register_forward_pre_hook(_subsample_input)


def _subsample_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., ::2, ::2].contiguous(memory_format=torch.channels_last)


def _create_timm_model(spec: Architecture, size: Size, download: bool) -> nn.Module:
    options: dict[str, Any] = {"drop_path_rate": spec.drop_path or None}  # timm omits None values
    pretrained_config = timm.get_pretrained_cfg(spec.backbone)
    if pretrained_config and pretrained_config.fixed_input_size:
        options["img_size"] = size
    model = timm.create_model(spec.backbone, pretrained=download, num_classes=0, **options)
    if isinstance(model, timm.models.VGG):
        model.set_submodule("pre_logits", nn.Identity())  # 120 million unused parameters
    return model
