"""The result of a run does not depend on the number of ranks or on the ZeRO stage."""

import json
import shutil
import sys

import pytest
import torch

from greyreid.cluster import train
from greyreid.cluster.runs.checkpoints import list_checkpoint_steps, load_checkpoint
from greyreid.cluster.sweeps.local_ray import find_free_ports
from greyreid.cluster.training import step
from tests.cluster.training.methods import STAGED, Unlabelled
from tests.support import (
    HAS_GPU,
    NO_TEST_SPLIT,
    TINY,
    TINY_COLOR,
    TINY_CTGAN,
    TINY_ROUNDS,
    TINY_STUDENT,
    TINY_VIT,
    assert_same_weights,
    make_train_arguments,
    needs_gpu,
    read_metric,
    run_process,
)
from tests.updates import assert_same_updates

pytestmark = pytest.mark.slow

SGD = "optimizer.name=sgd"
ADAMW = ["optimizer.name=adamw", "optimizer.lr=1e-4", "model.streams=[rgb]", "model.widths=[64]"]
# Ranks sum in another order, so a ReLU's input near 0 can change sign, and its gradient jumps.
# One such unit moves test_resnet's weights by 3e-4 under `distill`. SiLU's gradient is continuous.
SILU_STUDENT = [*TINY_STUDENT, "model.backbone=test_efficientnet"]
ZERO_STAGES = {
    "ctgan": (0, 2),
    "color": (0, 3),
    "vit": (2, 3),
    "distill": (0, 2),
    "rounds": (0, 2),
    "self-train": (0, 3),
    "shared-phases": (0,),
    "disjoint-phases": (2,),
}


def assert_equivalent_runs(actual_run, expected_run):
    assert_same_weights(actual_run, expected_run, 1e-4)
    assert_same_updates(actual_run, expected_run, 1e-2)


@pytest.fixture(scope="module")
def variants(synthetic_dataset, trained_run, recolored_dataset, tmp_path_factory):
    """The recipe and the settings of each key of `ZERO_STAGES`."""
    train(
        "greyreid",
        synthetic_dataset,
        vit_run := tmp_path_factory.mktemp("vit"),
        [*TINY_VIT, NO_TEST_SPLIT],
    )
    pretrained_vit = [*TINY_VIT, f"model.init={vit_run}"]
    return {
        "ctgan": (
            "ctgan",
            [*TINY_CTGAN, f"ctgan.reid_model={trained_run}", SGD, "optimizer.lr=1e-3"],
        ),
        "color": ("color-sensitive", [*TINY_COLOR, f"data.fakes={recolored_dataset}"]),
        "vit": ("greyreid", [*pretrained_vit, "optimizer.freeze=0.3", "optimizer.layer_decay=0.8"]),
        "distill": ("distill", [*SILU_STUDENT, f"distill.teacher={trained_run}", SGD]),
        # Its loss leaves two heads without gradients. Only several ranks would decay those.
        "rounds": ("greyreid", [*TINY_ROUNDS, "train.steps=5", "optimizer.weight_decay=0"]),
        "self-train": ("self-train", [*pretrained_vit, "self_train.rounds=2", SGD]),
        "shared-phases": ("greyreid", STAGED),
        "disjoint-phases": ("greyreid", [*STAGED, "options.disjoint=true"]),
    }


@pytest.fixture(scope="module")
def two_rank_runs(synthetic_dataset, variants, tmp_path_factory):
    """A directory of runs from one launch on two ranks, and of that launch's `log`."""
    directory, jobs = tmp_path_factory.mktemp("two-ranks"), []

    def add_job(name, *overrides, recipe="greyreid", stage=0, **options):
        settings = [*TINY, NO_TEST_SPLIT, *overrides, f"cluster.zero_stage={stage}"]
        paths = {"data": str(synthetic_dataset), "out": str(directory / name)}
        jobs.append({"recipe": recipe, **paths, "overrides": settings, **options})

    jobs.append(
        {"command": list(map(str, make_train_arguments(synthetic_dataset, directory / "zero0")))}
    )
    for stage in (1, 2, 3):  # evaluation needs the weights gathered only at stage 3
        add_job(f"zero{stage}", f"data.use_test={stage == 3}".lower(), stage=stage)
    for name, stages in ZERO_STAGES.items():
        recipe, settings = variants[name]
        for stage in stages:
            if "phases" in name:  # the checkpoint is inside `finetune`, and after `probe`
                add_job(f"{name}{stage}", *settings, recipe=recipe, stage=stage, stop_after=7)
            add_job(f"{name}{stage}", *settings, recipe=recipe, stage=stage)

    # A finished run without its last checkpoint and its model equals one that stopped at step 2.
    stopped_run = tmp_path_factory.mktemp("stopped")
    train(
        "greyreid",
        synthetic_dataset,
        stopped_run,
        [*TINY, NO_TEST_SPLIT, "train.checkpoint_every=2"],
    )
    for name in ("model", "checkpoints/step-00000004"):
        shutil.rmtree(stopped_run / name)
    for stage in (2, 3):
        add_job(f"from{stage}", stage=stage, stop_after=2)
        shutil.copytree(stopped_run, directory / f"to{stage}")
        add_job(f"to{stage}", stage=stage)
        add_job(f"adamw{stage}", *ADAMW, stage=stage)
        add_job(f"adamw{stage}-resumed", *ADAMW, stage=stage, stop_after=2)
        add_job(f"adamw{stage}-resumed", *ADAMW, stage=stage)

    add_job("local-batchnorm", "cluster.sync_batchnorm=false")
    add_job("uneven", "batch.identities=3", "batch.instances=3")
    add_job("typo", f"method={Unlabelled.__module__}:Unlabelled", "options.typo=1")
    add_job("private-to-{rank}")
    if HAS_GPU:
        add_job("graph-global", "train.compile=cuda-graphs", "cluster.sync_batchnorm=true")
        add_job("graph-local", "train.compile=cuda-graphs", "cluster.sync_batchnorm=false")
        add_job("graph-phases", *STAGED, "train.compile=cuda-graphs")

    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-addr", "127.0.0.1", "--master-port", *find_free_ports(1)]
    run_process(
        [*command, "--module", "tests.cluster.training.jobs", json.dumps(jobs)], directory / "log"
    )
    return directory


