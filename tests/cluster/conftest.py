import urllib.request
from contextlib import contextmanager

import pytest

from greyreid.cluster import train
from tests.support import TINY, start_process, wait_until


@pytest.fixture(scope="session")
def reference_run(synthetic_dataset, tmp_path_factory):
    """The directory of an uninterrupted `TINY` run on one rank, which other runs must match."""
    run_directory = tmp_path_factory.mktemp("reference")
    train("greyreid", synthetic_dataset, run_directory, TINY)
    return run_directory


@pytest.fixture
def mlflow_server(tmp_path):
    """A context manager that serves MLflow on a loopback port, and yields its address."""

    def is_healthy(address):
        try:
            return urllib.request.urlopen(f"{address}/health", timeout=2).status == 200
        except OSError:
            return False

    @contextmanager
    def start_server(port, *options):
        command = ["mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
        command += ["--backend-store-uri", f"sqlite:///{tmp_path}/server.db", *options]
        with start_process(
            command, tmp_path / "server.log", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"
        ):
            wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}"))
            yield f"http://127.0.0.1:{port}"

    return start_server
