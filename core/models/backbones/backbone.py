"""One interface to timm's models and AlexNet: images in, a feature map and a class token out."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import timm
import torch
from timm.layers import Format
from torch import Tensor, nn

from greyreid.core.config.schema import Architecture
from greyreid.core.data.loading.pillow import Size
from greyreid.core.models.backbones.bodies import (
    UnsupportedSettingsError,
    create_body,
    get_patch_size,
    rewrite_strided_pointwise_convs,
    validate_backbone_name,
)
from greyreid.core.models.backbones.output import BackboneOutput
from greyreid.core.models.checkpoints import load_pretrained
from greyreid.core.runtime.devices import autocast_to_input_dtype
from greyreid.core.runtime.errors import UserError, summarize_error
from greyreid.kernels.normalize import IMAGENET_MEAN, IMAGENET_STD

# Large enough that each downsampling stage sees a different input height.
_STRIDE_PROBE_SIZE = (128, 64)


class Backbone(nn.Module):
    """Maps images [N, 3, H, W] to a `BackboneOutput`, and computes in the dtype of the images.

    Args:
        spec: The `model` settings.
        size: The input (height, width).
        pretrained: True to download the published weights, or the path of a checkpoint.

    Attributes:
        body: The timm or torchvision model.
        output_shape: [C, h, w] of the feature map at `size`.
        mean: The per-channel input mean: `spec.mean`, or else that of the published weights.
        std: The per-channel input standard deviation, selected likewise.
    """

    def __init__(self, spec: Architecture, size: Size, pretrained: bool | str = False) -> None:
        super().__init__()
        self.name, self.size = spec.backbone, size
        self.body = create_body(spec, size, download=pretrained is True)
        self.has_patch_tokens = hasattr(self.body, "patch_embed")
        self.returns_class_token = spec.class_token
        self._fused_forward: Callable[[nn.Module, Tensor], Tensor] | None = None
        if spec.class_token and getattr(self.body, "cls_token", None) is None:
            raise UserError(f"{self.name} has no class token; set model.class_token=false")
        if spec.last_stride == 1 and not self.has_patch_tokens:
            self._remove_last_stride(size)
        rewrite_strided_pointwise_convs(self.body)
        self.output_shape = self._probe_output_shape(size)
        pretrained_config = getattr(self.body, "pretrained_cfg", {})
        self.mean = spec.mean or tuple(pretrained_config.get("mean", IMAGENET_MEAN))
        self.std = spec.std or tuple(pretrained_config.get("std", IMAGENET_STD))
        if isinstance(pretrained, str):
            load_pretrained(self.body, spec.backbone, pretrained)

    @property
    def channels(self) -> int:
        """The number of channels, C, of the feature map and of the class token."""
        return self.output_shape[0]

    def forward(self, images: Tensor) -> BackboneOutput:
        body: Any = self.body
        if self._fused_forward and images.dtype == torch.bfloat16 and self._is_fully_training():
            return BackboneOutput(self._fused_forward(body, images))
        with autocast_to_input_dtype(images):
            if not self.has_patch_tokens:
                return BackboneOutput(getattr(body, "forward_features", body)(images))
            # Models without prefix tokens do not accept this option.
            options = {"return_prefix_tokens": True} if self.returns_class_token else {}
            (last_block,) = body.forward_intermediates(
                images, indices=1, norm=True, intermediates_only=True, **options
            )
        if not self.returns_class_token:
            return BackboneOutput(last_block)
        patch_tokens, prefix_tokens = last_block
        return BackboneOutput(patch_tokens, prefix_tokens[:, 0])

    def enable_fused_kernels(self) -> bool:
        """Use the fused GPU kernels for bf16 training, and return whether `body` supports them."""
        from greyreid.kernels.resnet.network import can_fuse, compute_fused_features

        self._fused_forward = compute_fused_features if can_fuse(self.body) else None
        return self._fused_forward is not None

    def validate_input_size(self) -> None:
        """Raise `UserError` for settings that would run, but pool the wrong axes or drop pixels."""
        channels, _, last_dim = self.output_shape
        if channels != last_dim == getattr(self.body, "num_features", None):
            raise UserError(
                f"{self.name} returns its feature map with channels last, which is not supported; "
                "choose another model.backbone"
            )
        self._validate_patch_alignment(self.size, "data.size")

    def enable_input_size(self, size: Size) -> None:
        """Allow training on inputs of `size` too, by interpolating the position embeddings."""
        self._validate_patch_alignment(size, "data.early_size")
        body: Any = self.body
        if hasattr(body, "dynamic_img_size"):  # equivalent to timm's constructor option
            body.dynamic_img_size = True
            body.patch_embed.strict_img_size = body.patch_embed.flatten = False
            body.patch_embed.output_fmt = Format.NHWC
        try:
            self._probe_output_shape(size)
        except UnsupportedSettingsError as error:
            raise UserError(
                f"{self.name} does not support a second input size, {_format_size(size)} "
                f"({error}); set data.early_size=null"
            ) from None

    def _validate_patch_alignment(self, size: Size, setting: str) -> None:
        patch_size = get_patch_size(self.body)
        sides = list(zip(size, patch_size, strict=True))
        if not any(side % step for side, step in sides):
            return
        smaller = tuple(max(1, side // step) * step for side, step in sides)
        larger = tuple(-(-side // step) * step for side, step in sides)
        raise UserError(
            f"{setting}={_format_size(size)} is not a multiple of the {patch_size[0]}×"
            f"{patch_size[1]} patches of {self.name}, so pixels at the edge would be ignored; "
            f"set {setting}={_format_size(smaller)} or {_format_size(larger)}"
        )

    def _is_fully_training(self) -> bool:
        return all(layer.training for layer in self.body.modules())

    def _probe_output_shape(self, size: Size) -> torch.Size:
        """Return the feature map's shape [C, h, w] for an input of `size`."""
        try:
            with torch.no_grad():
                shape = self.eval()(torch.zeros(1, 3, *size)).merge_tokens().shape
        except Exception as error:  # timm's models reject a size with many exception types
            raise UnsupportedSettingsError(summarize_error(error)) from None
        finally:
            self.train()
        if len(shape) != 4:
            raise UnsupportedSettingsError("its output has no spatial dimensions")
        return shape[1:]

    def _remove_last_stride(self, size: Size) -> None:
        """Set stride 1 in the last downsampling block, including its shortcut."""
        strided_layers = {
            layer: name
            for name, layer in self.body.named_modules()
            if getattr(layer, "stride", None) in (2, (2, 2)) and not list(layer.children())
        }
        input_heights: dict[nn.Module, int] = {}

        def record_height(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            input_heights[layer] = inputs[0].shape[2]

        hooks = [layer.register_forward_pre_hook(record_height) for layer in strided_layers]
        try:
            self._probe_output_shape(_STRIDE_PROBE_SIZE)
        except UnsupportedSettingsError:
            input_heights.clear()
            self._probe_output_shape(size)
        for hook in hooks:
            hook.remove()
        for layer, height in input_heights.items():
            if height != min(input_heights.values()):
                continue
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
                if layer.kernel_size[0] % 2 == 0:
                    layer.padding = "same"
            else:  # a pooling layer
                self.body.set_submodule(strided_layers[layer], nn.Identity())


def find_backbones(module: nn.Module) -> list[Backbone]:
    """Return every `Backbone` among the submodules of `module`."""
    return [child for child in module.modules() if isinstance(child, Backbone)]


def build_backbone(spec: Architecture, size: Size, pretrained: bool | str) -> Backbone:
    """Construct `Backbone(spec, size, pretrained)`.

    Raises:
        UserError: If the settings are unsupported. The message suggests settings that work.
    """
    validate_backbone_name(spec.backbone)
    try:
        return Backbone(spec, size, pretrained)
    except UnsupportedSettingsError as error:
        raise UserError(
            f"{spec.backbone} returns no feature map for data.size={_format_size(size)} and "
            f"model.last_stride={spec.last_stride} ({error}); {_suggest_settings(spec, size)}"
        ) from None


def _suggest_settings(spec: Architecture, size: Size) -> str:
    """Try common input sizes and strides, and describe the first combination that works."""
    pretrained_config = timm.get_pretrained_cfg(spec.backbone)
    native_size = pretrained_config.input_size[1:] if pretrained_config else (224, 224)
    sizes = dict.fromkeys([size, (256, 128), (384, 128), native_size])
    for candidate_size, stride in product(sizes, dict.fromkeys((spec.last_stride, 2))):
        with suppress(UnsupportedSettingsError, UserError):
            candidate_spec = spec.model_copy(update={"last_stride": stride})
            Backbone(candidate_spec, candidate_size).validate_input_size()
            overrides = []
            if candidate_size != size:
                overrides.append(f"data.size={_format_size(candidate_size)}")
            if stride != spec.last_stride:
                overrides.append("model.last_stride=2")
            return f"it runs with {' '.join(overrides)}"
    return "choose another model.backbone"


def _format_size(size: tuple[int, ...]) -> str:
    return f"[{size[0]},{size[1]}]"
