"""Connect to a Ray cluster, or start a private head node that uses only the loopback interface."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greyreid.core.runtime.errors import UserError, format_item_list
from greyreid.core.runtime.workers import get_local_cpu_count, set_parent_death_signal

_OFFLINE_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:5999/",  # one report is sent regardless
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every address on loopback
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
}
_STARTUP_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class RayHead:
    """A running head node.

    Attributes:
        address: Its `host:port`, for `ray.init`.
        dashboard_url: Its URL for `ray job submit`.
        environment: The variables that a client needs, including the authentication token.
    """

    address: str
    dashboard_url: str
    environment: dict[str, str]


@contextmanager
def connect_to_ray() -> Iterator[Any]:
    """Connect to `RAY_ADDRESS`, or else to a new private head, and yield the `ray` module.

    Ray reads its environment variables on import, so do not import it before this.
    """
    with ExitStack() as stack:
        address = os.environ.get("RAY_ADDRESS")  # `ray job submit` sets it
        if not address:
            head = stack.enter_context(start_private_head(get_local_cpu_count()))
            os.environ.update(head.environment)
            address = head.address
        # Tune imports MLflow, to check whether its MLflow callback is in use.
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
        import ray

        ray.init(address, logging_level="ERROR", log_to_driver=False)
        stack.callback(ray.shutdown)
        yield ray


@contextmanager
def start_private_head(cpu_count: int) -> Iterator[RayHead]:
    """Run a head node with `cpu_count` CPUs and a new token, until the block ends."""
    # TMPDIR may be deeply nested, and the paths of Ray's Unix sockets have a length limit.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # This file marks the head as managed, so it does not probe cloud metadata endpoints.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | _OFFLINE_ENVIRONMENT | {"HOME": home, "RAY_AUTH_MODE": "token"}
        for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_ADDRESS"):
            environment.pop(name, None)
        ray_command = [sys.executable, "-P", "-m", "ray.scripts.scripts"]
        subprocess.run(
            [*ray_command, "get-auth-token", "--generate"],
            env=environment,
            check=True,
            capture_output=True,
        )
        token = Path(home, ".ray", "auth_token").read_text().strip()

        gcs_port, dashboard_port, agent_port = find_free_ports(3)
        options = {
            "node-ip-address": "127.0.0.1",
            "dashboard-host": "127.0.0.1",
            "port": gcs_port,
            "dashboard-port": dashboard_port,
            "dashboard-agent-listen-port": agent_port,
            "min-worker-port": 0,
            "max-worker-port": 0,
            "num-cpus": cpu_count,
            "temp-dir": home,
            "object-store-memory": 2**28,  # trials return only scores
        }
        flags = ["--head", "--disable-usage-stats", "--block"]
        flags += [f"--{name}={value}" for name, value in options.items()]
        log_path = Path(home, "head.log")
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                [*ray_command, "start", *flags],
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=set_parent_death_signal,
            )
        try:
            _wait_until_started(process, log_path)
            yield RayHead(
                address=f"127.0.0.1:{gcs_port}",
                dashboard_url=f"http://127.0.0.1:{dashboard_port}",
                environment=_OFFLINE_ENVIRONMENT
                | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token},
            )
        finally:
            process.terminate()
            process.wait()


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct TCP ports that are currently unused on the loopback interface."""
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def _wait_until_started(process: subprocess.Popen[bytes], log_path: Path) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while "Ray runtime started" not in log_path.read_text():
        if process.poll() is not None or time.monotonic() > deadline:
            raise UserError(
                format_item_list("Ray did not start:", log_path.read_text().splitlines()[-10:])
            )
        time.sleep(0.1)
