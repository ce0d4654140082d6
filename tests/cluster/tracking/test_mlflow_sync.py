"""A run's records reach MLflow, and no MLflow failure affects the run."""

import re
import shlex
import shutil
import socket

import pytest
from mlflow import MlflowClient

from greyreid.cluster import train
from greyreid.cluster.runs import records
from greyreid.cluster.sweeps.local_ray import find_free_ports
from greyreid.cluster.tracking import background
from greyreid.cluster.tracking.uri import get_tracking_uri
from greyreid.core.config.schema import TrackingConfig
from greyreid.core.runtime.outputs import acquire_lock
from tests.support import ROOT, TINY, make_train_arguments, read_metric, start_process, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def finished_run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/format-2/site/first", tmp_path / "run")


def list_mlflow_runs(client):
    return client.search_runs([client.get_experiment_by_name("greyreid").experiment_id])


def get_only_run(client):
    (mlflow_run,) = list_mlflow_runs(client)
    return mlflow_run


def list_metric_steps(client, key):
    history = client.get_metric_history(get_only_run(client).info.run_id, key)
    return sorted(metric.step for metric in history)


def test_killed_run_resumes_as_the_same_mlflow_run(synthetic_dataset, tmp_path, cli):
    run_directory, uri = tmp_path / "run", f"sqlite:///{tmp_path}/mlflow.db"
    overrides = ["tracking.enabled=true", "train.steps=60", "train.checkpoint_every=10"]
    arguments = make_train_arguments(synthetic_dataset, run_directory, *overrides)
    with start_process(["greyreid", *arguments], tmp_path / "log") as process:
        wait_until(lambda: len(read_metric(run_directory)) > 12)
        process.kill()
        assert f"mlflow ui --backend-store-uri {uri}" in (tmp_path / "log").read_text()
        wait_until(lambda: list(tmp_path.glob("mlflow-artifacts/**/config.yaml")))
    client = MlflowClient(uri)
    assert get_only_run(client).info.status == "KILLED"

    cli(*arguments, "train.keep_checkpoints=1")
    mlflow_run = get_only_run(client)
    assert mlflow_run.info.status == "FINISHED"
    assert list_metric_steps(client, "loss") == read_metric(run_directory) == list(range(1, 61))
    assert mlflow_run.data.params["loss.triplet_weight"] == "1.0"
    assert mlflow_run.data.metrics["test/mAP"] == records.read_scores(run_directory)["mAP"]
    assert {"version.deepspeed", "ranks", "device", "rule"} <= mlflow_run.data.tags.keys()
    artifacts = client.list_artifacts(mlflow_run.info.run_id)
    assert sorted(artifact.path for artifact in artifacts) == ["config.yaml", "eval.json"]


def test_sync_delivers_records_after_a_server_outage(
    synthetic_dataset, tmp_path, cli, caplog, monkeypatch, mlflow_server
):
    caplog.set_level("INFO", logger="greyreid")
    (port,) = find_free_ports(1)
    overrides = [*TINY, "tracking.enabled=true", f"tracking.uri=http://127.0.0.1:{port}"]
    # This socket accepts connections, and never responds.
    with socket.create_server(("127.0.0.1", port)), monkeypatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        assert train("greyreid", synthetic_dataset, tmp_path / "run", overrides)
    assert "greyreid sync" in caplog.text

    with mlflow_server(port, "--allowed-hosts", f"127.0.0.1:{port}") as uri:
        rejected_uri = f"http://localhost:{port}"
        assert "--allowed-hosts" in cli("sync", tmp_path / "run", "--uri", rejected_uri, code=2)
        for _ in range(2):
            cli("sync", tmp_path / "run")
        client = MlflowClient(uri)
        assert get_only_run(client).info.status == "FINISHED"
        assert list_metric_steps(client, "loss") == [1, 2, 3, 4]


def test_mlflow_error_is_logged_while_the_job_runs(finished_run, tmp_path, caplog):
    client = MlflowClient(get_tracking_uri(finished_run, None))
    client.delete_experiment(client.create_experiment("greyreid", str(tmp_path / "artifacts")))
    with background.sync_in_background(finished_run, TrackingConfig()):
        wait_until(lambda: "'greyreid' is deleted; restore it" in caplog.text)


def test_directory_is_rejected_as_a_tracking_store(finished_run, tmp_path, cli):
    assert "use sqlite:///FILE" in cli("sync", finished_run, "--uri", tmp_path, code=2)


def test_printed_grid_opens_no_database_until_sync(synthetic_dataset, tmp_path, cli):
    space_path, directory = tmp_path / "space.yaml", tmp_path / "why? 100%41" / "grid"
    space_path.write_text("grid: {seed: [0, 1]}")
    arguments = [
        "sweep",
        "greyreid",
        "--data",
        synthetic_dataset,
        "--out",
        directory,
        "--space",
        space_path,
    ]
    overrides = [*TINY, "train.steps=1", "tracking.enabled=true"]
    for command in cli(*arguments, *overrides, "--print").splitlines():
        cli(*shlex.split(command)[1:])
    assert not list(tmp_path.rglob("*.db"))
    cli("sync", directory)
    assert list(tmp_path.rglob("*.db")) == [directory.with_name("mlflow.db")]
    assert len(list_mlflow_runs(MlflowClient(get_tracking_uri(directory, None)))) == 2


def test_similar_data_set_names_get_distinct_keys(finished_run, cli):
    names = ["site (a)", "site [a]", "site _a_", "..", "x" * 250]
    entry = {f"extra/{name}/mAP": index for index, name in enumerate(names)}
    records.append_metrics(finished_run, {"step": 100} | entry)
    cli("sync", finished_run)
    metrics = get_only_run(MlflowClient(get_tracking_uri(finished_run, None))).data.metrics
    values = [value for key, value in metrics.items() if key.startswith("extra/")]
    assert sorted(values) == [0, 1, 2, 3, 4]
    assert metrics["extra/site _a_/mAP"] == 2


def test_stalled_store_does_not_prevent_requeue(
    synthetic_dataset, tmp_path, cli, stop_after, monkeypatch
):
    script = (ROOT / "launch/train.slurm").read_text()
    for pattern in (r"--wait=(\d+)", r"USR1@(\d+)"):
        assert int(re.search(pattern, script)[1]) >= 2 * background.FLUSH_TIMEOUT_SECONDS

    monkeypatch.setattr(background, "FLUSH_TIMEOUT_SECONDS", 0.1)
    stop_after(2)
    with acquire_lock(tmp_path / ".mlflow.db.lock"):  # the sync process blocks on this
        message = cli(
            *make_train_arguments(synthetic_dataset, tmp_path / "run", "tracking.enabled=true"),
            code=75,
        )
    assert "greyreid sync" in message