@pytest.mark.parametrize("stage", range(4))
def test_two_ranks_match_one(two_rank_runs, reference_run, stage):
    run_directory = two_rank_runs / f"zero{stage}"
    assert_equivalent_runs(run_directory, reference_run)
    assert read_metric(run_directory, "loss") == pytest.approx(
        read_metric(reference_run, "loss"), 1e-4
    )


@pytest.mark.parametrize("stage", [0, 3])
def test_distributed_evaluation_matches_one_rank(two_rank_runs, reference_run, stage):
    actual, expected = (
        json.loads((run_directory / "eval.json").read_text())
        for run_directory in (two_rank_runs / f"zero{stage}", reference_run)
    )
    assert actual["queries"] == expected["queries"] == 24
    assert actual["mAP"] == pytest.approx(expected["mAP"], abs=0.01)


def test_command_under_torchrun_reports_once(two_rank_runs):
    assert (two_rank_runs / "log").read_text().count("The model is in") == 1


def test_local_batchnorm_does_not_match_one_rank(two_rank_runs, reference_run):
    with pytest.raises(AssertionError, match="relative update errors"):
        assert_same_updates(two_rank_runs / "local-batchnorm", reference_run, 0.1)


@needs_gpu
def test_cuda_graphs_match_eager_steps_on_two_ranks(two_rank_runs):
    assert_equivalent_runs(two_rank_runs / "graph-global", two_rank_runs / "zero0")
    assert_equivalent_runs(two_rank_runs / "graph-local", two_rank_runs / "local-batchnorm")
    assert_equivalent_runs(two_rank_runs / "graph-phases", two_rank_runs / "shared-phases0")


@pytest.mark.parametrize("name", ZERO_STAGES)
def test_other_methods_match_one_rank(
    two_rank_runs, synthetic_dataset, variants, tmp_path, monkeypatch, name
):
    # Use the same BatchNorm as the ranks. Torch's rounds differently, which a ReLU can amplify.
    monkeypatch.setattr(step, "should_sync_batchnorm", lambda *_: True)
    recipe, settings = variants[name]
    train(recipe, synthetic_dataset, tmp_path, [*settings, NO_TEST_SPLIT])
    for stage in ZERO_STAGES[name]:
        run_directory = two_rank_runs / f"{name}{stage}"
        assert_equivalent_runs(run_directory, tmp_path)
        if "phases" in name:  # the heads and the optimiser state are only in the checkpoint
            actual, expected = (load_checkpoint(r, 12).tensors for r in (run_directory, tmp_path))
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("stage", [2, 3])
def test_checkpoint_resumes_with_other_ranks_and_stage(
    two_rank_runs, synthetic_dataset, reference_run, stage
):
    from_sharded, to_sharded = two_rank_runs / f"from{stage}", two_rank_runs / f"to{stage}"
    assert list_checkpoint_steps(from_sharded) == [2]
    train("greyreid", synthetic_dataset, from_sharded, [*TINY, NO_TEST_SPLIT])
    assert_equivalent_runs(from_sharded, reference_run)
    assert_equivalent_runs(to_sharded, reference_run)
    assert read_metric(to_sharded) == [1, 2, 3, 4]


@pytest.mark.parametrize("stage", [2, 3])
def test_sharded_adamw_resumes_exactly(two_rank_runs, stage):
    assert_same_weights(two_rank_runs / f"adamw{stage}-resumed", two_rank_runs / f"adamw{stage}")


def test_unshared_run_directory_is_refused(two_rank_runs):
    assert "use shared storage" in (two_rank_runs / "log").read_text()


def test_unread_option_fails_on_every_rank(two_rank_runs):
    assert (two_rank_runs / "log").read_text().count("did not read options.typo") == 2


def test_indivisible_batch_is_refused_with_valid_sizes(two_rank_runs):
    expected = "does not divide among 2 ranks; set batch.identities to 2 or 4"
    assert expected in (two_rank_runs / "log").read_text()
