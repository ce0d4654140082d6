"""What the loop provides to any method: rounds, settings, frozen models and several datasets."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from greyreid.cluster import train
from greyreid.cluster.exit_codes import STOPPED, Stopped
from greyreid.cluster.runs import records
from greyreid.cluster.runs.checkpoints import load_checkpoint
from greyreid.core import UserError, evaluate, load_model
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches
from tests.cluster.training.methods import Student
from tests.support import (
    HAS_GPU,
    NO_TEST_SPLIT,
    TINY,
    TINY_ROUNDS,
    assert_same_weights,
    make_train_arguments,
    read_metric,
    write_random_identities,
)

pytestmark = pytest.mark.usefixtures("without_openvino")

SINGLE_STREAM = ["model.streams=[rgb]", "model.widths=[64]"]
ROUNDS = [*TINY_ROUNDS, *SINGLE_STREAM, NO_TEST_SPLIT]
STUDENT = [*TINY, *SINGLE_STREAM, f"method={Student.__module__}:Student"]
PROCESS_STATE_SCRIPT = """
import os, random, signal, sys, numpy, torch
from greyreid.cluster import train
from greyreid.core import build_gallery, evaluate, export_onnx, load_model

def is_mmap_used():
    "Return whether glibc still serves large allocations with mmap, as it does by default."
    block = numpy.empty(2**28, "u1")
    heap = [line.split()[0].split("-") for line in open("/proc/self/maps") if "[heap]" in line]
    return not any(int(low, 16) <= block.ctypes.data < int(high, 16) for low, high in heap)

def get_process_state():
    generators = random.getstate(), numpy.random.get_state()[1].tolist()
    return {
        "allocator": is_mmap_used(),
        "environment": {k: v for k, v in os.environ.items() if not k.startswith("TORCHINDUCTOR")},
        "threads": torch.get_num_threads(),
        "random": [*generators, torch.get_rng_state().tolist()],
        "flags": [torch.backends.cudnn.benchmark, torch.distributed.is_initialized()],
        "handlers": [*map(signal.getsignal, (signal.SIGTERM, signal.SIGINT)), sys.excepthook],
    }

initial_state, data = get_process_state(), sys.argv[1]
train("greyreid", data, "run", sys.argv[2:])
model = load_model("run")
build_gallery(model, data, "gallery.npz")
evaluate(model, data)
export_onnx("run", "model.onnx")
changed = [name for name, value in get_process_state().items() if value != initial_state[name]]
assert not changed, (changed, os.environ.items() ^ initial_state["environment"].items())
"""


@pytest.fixture(scope="module")
def rounds_run(synthetic_dataset, tmp_path_factory):
    train("greyreid", synthetic_dataset, run_directory := tmp_path_factory.mktemp("rounds"), ROUNDS)
    return run_directory


@pytest.mark.skipif(HAS_GPU, reason="only CPU training is deterministic")
@pytest.mark.parametrize("step_count", [3, 4, 5])
def test_method_with_rounds_resumes_exactly(
    synthetic_dataset, rounds_run, tmp_path, stop_after, step_count
):
    stop_after(step_count)
    with pytest.raises(Stopped):
        train("greyreid", synthetic_dataset, tmp_path, ROUNDS)
    state = load_checkpoint(tmp_path, step_count).round_state
    train("greyreid", synthetic_dataset, tmp_path, ROUNDS)
    assert_same_weights(tmp_path, rounds_run)
    assert read_metric(tmp_path, "loss") == read_metric(rounds_run, "loss")
    assert state["start_step"] == (step_count - 1) // 3 * 3
    assert not np.array_equal(
        state["identity"], load_checkpoint(tmp_path, 8).round_state["identity"]
    )


def test_custom_settings_are_validated():
    config = load_recipe("greyreid", [*STUDENT, "student.weight=2", "options.other=3"])
    assert (config.student.weight, config.options) == (2.0, {"other": 3})
    for override, message in [
        ("student.weight=text", "valid number"),
        ("student.wieght=1", r"mean student\.weight"),
    ]:
        with pytest.raises(UserError, match=message):
            load_recipe("greyreid", [*STUDENT, override])


@pytest.mark.parametrize(("size", "min_similarity"), [("[64,32]", 0.9999), ("[128,64]", 0.99)])
def test_frozen_model_applies_its_size_and_normalization(
    synthetic_dataset, trained_run, size, min_similarity
):
    settings = [f"student.teacher={trained_run}", f"data.size={size}", "model.std=[1,1,1]"]
    config = load_recipe("greyreid", [*STUDENT, *settings, "augment.erase=0"])
    method = Student(config, read_data(synthetic_dataset).train, torch.device("cpu"), True)
    actual = method.teacher.describe(next(load_batches(method, range(1)))).numpy()
    expected = load_model(trained_run).embed(method.plan(0).paths)
    assert (actual * expected).sum(1).min() > min_similarity


def test_student_trains_on_unlabelled_crops_and_inherits_provenance(
    synthetic_dataset, trained_run, tmp_path
):
    crops = shutil.copytree(synthetic_dataset / "query", tmp_path / "crops")
    for index, path in enumerate(sorted(crops.iterdir())):
        path.rename(crops / f"{index}.jpg")
    settings = [f"student.teacher={trained_run}", "optimizer.name=adamw", "optimizer.lr=3e-3"]
    settings.append("train.steps=30")
    assert train("greyreid", crops, tmp_path / "run", [*STUDENT, *settings]) is None
    losses = read_metric(tmp_path / "run", "similarity")
    assert np.mean(losses[-10:]) < np.mean(losses[:5])
    with pytest.raises(UserError, match="8 identities"):
        evaluate(tmp_path / "run", synthetic_dataset / "bounding_box_train")


def test_data_sets_have_separate_identities_and_scores(
    synthetic_dataset, tmp_path, cli, stop_after
):
    # These identity names collide with those of the first dataset.
    site = write_random_identities(tmp_path / "site", 20, name="{identity:04}/{n}.jpg")
    run_directory = tmp_path / "run"
    arguments = make_train_arguments(
        synthetic_dataset, run_directory, *SINGLE_STREAM, "data.val_fraction=0.25"
    )
    stop_after(2)
    cli(*arguments, "--data", site, code=STOPPED)
    site = site.rename(tmp_path / "moved")
    output = cli(*arguments, "--data", site)
    assert [line.split()[0] for line in output.splitlines()[1:4]] == [
        synthetic_dataset.name,
        "moved",
        "mean",
    ]
    assert read_data(run_directory / "data.csv").train.get_counts()["identities"] == 8 + 16

    scores = records.read_scores(run_directory)
    separate_scores = [evaluate(run_directory, data) for data in (synthetic_dataset, site)]
    for actual, expected in zip(scores["sources"].values(), separate_scores, strict=True):
        assert actual == pytest.approx(expected, abs=1e-3)
    assert scores["mAP"] == pytest.approx(np.mean([s["mAP"] for s in separate_scores]), abs=1e-3)
    assert [s["rule"] for s in (*separate_scores, scores)] == ["camera", "file", "file"]
    cli_scores = cli("eval", run_directory, "--data", synthetic_dataset, "--data", site, "--json")
    assert cli_scores["sources"]["moved"] == separate_scores[1]
    assert "val/moved/mAP" in records.read_metrics(run_directory)[-1]


@pytest.mark.slow
def test_library_calls_restore_the_process_state(synthetic_dataset, tmp_path):
    command = [sys.executable, "-c", PROCESS_STATE_SCRIPT, synthetic_dataset, *TINY, *SINGLE_STREAM]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:]
