"""Training transformers: layer-wise learning rates, frozen layers and progressive resizing."""

import pytest
import torch

from greyreid.core import UserError
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches
from greyreid.core.methods.greyreid import GreyReID
from greyreid.core.methods.optimizers import build_optimizer
from tests.support import TINY_VIT

OPTIMIZER_SETTINGS = [
    *("optimizer.lr=1", "optimizer.head_lr=3", "optimizer.layer_decay=0.5"),
    *("optimizer.weight_decay=0.1", "optimizer.decay_norms=false"),
]


def build_method(data, *settings):
    config = load_recipe("greyreid", [*TINY_VIT, "data.decoder=pillow", *settings])
    return GreyReID(config, read_data(data).train, torch.device("cpu"), fresh=False)


def get_hyperparameters(data, *settings):
    """Return (learning rate, weight decay) by parameter name; None for a frozen parameter."""
    method = build_method(data, *OPTIMIZER_SETTINGS, *settings)
    groups = build_optimizer(method.network, method.config).param_groups
    by_parameter = {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    return {
        name.removeprefix("backbones.0.body."): by_parameter.get(parameter)
        for name, parameter in method.network.named_parameters()
    }


def test_layer_decay_applies_and_weight_decay_skips_norms_and_embeddings(synthetic_dataset):
    actual = get_hyperparameters(synthetic_dataset, "model.pretrained=true")
    assert actual["blocks.5.mlp.fc1.weight"] == (1, 0.1)
    assert actual["blocks.4.attn.qkv.weight"] == (0.5, 0.1)
    assert actual["blocks.4.norm1.weight"] == (0.5, 0)
    assert actual["pos_embed"] == actual["cls_token"] == (0.5**6, 0)
    assert actual["heads.rgb.norm.weight"] == (3, 0)


def test_norm_lr_applies_to_backbone_norms_and_biases(synthetic_dataset):
    actual = get_hyperparameters(synthetic_dataset, "optimizer.norm_lr=7")
    assert actual["blocks.4.norm1.weight"] == actual["blocks.0.attn.qkv.bias"] == (7, 0)
    assert actual["pos_embed"] == (1, 0) and actual["heads.rgb.norm.weight"] == (3, 0)


def test_early_layers_are_frozen_only_if_pretrained(synthetic_dataset):
    freeze = "optimizer.freeze=0.45"  # three of the seven layers: the stem and two blocks
    actual = get_hyperparameters(synthetic_dataset, freeze, "model.pretrained=true")
    frozen_names = [name for name, values in actual.items() if values is None]
    assert {name.split(".")[1] for name in frozen_names if name.startswith("blocks")} == {"0", "1"}
    assert "pos_embed" in frozen_names
    assert {lr for lr, _ in get_hyperparameters(synthetic_dataset, freeze).values()} == {1, 3}


def test_input_size_increases_and_rebuilt_network_matches_at_full_size(synthetic_dataset):
    method = build_method(synthetic_dataset)
    batches = list(load_batches(method, range(4)))
    assert [batch.images.shape[1:3] for batch in batches] == [(32, 16)] * 2 + [(64, 32)] * 2
    assert all(batch.augmentation[:, 4].max() <= batch.images.shape[1] for batch in batches)
    rebuilt = type(method.network)(method.network.spec, (64, 32)).eval()
    rebuilt.load_state_dict(method.network.state_dict())
    views = batches[-1].views
    torch.testing.assert_close(method.network.eval()(views), rebuilt(views))
    assert rebuilt.widths == {"rgb": 128, "grey": 128} and len(rebuilt.backbones) == 1


@pytest.mark.parametrize(
    ("settings", "suggestion"),
    [
        (["data.early_size=[40,16]"], r"data\.early_size=\[32,16\] or \[48,16\]"),
        (["model.backbone=swin_tiny_patch4_window7_224", "model.class_token=false"], "=null"),
    ],
)
def test_unsupported_early_size_is_rejected(synthetic_dataset, settings, suggestion):
    with pytest.raises(UserError, match=suggestion):
        build_method(synthetic_dataset, *settings)
