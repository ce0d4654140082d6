"""Phases with their own optimiser settings and step ranges."""

import math
import shutil
from dataclasses import replace

import pytest
import torch

from greyreid.cluster import train
from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.runs import records
from greyreid.cluster.runs.checkpoints import load_checkpoint
from greyreid.cluster.training import deepspeed_phase, step
from greyreid.cluster.training.checks import validate_phases
from greyreid.cluster.training.schedule import PhaseSchedule
from greyreid.core import UserError
from greyreid.core.config.loading import load_recipe
from greyreid.core.config.schema import Config, OptimizerConfig
from greyreid.core.data.readers import read_data
from greyreid.core.methods import Phase
from greyreid.core.methods.batches import load_batches
from tests.cluster.training.methods import STAGED, Staged
from tests.support import HAS_GPU
from tests.updates import assert_updates_close

needs_cpu = pytest.mark.skipif(HAS_GPU, reason="compares with CPU arithmetic")


@pytest.fixture(scope="module")
def staged_run(synthetic_dataset, tmp_path_factory):
    """An uninterrupted run, with a checkpoint after each step."""
    run_directory = tmp_path_factory.mktemp("staged")
    checkpoints = ["train.checkpoint_every=1", "train.keep_checkpoints=12"]
    train("greyreid", synthetic_dataset, run_directory, [*STAGED, *checkpoints])
    return run_directory


def build_method(data, *overrides):
    config = load_recipe("greyreid", [*STAGED, *overrides])
    torch.manual_seed(config.seed)
    return Staged(config, read_data(data).train, torch.device("cpu"), fresh=True)


def copy_phase_weights(method):
    """Return the weights of all phases under their checkpoint keys."""
    return {
        f"{phase.name}/weights/{name}": tensor.clone()
        for phase in method.phases
        for name, tensor in torch.nn.ModuleDict(phase.modules).state_dict().items()
    }


def assert_matches_plain_pytorch(data, run_directory):
    """The schedules are written out here, and use none of the code under test."""
    method = build_method(data)
    initial = copy_phase_weights(method)
    network, identity_head = method.network.parameters(), list(method.identity_head.parameters())
    probe = torch.optim.AdamW(identity_head, weight_decay=5e-4)
    finetune = torch.optim.SGD([*network, *identity_head], momentum=0.9, weight_decay=5e-4)
    camera = torch.optim.AdamW(method.camera_head.parameters(), weight_decay=0)
    multipliers = [1 / 3, 2 / 3, 1, *((1 + math.cos(math.pi * i / 6)) / 2 for i in range(6))]
    schedules = [
        (probe, {0: 1e-2, 1: 8e-3, 2: 6e-3, 3: 4e-3, 4: 2e-3}),
        (finetune, {3 + i: 1e-3 * multiplier for i, multiplier in enumerate(multipliers)}),
        (camera, {4: 3e-3, 6: 3e-3, 8: 3e-4, 10: 3e-4}),
    ]
    logged_metrics = records.read_metrics(run_directory)
    for batch, metrics in zip(load_batches(method, range(12)), logged_metrics, strict=True):
        for phase, (optimizer, learning_rates) in zip(method.phases, schedules, strict=True):
            assert (phase.name in metrics) == (batch.step in learning_rates)
            if batch.step in learning_rates:
                optimizer.param_groups[0]["lr"] = learning_rates[batch.step]
                optimizer.zero_grad()
                loss = phase.losses(batch)[phase.name]
                loss.backward()
                optimizer.step()
                assert metrics[phase.name] == pytest.approx(loss.item(), rel=1e-4)
    tensors = load_checkpoint(run_directory, 12).tensors
    actual = {name: tensors[name] for name in initial}
    assert_updates_close(actual, copy_phase_weights(method), initial, 1e-2)


@needs_cpu
def test_phases_match_plain_pytorch(synthetic_dataset, staged_run):
    assert_matches_plain_pytorch(synthetic_dataset, staged_run)


