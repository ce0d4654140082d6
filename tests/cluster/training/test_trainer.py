"""The training loop matches plain PyTorch, in each precision and with each kernel backend."""

import pytest
import torch

from greyreid.cluster import train
from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.runs.checkpoints import load_checkpoint
from greyreid.cluster.training import deepspeed_phase
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches
from greyreid.core.methods.greyreid.method import GreyReID
from greyreid.core.methods.optimizers import build_optimizer, get_lr_multiplier
from greyreid.core.runtime import devices
from tests.cluster.training.methods import Unlabelled
from tests.support import (
    HAS_GPU,
    NO_TEST_SPLIT,
    TINY,
    assert_same_weights,
    load_weights,
    read_metric,
)
from tests.updates import assert_same_updates, assert_updates_close, rebuild_initial_weights

pytestmark = pytest.mark.slow
needs_cpu = pytest.mark.skipif(HAS_GPU, reason="compares with CPU arithmetic")

SINGLE_STREAM = [*TINY, "model.streams=[rgb]", "model.widths=[64]", "batch.identities=8"]


@needs_cpu
def test_trainer_matches_a_plain_pytorch_loop(synthetic_dataset, reference_run):
    config = load_recipe("greyreid", TINY)
    torch.manual_seed(config.seed)
    method = GreyReID(config, read_data(synthetic_dataset).train, torch.device("cpu"), fresh=True)
    initial = rebuild_initial_weights(reference_run)
    torch.testing.assert_close(initial, dict(method.network.state_dict()), atol=0, rtol=0)
    optimizer = build_optimizer(torch.nn.ModuleDict(method.phases[0].modules), config)
    for step, batch in enumerate(load_batches(method, range(4))):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * get_lr_multiplier(config.optimizer, step, 4)
        optimizer.zero_grad()
        sum(method.losses(batch).values()).backward()
        optimizer.step()
    actual, expected = load_weights(reference_run), dict(method.network.state_dict())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_updates_close(actual, expected, initial, 1e-2)


@needs_cpu
def test_triton_kernels_produce_the_same_updates(
    synthetic_dataset, reference_run, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        train("greyreid", synthetic_dataset, tmp_path, [*TINY, NO_TEST_SPLIT])
    assert_same_weights(tmp_path, reference_run, 1e-4)
    assert_same_updates(tmp_path, reference_run, 1e-2)


@pytest.fixture(scope="module")
def fp32_losses(synthetic_dataset, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("fp32")
    train("greyreid", synthetic_dataset, run_directory, [*SINGLE_STREAM, NO_TEST_SPLIT])
    return read_metric(run_directory, "loss")


def test_bf16_losses_follow_fp32(synthetic_dataset, fp32_losses, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_bf16", lambda device: True)  # emulated if necessary
    train(
        "greyreid",
        synthetic_dataset,
        tmp_path,
        [*SINGLE_STREAM, NO_TEST_SPLIT, "train.precision=bf16"],
    )
    assert read_metric(tmp_path, "loss") != fp32_losses
    assert read_metric(tmp_path, "loss") == pytest.approx(fp32_losses, rel=0.05)


@pytest.mark.long
def test_compiled_losses_follow_eager(synthetic_dataset, fp32_losses, tmp_path):
    torch._dynamo.utils.counters.clear()
    train(
        "greyreid",
        synthetic_dataset,
        tmp_path,
        [*SINGLE_STREAM, NO_TEST_SPLIT, "train.compile=true"],
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert read_metric(tmp_path, "loss") == pytest.approx(fp32_losses, rel=1e-3)


def test_validation_is_logged_and_agrees_between_backends(synthetic_dataset, tmp_path):
    """On a CPU, the default `train.compile=auto` evaluates with OpenVINO."""
    settings = [*TINY, "model.streams=[rgb]", "model.widths=[64]", NO_TEST_SPLIT]
    settings += ["data.val_fraction=0.25", "train.eval_every=2", "train.log_every=2"]
    train(
        "greyreid",
        synthetic_dataset,
        auto_run := tmp_path / "auto",
        [*settings, "train.compile=auto"],
    )
    train("greyreid", synthetic_dataset, eager_run := tmp_path / "eager", settings)
    assert len(read_metric(auto_run, "val/mAP")) == 2
    assert read_metric(auto_run, "val/mAP") == pytest.approx(
        read_metric(eager_run, "val/mAP"), abs=0.01
    )
    assert (auto_run / "data.csv").read_text().count(",train,yes,") == 24


@needs_cpu
def test_fp16_loss_scale_is_restored(synthetic_dataset, tmp_path, monkeypatch, stop_after):
    """The first step overflows, which halves the scale and skips an update."""

    def compute_losses(self, batch, original=Unlabelled.losses):
        loss = original(self, batch)["triplet"]
        loss.register_hook(lambda gradient: gradient * (1 if batch.step else torch.inf))
        return {"triplet": loss}

    monkeypatch.setattr(Unlabelled, "losses", compute_losses)
    monkeypatch.setattr(deepspeed_phase, "get_compute_dtype", lambda *_: torch.float16)
    settings = [*TINY, f"method={Unlabelled.__module__}:Unlabelled", "optimizer.name=adamw"]
    settings.append(NO_TEST_SPLIT)
    train("greyreid", synthetic_dataset, tmp_path / "reference", settings)
    stop_after(2)
    with pytest.raises(Stopped):
        train("greyreid", synthetic_dataset, tmp_path / "resumed", settings)
    train("greyreid", synthetic_dataset, tmp_path / "resumed", settings)
    tensors = load_checkpoint(tmp_path / "resumed", 4).tensors
    scaler_state = deepspeed_phase.select_prefix(tensors, "triplet/scaler")
    assert scaler_state == {"scale": 2**15, "growth_tracker": 3, "update_count": 3}
    assert_same_weights(tmp_path / "resumed", tmp_path / "reference")
