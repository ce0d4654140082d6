"""Stopping and resuming: no progress is lost, and no invalid state is saved."""

import builtins
import resource
import shutil
import signal
import sys

import pytest
import torch
from PIL import Image

from greyreid.cluster import train
from greyreid.cluster.exit_codes import DIVERGED, STOPPED, Stopped
from greyreid.cluster.runs import records
from greyreid.cluster.runs.checkpoints import list_checkpoint_steps, load_checkpoint
from greyreid.core.data.provenance import PROVENANCE_FILE
from greyreid.core.methods.greyreid.method import GreyReID
from tests.support import (
    HAS_GPU,
    NO_TEST_SPLIT,
    TINY,
    TINY_AT_DEFAULTS,
    TINY_COLOR,
    TINY_CTGAN,
    assert_same_weights,
    read_metric,
    run_process,
    start_process,
    wait_until,
)
from tests.updates import assert_same_updates

pytestmark = pytest.mark.slow
needs_cpu = pytest.mark.skipif(HAS_GPU, reason="only CPU training is deterministic")

# Kills itself after writing part of the second checkpoint, before the rename.
KILLED_WHILE_SAVING_SCRIPT = """
import os, sys, safetensors.torch
from greyreid.launch.cli import main
save_file = safetensors.torch.save_file
def save_and_kill(state, path):
    save_file(state, path)
    if "00000004" in str(path):
        os.truncate(path, 1000)
        os.kill(os.getpid(), 9)
safetensors.torch.save_file = save_and_kill
main(sys.argv[1:])
"""


def make_command(data, run_directory, *overrides):
    """Return the arguments of a tiny run at the default precision and compile mode."""
    settings = [*TINY_AT_DEFAULTS, NO_TEST_SPLIT, *overrides]
    return ["train", "greyreid", "--data", data, "--out", run_directory, *settings]


def assert_reproduced(actual_run, expected_run):
    """On a CPU, the weights must be identical."""
    if HAS_GPU:
        assert_same_updates(actual_run, expected_run, 0.05)
    else:
        assert_same_weights(actual_run, expected_run)