@needs_cpu
@pytest.mark.parametrize("step_count", [2, 3, 5, 8, 11])
def test_resuming_is_exact_around_phase_boundaries(
    synthetic_dataset, staged_run, tmp_path, step_count
):
    run_directory = shutil.copytree(staged_run, tmp_path / "run")
    shutil.rmtree(run_directory / "model")
    for checkpoint_directory in sorted(run_directory.glob("checkpoints/step-*"))[step_count:]:
        shutil.rmtree(checkpoint_directory)
    train("greyreid", synthetic_dataset, run_directory, STAGED)
    actual, expected = (load_checkpoint(r, 12).tensors for r in (run_directory, staged_run))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@needs_cpu
def test_graph_runner_follows_the_schedules_and_is_reset_at_phase_end(
    synthetic_dataset, tmp_path, monkeypatch
):
    """An eager stand-in for the runner covers the tensor learning rates that replay depends on."""
    event_logs = []

    class EagerRunner:
        def __init__(self):
            self.events = []
            event_logs.append(self.events)

        def run_step(self, step_function, batch):
            self.events.append(batch.step)
            return step_function(batch)

        def reset_graph(self):
            self.events.append("reset")

    monkeypatch.setattr(deepspeed_phase, "CudaGraphRunner", EagerRunner)
    monkeypatch.setattr(step, "can_use_cuda_graphs", lambda *_: True)
    train("greyreid", synthetic_dataset, tmp_path, STAGED)
    assert_matches_plain_pytorch(synthetic_dataset, tmp_path)
    # Each runner is reset at the end of its phase, and again at the end of the run.
    expected_steps = [range(5), range(3, 12), [4, 6, 8, 10]]
    assert event_logs == [[*steps, "reset", "reset"] for steps in expected_steps]


def test_resuming_with_another_phase_optimizer_is_refused(
    synthetic_dataset, tmp_path, monkeypatch, stop_after
):
    stop_after(1)
    with pytest.raises(Stopped):
        train("greyreid", synthetic_dataset, tmp_path, STAGED)

    def init_with_sgd_probe(self, *arguments, original_init=Staged.__init__, **keywords):
        original_init(self, *arguments, **keywords)
        self.phases[0] = replace(self.phases[0], optimizer=None)

    monkeypatch.setattr(Staged, "__init__", init_with_sgd_probe)
    with pytest.raises(UserError, match=r"phase probe does not match .* momentum_buffer"):
        train("greyreid", synthetic_dataset, tmp_path, STAGED)


@pytest.mark.parametrize("steps", [None, range(4, 9), range(7, 50), range(0), range(20, 30)])
@pytest.mark.parametrize("every", [1, 3])
def test_update_count_equals_the_number_of_due_steps(steps, every):
    config = Config.model_validate({"train": {"steps": 12}})
    schedule = PhaseSchedule.from_phase(Phase("test", {}, dict, every, steps=steps), config)
    for step_count in range(14):
        assert schedule.count_updates(step_count) == sum(map(schedule.is_due, range(step_count)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": range(0, 10, 2)}, r"steps=range\(0, 10, 2\)"),
        ({"steps": range(-1, 10)}, "start >= 0"),
        ({"steps": (0, 10)}, r"pass range\(start, stop\)"),
        ({"every": 0}, "every=0"),
        ({"optimizer": {"learning_rate": 1}}, "optimizer.learning_rate=1"),
        ({"optimizer": {"lr": -1}}, "optimizer.lr=-1"),
        ({"optimizer": {"freeze": 0.5}}, "optimizer.freeze=0.5"),
        ({"optimizer": OptimizerConfig(freeze=0.5)}, "optimizer.freeze=0.5"),
    ],
)
def test_invalid_phase_setting_is_named(changes, message):
    with pytest.raises(UserError, match=f"phase test has .*{message}"):
        PhaseSchedule.from_phase(Phase("test", {}, dict, **changes), Config())


def test_duplicate_names_and_shared_weights_under_zero_are_refused(synthetic_dataset):
    method = build_method(synthetic_dataset, "cluster.zero_stage=1")
    with pytest.raises(UserError, match=r"probe and finetune both train identity_head\.weight"):
        validate_phases(method)
    method.phases = [method.phases[0], replace(method.phases[2], name="probe")]
    with pytest.raises(UserError, match="several phases named probe"):
        validate_phases(method)
