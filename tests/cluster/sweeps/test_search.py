"""Sweeps on a real Ray, which `start_private_head` keeps on the loopback interface."""

import csv
import os
import shutil
from contextlib import suppress

import psutil
import pytest
from mlflow import MlflowClient

from greyreid.cluster.runs import records
from greyreid.cluster.sweeps.local_ray import find_free_ports, start_private_head
from greyreid.cluster.sweeps.trial_records import TrialRecord, list_started_trials
from greyreid.core.config.loading import load_recipe
from tests.cluster.sweeps.arguments import make_sweep_arguments
from tests.support import (
    BIN_DIRECTORY,
    ROOT,
    find_descendants,
    read_metric,
    run_process,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray_environment():
    """The client variables of a shared head. It has one CPU, so trials run one at a time."""
    with pytest.MonkeyPatch.context() as patch:  # Ray's workers inherit the head's environment
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        with start_private_head(cpu_count=1) as head:
            patch.undo()
            yield head.environment | {"RAY_ADDRESS": head.address}


def make_sweep_command(data, directory, space_text, *extra_arguments):
    """Return the command of a sweep into `directory/sweep`, with `space_text` as its space."""
    space_path = directory / "space.yaml"
    space_path.write_text(space_text)
    arguments = make_sweep_arguments(data, directory / "sweep", space_path, *extra_arguments)
    return ["greyreid", *arguments]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def find_trial_process(run_directory):
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if str(run_directory) in process.cmdline():
                return process
    raise AssertionError(f"no process is training {run_directory}")


def test_killed_grid_resumes_and_continues_after_a_failed_trial(
    synthetic_dataset, tmp_path, ray_environment
):
    space = "grid: {optimizer.lr: [0.01, 1.0e+30]}"
    overrides = ["train.steps=30", "train.checkpoint_every=3"]
    command = make_sweep_command(synthetic_dataset, tmp_path, space, *overrides)
    sweep_directory = tmp_path / "sweep"
    with start_process(command, tmp_path / "log", **ray_environment) as driver:
        wait_until(lambda: list(sweep_directory.glob("trials/01-*/checkpoints/step-*")))
        (resumed_directory,) = sweep_directory.glob("trials/01-*")
        trial_process = find_trial_process(resumed_directory)
        actor_process = trial_process.parent()
        trial_process.suspend()  # or it could finish before Ray notices that the driver is dead
        try:
            driver.kill()
            wait_until(lambda: not is_alive(actor_process))
        finally:
            with suppress(psutil.NoSuchProcess):
                trial_process.resume()
        wait_until(lambda: not is_alive(trial_process))
    initial_metrics = records.read_metrics(resumed_directory)
    assert 3 <= len(initial_metrics) < 30

    output = run_process(command, tmp_path / "log", **ray_environment)
    assert read_metric(resumed_directory) == list(range(1, 31))
    assert records.read_metrics(resumed_directory)[:3] == initial_metrics[:3]
    (diverged_directory,) = sweep_directory.glob("trials/02-*")
    assert records.load_record(diverged_directory).status == "failed"
    assert "1 without scores" in output
    assert load_recipe(sweep_directory / "best.yaml").optimizer.lr == 0.01


def test_asha_stops_the_worse_trial(synthetic_dataset, tmp_path, ray_environment):
    space = "search: {loss.margin: {uniform: [0.1, 0.6]}}"
    method = "method=tests.cluster.sweeps.collapsing_method:CollapsingMethod"
    command = make_sweep_command(
        synthetic_dataset, tmp_path, space, method, "train.steps=48", "--trials", 2
    )
    run_process(command, tmp_path / "log", **ray_environment)
    first, second = list_started_trials(tmp_path / "sweep")
    assert (first.outcome, second.outcome) == ("finished", "stopped early")
    assert 12 <= read_metric(second.run_directory)[-1] < 48 == read_metric(first.run_directory)[-1]


@pytest.mark.long
def test_killed_sweep_stops_its_private_head_and_resumes_with_two_ranks(
    synthetic_dataset, tmp_path
):
    options = ["--workers", 2, "train.steps=30", "train.checkpoint_every=3"]
    command = make_sweep_command(synthetic_dataset, tmp_path, "grid: {seed: [0]}", *options)
    with start_process(command, tmp_path / "log") as driver:
        wait_until(lambda: list(tmp_path.glob("sweep/trials/*/checkpoints/step-*")))
        driver.kill()
        wait_until(lambda: not any(map(is_alive, find_descendants(tmp_path / "log"))), 90)
    run_process(command, tmp_path / "log")
    (run_directory,) = records.list_trial_directories(tmp_path / "sweep")
    assert read_metric(run_directory) == list(range(1, 31))
    assert records.load_record(run_directory).ranks == 2


@pytest.mark.long
def test_search_submitted_as_a_ray_job_logs_to_a_server(
    synthetic_dataset, tmp_path, mlflow_server, cli
):
    data, sweep_directory = (
        shutil.copytree(synthetic_dataset, tmp_path / "data"),
        tmp_path / "sweep",
    )
    for path in (data / "query").iterdir():
        path.write_text("a sweep never reads the test split")
    with mlflow_server(*find_free_ports(1)) as uri, start_private_head(cpu_count=2) as head:
        options = ["tracking.enabled=true", f"tracking.uri={uri}", "train.steps=24", "--trials", 3]
        arguments = make_sweep_arguments(data, sweep_directory, "lambda-margin", *options)
        submit = [
            "ray",
            "job",
            "submit",
            "--address",
            head.dashboard_url,
            "--",
            BIN_DIRECTORY / "greyreid",
        ]
        assert "best.yaml" in run_process(
            [*submit, *arguments], tmp_path / "log", **head.environment
        )
        client = MlflowClient(uri)
        mlflow_runs = client.search_runs([client.get_experiment_by_name("greyreid").experiment_id])

    (parent,) = (r for r in mlflow_runs if "mlflow.parentRunId" not in r.data.tags)
    children = {r.info.run_name: r for r in mlflow_runs if r is not parent}
    assert parent.info.status == "FINISHED"
    assert len(children) == 3
    expected_statuses = {"finished": "FINISHED", "stopped early": "KILLED"}
    for trial in list_started_trials(sweep_directory):
        assert children[trial.name].data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert children[trial.name].info.status == expected_statuses[trial.outcome]

    with (sweep_directory / "trials.csv").open() as file:
        best_row = next(csv.DictReader(file))
    best_overrides = TrialRecord(sweep_directory, best_row["variant"]).settings
    recipe_path = sweep_directory / "best.yaml"
    best_settings = load_recipe(recipe_path).to_flat_dict()
    assert {key: best_settings[key] for key in best_overrides} == best_overrides
    assert {key: float(best_row[key]) for key in best_overrides} == best_overrides
    assert (sweep_directory / "trials.png").stat().st_size > 1000
    cli(
        "train",
        recipe_path,
        "--data",
        synthetic_dataset,
        "--out",
        tmp_path / "run",
        "tracking.enabled=false",
    )
    assert records.read_scores(tmp_path / "run")


@pytest.mark.long
def test_sweep_waits_for_a_gpu_worker(synthetic_dataset, tmp_path):
    command = make_sweep_command(synthetic_dataset, tmp_path, "grid: {seed: [0]}")
    with start_private_head(cpu_count=0) as head:
        environment = head.environment | {"RAY_ADDRESS": head.address}
        with start_process(command, tmp_path / "log", **environment) as driver:
            status = ["ray", "status", "--address", head.address]
            wait_until(
                lambda: "'GPU': 1.0" in run_process(status, tmp_path / "status", **environment)
            )
            assert driver.poll() is None
    assert "Trials wait for a GPU worker" in (tmp_path / "log").read_text()
