"""Jobs under `deepspeed` and `srun`, and the loss of a rank. `test_ranks.py` covers torchrun."""

import os
import signal
from contextlib import ExitStack

import pytest
import torch

from greyreid.cluster.exit_codes import LOST_RANK, STOPPED
from greyreid.cluster.runs.checkpoints import list_checkpoint_steps
from greyreid.cluster.sweeps.local_ray import find_free_ports
from tests.support import (
    NO_TEST_SPLIT,
    assert_same_weights,
    make_train_arguments,
    read_metric,
    run_process,
    start_process,
    wait_until,
)
from tests.updates import assert_same_updates

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a GPU per rank"),
]

ENDLESS = ["train.steps=100000", "train.checkpoint_every=100000"]


def make_deepspeed_command(*options):
    return [
        "deepspeed",
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        *find_free_ports(1),
        *options,
    ]


def start_nodes(stack, directory, arguments):
    """Start two `deepspeed` launchers with one rank each, as on two hosts."""
    (directory / "hosts").write_text("first slots=1\nsecond slots=1\n")
    launcher = make_deepspeed_command("--hostfile", directory / "hosts", "--no_ssh")
    processes = []
    for node_rank in (0, 1):
        command = [*launcher, "--node_rank", node_rank, "--module", "greyreid.launch", *arguments]
        processes.append(
            stack.enter_context(start_process(command, directory / f"node{node_rank}.log"))
        )
    return processes


def start_slurm_tasks(stack, directory, arguments):
    """Start two ranks with the environment variables that `srun` sets."""
    variables = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "SLURM_JOB_ID": 1}
    variables["MASTER_PORT"] = find_free_ports(1)[0]
    processes = []
    for task_id in (0, 1):
        variables |= {"SLURM_PROCID": task_id, "SLURM_LOCALID": task_id}
        task = start_process(
            ["greyreid", *arguments], directory / f"task{task_id}.log", **variables
        )
        processes.append(stack.enter_context(task))
    return processes


def test_deepspeed_on_one_node_matches_one_process(synthetic_dataset, reference_run, tmp_path):
    launcher = make_deepspeed_command("--num_accelerators", 2)
    arguments = make_train_arguments(synthetic_dataset, tmp_path / "run", NO_TEST_SPLIT)
    output = run_process([*launcher, "--module", "greyreid.launch", *arguments], tmp_path / "log")
    assert output.count("The model is in") == 1
    assert_same_weights(tmp_path / "run", reference_run, 1e-4)
    assert_same_updates(tmp_path / "run", reference_run, 1e-2)


def test_deepspeed_on_two_nodes_matches_one_process(synthetic_dataset, reference_run, tmp_path):
    arguments = make_train_arguments(
        synthetic_dataset, tmp_path / "run", "cluster.zero_stage=2", NO_TEST_SPLIT
    )
    with ExitStack() as stack:
        assert [node.wait(300) for node in start_nodes(stack, tmp_path, arguments)] == [0, 0]
    assert_same_weights(tmp_path / "run", reference_run, 1e-4)
    assert_same_updates(tmp_path / "run", reference_run, 1e-2)


@pytest.mark.long
def test_killing_one_launcher_stops_the_other_node(synthetic_dataset, tmp_path):
    with ExitStack() as stack:
        nodes = start_nodes(
            stack, tmp_path, make_train_arguments(synthetic_dataset, tmp_path / "run", *ENDLESS)
        )
        wait_until(lambda: read_metric(tmp_path / "run"))
        nodes[1].kill()
        assert nodes[0].wait(60) == STOPPED
    assert list_checkpoint_steps(tmp_path / "run") == read_metric(tmp_path / "run")[-1:]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_suspended_rank_ends_the_job(synthetic_dataset, tmp_path, signal_number):
    arguments = make_train_arguments(
        synthetic_dataset, tmp_path / "run", *ENDLESS, "cluster.timeout=5"
    )
    with ExitStack() as stack:
        surviving_task, failing_task = start_slurm_tasks(stack, tmp_path, arguments)
        wait_until(lambda: read_metric(tmp_path / "run"))
        os.kill(failing_task.pid, signal_number)
        assert surviving_task.wait(30) == LOST_RANK
    assert "Traceback" not in (tmp_path / "task0.log").read_text()
