"""A backbone returns its feature map and class token, or raises an error with working settings."""

import re
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from greyreid.core import UserError
from greyreid.core.config.schema import Architecture
from greyreid.core.inference.folding import fold_batchnorm
from greyreid.core.inference.model import Model
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.core.models.backbones.backbone import Backbone, build_backbone
from tests.support import make_train_arguments

SIZE = (64, 32)


@pytest.mark.parametrize(
    ("name", "expected_shape"),
    [
        ("resnet50", (2048, 8, 4)),
        ("convnext_atto", (320, 8, 4)),
        ("mobilenetv3_small_100", (576, 8, 4)),
        ("vgg16", (512, 8, 4)),
        ("alexnet", (256, 7, 3)),
        ("vit_tiny_patch16_224", (192, 8, 4)),
        ("vit_small_patch14_dinov2", (384, 9, 4)),
        ("swin_tiny_patch4_window7_224", (768, 4, 2)),
    ],
)
@pytest.mark.slow
def test_feature_map_has_expected_shape_and_survives_batchnorm_folding(name, expected_shape):
    backbone, images = Backbone(Architecture(backbone=name), (128, 64)), torch.randn(2, 3, 128, 64)
    feature_map, class_token = backbone(images)  # This also updates the BatchNorm statistics.
    assert feature_map.shape[1:] == expected_shape and class_token is None
    feature_map.sum().backward()
    folded = fold_batchnorm(backbone.eval(), images[:1])
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())
    with torch.no_grad():
        torch.testing.assert_close(folded(images), backbone(images), atol=1e-3, rtol=1e-3)


def test_folding_is_skipped_if_it_changes_the_output():
    weight_standardized_conv = timm.layers.StdConv2d(3, 4, 3)
    model = torch.nn.Sequential(weight_standardized_conv, torch.nn.BatchNorm2d(4)).eval()
    model[1].running_var.fill_(9)
    assert fold_batchnorm(model, torch.randn(1, 3, 8, 8)) is model


def test_class_and_patch_tokens_are_returned_separately():
    backbone = Backbone(Architecture(backbone="test_vit", class_token=True), SIZE).eval()
    images = torch.randn(2, 3, *SIZE)
    output, tokens = backbone(images), backbone.body.forward_features(images)
    assert torch.equal(output.class_token, tokens[:, 0])
    assert torch.equal(output.feature_map.flatten(2).mT, tokens[:, 1:])
    assert torch.equal(output.merge_tokens().flatten(2).mT, tokens[:, 1:] + tokens[:, :1])


def test_class_token_setting_is_rejected_for_a_cnn():
    with pytest.raises(UserError, match="no class token"):
        Backbone(Architecture(backbone="test_resnet", class_token=True), SIZE)


def test_drop_path_is_active_only_in_training():
    backbone = Backbone(Architecture(backbone="test_vit", drop_path=0.5), SIZE)
    images = torch.randn(8, 3, *SIZE)
    assert not torch.equal(backbone(images).feature_map, backbone(images).feature_map)
    backbone.eval()
    assert torch.equal(backbone(images).feature_map, backbone(images).feature_map)


def test_normalization_defaults_to_that_of_the_published_weights():
    assert Backbone(Architecture(backbone="vit_tiny_patch16_224"), SIZE).mean == (0.5, 0.5, 0.5)


def test_failed_download_suggests_a_local_file(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"could not download.*model\.pretrained=FILE"):
        Backbone(Architecture(backbone="test_resnet"), SIZE, pretrained=True)


@pytest.mark.parametrize(
    ("name", "depth_options"),
    [
        ("edgenext_xx_small", {"depths": (1, 2, 1, 1)}),
        ("davit_tiny", {"depths": (1, 1, 1, 1)}),
        ("xcit_nano_12_p16_224", {"depth": 1}),
    ],
)
def test_backbones_that_access_layer_weights_directly_embed(monkeypatch, name, depth_options):
    # Each type of block remains, but is not repeated: tracing time grows with the depth.
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **depth_options))
    network = StreamNetwork(Architecture(backbone=name, streams=["rgb"], widths=[16]), SIZE).eval()
    pixels = torch.randint(256, (2, *SIZE, 3), dtype=torch.uint8)
    with torch.no_grad():
        expected = F.normalize(network(network.palette(pixels.permute(0, 3, 1, 2).float())))
    actual = Model(network, "cpu", precision="fp32").embed(pixels.numpy())
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["inception_v3", "coatnet_pico_rw_224", "vit_small_patch14_dinov2"]
)
@pytest.mark.slow
def test_settings_suggested_by_an_error_train(synthetic_dataset, tmp_path, cli, name):
    settings = [f"model.backbone={name}", "model.streams=[rgb]", "model.widths=[16]"]
    settings += ["batch.identities=2", "train.steps=1", "data.use_test=false", "data.size=[72,40]"]
    arguments = make_train_arguments(synthetic_dataset, tmp_path / "run", *settings)
    suggestion = cli(*arguments, code=2).split(";")[-1]
    cli(*arguments, *re.findall(r"\S+=\S+", suggestion))


def test_channels_last_feature_map_is_rejected(synthetic_dataset, tmp_path, cli):
    arguments = make_train_arguments(synthetic_dataset, tmp_path, "model.backbone=mambaout_femto")
    assert "channels last" in cli(*arguments, code=2)


def test_rewritten_strided_pointwise_conv_matches_timm_and_backpropagates():
    backbone = build_backbone(Architecture(backbone="fastvit_t8", last_stride=2), SIZE, False)
    timm_model = timm.create_model("fastvit_t8", num_classes=0)
    timm_model.load_state_dict(backbone.body.state_dict())
    images = torch.randn(4, 3, *SIZE)
    actual = backbone(images.contiguous(memory_format=torch.channels_last)).feature_map
    actual.square().sum().backward()
    torch.testing.assert_close(actual, timm_model.forward_features(images), atol=1e-3, rtol=1e-3)
