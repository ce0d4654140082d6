"""`model.pretrained=FILE` loads every backbone tensor, or raises an error."""

import os

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from greyreid.core import UserError
from greyreid.core.config.schema import Architecture
from greyreid.core.models.backbones.backbone import build_backbone


def add_prefix(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def drop_classifier(weights):
    return {name: tensor for name, tensor in weights.items() if not name.startswith("fc.")}


def load_body(path, backbone="test_resnet"):
    return build_backbone(Architecture(backbone=backbone), (64, 32), str(path)).body


CHECKPOINT_BUILDERS = {
    "fast-reid": lambda w: {
        "model": add_prefix("backbone.", drop_classifier(w))
        | {"heads.weight": torch.ones(9, 4), "pixel_mean": torch.ones(3)},
        "optimizer": {"state": {}},
        "metric": np.float64(0.9),
    },
    "torchreid": lambda w: {
        "state_dict": add_prefix(
            "module.", drop_classifier(w) | {"classifier.weight": torch.ones(9, 4)}
        ),
        "rank1": np.float32(0.9),
        "epoch": 60,
    },
    "layumi": lambda w: (
        add_prefix("model.", w) | {"classifier.add_block.0.weight": torch.ones(9, 4)}
    ),
    "torchvision": lambda w: {k: v for k, v in w.items() if "num_batches" not in k},
}


@pytest.fixture(scope="module")
def state_dict():
    return timm.create_model("test_resnet", zero_init_last=False).state_dict()


@pytest.mark.parametrize("toolkit", [*CHECKPOINT_BUILDERS, "safetensors"])
def test_checkpoint_loads_every_backbone_tensor(state_dict, tmp_path, toolkit):
    path = tmp_path / "model.pth.tar-60"
    if toolkit == "safetensors":
        save_file(state_dict, path)
    else:
        torch.save(CHECKPOINT_BUILDERS[toolkit](state_dict), path)
    actual = dict(load_body(path).state_dict())
    torch.testing.assert_close(actual, drop_classifier(state_dict), atol=0, rtol=0)


def test_legacy_serialization_format_is_rejected(state_dict, tmp_path):
    torch.save(state_dict, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match=r"format of PyTorch before 1\.6"):
        load_body(tmp_path / "old.pth")


@pytest.mark.parametrize(
    ("backbone", "extra_weights", "problem"),
    [
        ("resnet18", {}, "are missing"),
        ("test_resnet", {"layer1.2.conv1.weight": torch.ones(1)}, "are unexpected"),
        ("test_resnet", {"NL_2.0.g.weight": torch.ones(1)}, "are unexpected"),
        ("test_resnet", {"conv1.0.weight": torch.ones(16, 1, 3, 3)}, "a different shape"),
    ],
)
def test_mismatched_weights_are_rejected(state_dict, tmp_path, backbone, extra_weights, problem):
    torch.save(state_dict | extra_weights, tmp_path / "w.pth")
    with pytest.raises(UserError, match=rf"does not match model\.backbone={backbone}.*{problem}"):
        load_body(tmp_path / "w.pth", backbone)


def test_position_embeddings_are_resized(tmp_path):
    weights = timm.create_model("test_vit").state_dict()
    save_file(weights, tmp_path / "w")
    body = load_body(tmp_path / "w", "test_vit")
    assert torch.equal(body.cls_token, weights["cls_token"]) and body.pos_embed.shape[1] == 9


def test_pickled_code_is_not_run(state_dict, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": state_dict, "extra": Payload()}, tmp_path / "w.pth")
    with pytest.raises(UserError, match="would run"):
        load_body(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_greyreid_weights_are_redirected_to_model_init(trained_run):
    with pytest.raises(UserError, match=r"model\.init"):
        load_body(trained_run / "model/model.safetensors")