@pytest.fixture
def single_thread():
    """Matches the subprocesses of tests, since the thread count affects the order of sums."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@needs_cpu
def test_run_killed_while_saving_resumes_exactly(synthetic_dataset, tmp_path, cli, single_thread):
    killed_run, reference = tmp_path / "killed", tmp_path / "reference"
    settings = ["train.steps=6", "train.checkpoint_every=2", "optimizer.name=adamw"]
    arguments = make_command(synthetic_dataset, killed_run, *settings)
    run_process(
        [sys.executable, "-c", KILLED_WHILE_SAVING_SCRIPT, *arguments], tmp_path / "log", code=-9
    )
    assert list_checkpoint_steps(killed_run) == [2]
    cli(*arguments)
    cli(*make_command(synthetic_dataset, reference, *settings))
    assert_same_weights(killed_run, reference)
    assert read_metric(killed_run) == [1, 2, 3, 4, 5, 6]
    assert read_metric(killed_run, "loss") == read_metric(reference, "loss")
    checkpoint_names = sorted(path.name for path in (killed_run / "checkpoints").iterdir())
    assert checkpoint_names == ["step-00000004", "step-00000006"]


@needs_cpu
@pytest.mark.parametrize("recipe", ["ctgan", "color-sensitive"])
def test_color_methods_resume_exactly(
    synthetic_dataset, trained_run, recolored_dataset, tmp_path, stop_after, recipe
):
    if recipe == "ctgan":
        settings = [*TINY_CTGAN, f"ctgan.reid_model={trained_run}", "train.steps=6"]
    else:
        settings = [*TINY_COLOR, f"data.fakes={recolored_dataset}", NO_TEST_SPLIT]
    train(recipe, synthetic_dataset, tmp_path / "reference", settings)
    stop_after(3)
    with pytest.raises(Stopped):
        train(recipe, synthetic_dataset, tmp_path / "resumed", settings)
    train(recipe, synthetic_dataset, tmp_path / "resumed", settings)
    assert_same_weights(tmp_path / "resumed", tmp_path / "reference")


def test_second_job_is_refused_and_sigterm_saves_a_checkpoint(synthetic_dataset, tmp_path, cli):
    arguments = make_command(
        synthetic_dataset, run_directory := tmp_path / "run", "train.steps=100000"
    )
    with start_process(["greyreid", *arguments], tmp_path / "log") as process:
        wait_until(lambda: read_metric(run_directory))
        assert "another job is running" in cli(*arguments, code=2)
        process.terminate()
        assert process.wait(60) == STOPPED
    assert list_checkpoint_steps(run_directory)[-1] == read_metric(run_directory)[-1]
    assert records.load_record(run_directory).status == "stopped"


def test_full_disk_preserves_the_last_checkpoint(synthetic_dataset, tmp_path, cli, stop_after):
    arguments = make_command(synthetic_dataset, tmp_path, "train.keep_checkpoints=1")
    stop_after(2)
    cli(*arguments, code=STOPPED)
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, previous_limits[1]))
    try:
        message = cli(*arguments, code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        signal.signal(signal.SIGXFSZ, previous_handler)
    assert "could not write the checkpoint of step 4" in message
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]
    cli(*arguments)
    assert read_metric(tmp_path) == [1, 2, 3, 4]


class Diverging(GreyReID):
    def losses(self, batch):
        loss_dict = super().losses(batch)
        if batch.step == 2:
            loss_dict["triplet/grey"] = loss_dict["triplet/grey"] * torch.nan
        return loss_dict


def test_non_finite_loss_is_named_and_not_checkpointed(synthetic_dataset, tmp_path, cli):
    settings = [f"method={__name__}:Diverging", "train.checkpoint_every=2", "train.log_every=4"]
    message = cli(*make_command(synthetic_dataset, tmp_path, *settings), code=DIVERGED)
    assert "at step 3, triplet/grey is nan." in message
    assert list_checkpoint_steps(tmp_path) == [2]
    assert all(tensor.isfinite().all() for tensor in load_checkpoint(tmp_path, 2).tensors.values())


def test_resume_refuses_only_changes_that_affect_the_weights(
    synthetic_dataset, tmp_path, cli, stop_after
):
    data, run_directory = shutil.copytree(synthetic_dataset, tmp_path / "data"), tmp_path / "run"
    stop_after(2)
    cli(*make_command(data, run_directory), code=STOPPED)
    message = cli(*make_command(data, run_directory, "loss.margin=0.5"), code=2)
    assert "loss.margin: was 0.3, is 0.5" in message

    image_path = min((data / "bounding_box_train").iterdir())
    original_bytes = image_path.read_bytes()
    Image.new("RGB", (64, 128)).save(image_path)
    message = cli(*make_command(data, run_directory), code=2)
    assert f"new or changed, such as {image_path}" in message
    image_path.write_bytes(original_bytes)

    moved_data = data.rename(tmp_path / "moved")
    cli(*make_command(moved_data, run_directory, "cluster.zero_stage=1", "train.log_every=2"))
    assert read_metric(run_directory) == [1, 2, 4]


def test_finished_run_is_not_modified_and_its_config_reproduces_it(
    synthetic_dataset, reference_run, tmp_path
):
    original_metrics = (reference_run / "metrics.jsonl").read_bytes()
    assert train("greyreid", synthetic_dataset, reference_run, TINY) == records.read_scores(
        reference_run
    )
    assert (reference_run / "metrics.jsonl").read_bytes() == original_metrics
    train(reference_run / "config.yaml", synthetic_dataset, tmp_path)
    assert_reproduced(tmp_path, reference_run)


def test_directory_with_other_files_is_not_overwritten(synthetic_dataset, tmp_path, cli):
    (tmp_path / "config.yaml").write_text("user data")
    assert "other files" in cli(*make_command(synthetic_dataset, tmp_path), code=2)
    assert (tmp_path / "config.yaml").read_text() == "user data"


def test_corrupt_checkpoint_is_refused(synthetic_dataset, tmp_path, cli, stop_after):
    stop_after(2)
    cli(*make_command(synthetic_dataset, tmp_path), code=STOPPED)
    (path,) = tmp_path.glob("checkpoints/*/state.safetensors")
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    assert f"delete {path.parent}" in cli(*make_command(synthetic_dataset, tmp_path), code=2)


def test_finetune_resumes_after_model_init_is_moved(
    synthetic_dataset, trained_run, tmp_path, cli, stop_after
):
    initial_model = shutil.copytree(trained_run, tmp_path / "initial")
    resumed_run, reference = tmp_path / "resumed", tmp_path / "reference"
    settings = [*TINY[2:], f"model.init={initial_model}", NO_TEST_SPLIT]
    command = ["train", "finetune", "--data", synthetic_dataset, *settings, "--out"]
    cli(*command, reference)
    stop_after(2)
    cli(*command, resumed_run, code=STOPPED)
    moved_model = initial_model.rename(tmp_path / "moved")
    cli(*command, resumed_run)
    moved_model.rename(initial_model)  # the comparison of updates reads it
    assert_reproduced(resumed_run, reference)
    assert (resumed_run / PROVENANCE_FILE).read_text() == (reference / PROVENANCE_FILE).read_text()


class Raising(GreyReID):
    def losses(self, batch):
        raise getattr(builtins, self.config.options["error"])("a bug in the method")


@pytest.mark.parametrize("error_class", [ValueError, OSError, FloatingPointError])
def test_exception_in_a_method_propagates(synthetic_dataset, tmp_path, cli, error_class):
    settings = [f"method={__name__}:Raising", f"options.error={error_class.__name__}"]
    with pytest.raises(error_class, match="a bug in the method"):
        cli(*make_command(synthetic_dataset, tmp_path, *settings))
