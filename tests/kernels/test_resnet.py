"""Compares the fused ResNet with timm's implementation in float64."""

import copy

import pytest
import timm
import torch
from timm.models.resnet import Bottleneck, ResNet

from greyreid.kernels.resnet.network import can_fuse, compute_fused_features
from tests.support import needs_gpu

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", ["triton"], indirect=True)]


def randomize_norms(model):
    """timm initialises each block's last scale to 0, which would mask errors in the block."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.1, 0.6).data[::5] *= -1
            torch.nn.init.normal_(layer.bias, std=0.2)
    return model.to(memory_format=torch.channels_last)


def run_training_pass(model, forward, images):
    """Return the feature map, the gradients and the running statistics, by name."""
    model = copy.deepcopy(model)
    feature_map = forward(model, images)
    loss_weights = torch.randn(feature_map.shape[:2], generator=torch.Generator().manual_seed(0))
    (feature_map.mean((2, 3)) * loss_weights.to(feature_map)).sum().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"feature_map": feature_map.detach()} | gradients | dict(model.named_buffers())


def compute_relative_errors(model, forward, images):
    float64_model = copy.deepcopy(model).double()
    expected = run_training_pass(float64_model, ResNet.forward_features, images.double())
    actual = run_training_pass(model, forward, images)
    return {
        name: float(x.double().dist(actual[name]) / x.double().norm())
        for name, x in expected.items()
    }


def test_fused_features_gradients_and_statistics_match_timm(device):
    model = ResNet(Bottleneck, (2, 1, 1, 1), 0, channels=(4, 6, 4, 4))
    model.layer4[0].conv2.stride = model.layer4[0].downsample[0].stride = (1, 1)
    model = randomize_norms(model).to(device)
    assert can_fuse(model)
    images = torch.randn(3, 3, 38, 20, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        errors = compute_relative_errors(model, compute_fused_features, images)
    assert max(errors.values()) < 1e-3, errors


@needs_gpu
@pytest.mark.parametrize("name", ["resnet50", "resnext50_32x4d"])
def test_fused_bf16_error_is_comparable_to_autocast(device, name):
    def run_with_autocast(model, images):
        with torch.autocast("cuda", torch.bfloat16):
            return model.forward_features(images)

    model = randomize_norms(timm.create_model(name, num_classes=0)).cuda()
    images = torch.randn(13, 3, 211, 77, device=device).bfloat16()
    fused = compute_relative_errors(model, compute_fused_features, images)
    autocast = compute_relative_errors(model, run_with_autocast, images)
    assert not {k: (e, autocast[k]) for k, e in fused.items() if not e < 1.5 * autocast[k] + 0.01}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("resnet26", {}, True),
        ("resnet18", {}, False),
        ("resnet26d", {}, False),
        ("seresnet50", {}, False),
        ("resnet26", {"drop_path_rate": 0.1}, False),
        ("resnet26", {"act_layer": "silu"}, False),
        ("resnet26", {"act_layer": torch.nn.Identity}, False),
        ("resnet26", {"down_kernel_size": 3}, False),
        ("resnetblur50", {}, False),
        ("resnet50_gn", {}, False),
        ("test_vit", {}, False),
    ],
)
def test_only_plain_bottleneck_resnets_are_fused(device, name, options, expected):
    with torch.device("meta"):
        assert can_fuse(timm.create_model(name, **options)) == expected
