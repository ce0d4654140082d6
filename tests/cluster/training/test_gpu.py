"""CUDA graphs, fused kernels and fp16, compared with eager fp32 steps on a GPU."""

import pytest
import torch

from greyreid.cluster import train
from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.runs.checkpoints import load_checkpoint
from greyreid.cluster.training.step import TrainStep
from tests.cluster.training.methods import STAGED
from tests.support import (
    NO_TEST_SPLIT,
    TINY,
    TINY_AT_DEFAULTS,
    TINY_COLOR,
    TINY_CTGAN,
    TINY_SELF_TRAIN,
    TINY_STUDENT,
    TINY_VIT,
    assert_same_weights,
    needs_gpu,
    read_metric,
    use_default_execution,
)
from tests.updates import assert_same_updates

pytestmark = [pytest.mark.slow, needs_gpu]

TWELVE_STEPS = ["train.steps=12", NO_TEST_SPLIT]
SGD = ["optimizer.name=sgd", "optimizer.lr=1e-3"]
CUDA_GRAPHS = "train.compile=cuda-graphs"
REPLAYABLE = ["greyreid", "adamw", "vit", "color-sensitive", "ctgan", "self-train", "phases"]
# cuDNN's backward kernels are not deterministic. A stale input or learning rate gives about 1.
UPDATE_TOLERANCE = 0.05


@pytest.fixture
def variant(request, trained_run):
    """A recipe and its settings."""
    match request.param:
        case "adamw":
            return "greyreid", [*TINY, "optimizer.name=adamw", "optimizer.lr=1e-5"]
        case "vit":
            return "greyreid", [*TINY_VIT, *SGD, "model.drop_path=0.2"]
        case "color-sensitive":
            return request.param, [
                *TINY_COLOR,
                f"data.fakes={request.getfixturevalue('recolored_dataset')}",
            ]
        case "ctgan":
            return "ctgan", [*TINY_CTGAN, *SGD, f"ctgan.reid_model={trained_run}"]
        case "self-train":
            return "self-train", [*TINY_SELF_TRAIN, *SGD, f"model.init={trained_run}"]
        case "distill":
            return "distill", [*TINY_STUDENT, f"distill.teacher={trained_run}"]
        case "phases":
            return "greyreid", STAGED
    return "greyreid", [*TINY, *SGD]


@pytest.mark.parametrize("variant", REPLAYABLE, indirect=True)
def test_graph_replay_produces_the_same_updates(synthetic_dataset, tmp_path, monkeypatch, variant):
    recipe, settings = variant
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    train(recipe, synthetic_dataset, tmp_path / "eager", [*settings, *TWELVE_STEPS])
    assert not replays
    train(recipe, synthetic_dataset, tmp_path / "graph", [*settings, *TWELVE_STEPS, CUDA_GRAPHS])
    assert len(replays) >= 8
    assert_same_updates(tmp_path / "graph", tmp_path / "eager", UPDATE_TOLERANCE)


def test_graph_replay_resumes_across_phase_boundaries(synthetic_dataset, tmp_path, stop_after):
    train("greyreid", synthetic_dataset, tmp_path / "eager", STAGED)
    stop_after(4)
    with pytest.raises(Stopped):
        train("greyreid", synthetic_dataset, tmp_path / "graph", [*STAGED, CUDA_GRAPHS])
    train("greyreid", synthetic_dataset, tmp_path / "graph", [*STAGED, CUDA_GRAPHS])
    assert_same_updates(tmp_path / "graph", tmp_path / "eager", UPDATE_TOLERANCE)
    # The heads are only in the checkpoints. AdamW moves their weights by 3e-3 or more per step.
    actual, expected = (load_checkpoint(tmp_path / name, 12).tensors for name in ("graph", "eager"))
    for name in ("probe/weights/identity_head.weight", "camera/weights/camera_head.weight"):
        torch.testing.assert_close(actual[name], expected[name], atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", [*REPLAYABLE, "distill"], indirect=True)
def test_steps_do_not_synchronize_the_host(synthetic_dataset, tmp_path, monkeypatch, variant):
    original_step = TrainStep.run_phases

    def step_without_sync(self, batch, step):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        try:
            return original_step(self, batch, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainStep, "run_phases", step_without_sync)
    recipe, settings = variant
    train(recipe, synthetic_dataset, tmp_path, [*use_default_execution(settings), *TWELVE_STEPS])
    assert read_metric(tmp_path)[-1] == 12


def test_fused_bf16_graph_on_two_streams_resumes_exactly(synthetic_dataset, tmp_path, stop_after):
    settings = [*TINY_AT_DEFAULTS, *TWELVE_STEPS, "model.backbone=resnet26", CUDA_GRAPHS]
    train("greyreid", synthetic_dataset, tmp_path / "reference", settings)
    stop_after(5)
    with pytest.raises(Stopped):
        train("greyreid", synthetic_dataset, tmp_path / "resumed", settings)
    train("greyreid", synthetic_dataset, tmp_path / "resumed", settings)
    assert_same_weights(tmp_path / "resumed", tmp_path / "reference")


@pytest.mark.parametrize("compile_mode", ["false", "cuda-graphs"])
def test_fp16_converges_like_fp32(synthetic_dataset, tmp_path, compile_mode):
    settings = [*TINY, "batch.identities=8", "train.steps=60", "optimizer.lr=3e-3"]
    settings.append(f"train.compile={compile_mode}")
    for precision in ("fp16", "fp32"):
        train(
            "greyreid",
            synthetic_dataset,
            tmp_path / precision,
            [*settings, f"train.precision={precision}"],
        )
    fp16_losses, fp32_losses = (read_metric(tmp_path / name, "loss") for name in ("fp16", "fp32"))
    assert fp16_losses != fp32_losses
    assert sum(fp16_losses[-10:]) == pytest.approx(sum(fp32_losses[-10:]), rel=0.15)
    assert sum(fp16_losses[-10:]) < 0.9 * sum(fp16_losses[:10])
