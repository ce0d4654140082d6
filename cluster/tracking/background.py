"""Run the MLflow sync in a subprocess, so that the tracking server cannot slow or stop a job."""

import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from greyreid.cluster.tracking.uri import get_tracking_uri
from greyreid.core.config.schema import TrackingConfig
from greyreid.core.config.secrets import strip_secrets
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

# Rank 0 waits this long for a stalled store. It must exit within `srun --wait` of the other ranks
# (launch/train.slurm), or Slurm kills it and the job is not requeued.
FLUSH_TIMEOUT_SECONDS = 60
# Launchers signal a job's entire process tree. The sync must survive to send the final status.
_IGNORE_SIGNALS_PREFIX = ("sh", "-c", 'trap "" TERM INT USR1; exec "$@"', "sh")
_SYNC_MODULE = "greyreid.cluster.tracking.mlflow_sync"


@contextmanager
def sync_in_background(directory: Path, config: TrackingConfig) -> Iterator[None]:
    """Sync the records in `directory` to MLflow until the block ends or this process dies."""
    if not config.enabled:
        yield
        return
    uri = get_tracking_uri(directory, config.uri)
    safe_uri = strip_secrets(uri)
    if uri.startswith("http"):
        logger.info(f"MLflow: {safe_uri}")
    else:
        ui_command = f"mlflow ui --backend-store-uri {shlex.quote(safe_uri)}"
        logger.info(f"MLflow: MLFLOW_DISABLE_TELEMETRY=true {ui_command}")
    process = subprocess.Popen(
        [*_IGNORE_SIGNALS_PREFIX, sys.executable, "-P", "-m", _SYNC_MODULE, str(directory)],
        env=os.environ | {"MLFLOW_TRACKING_URI": uri, "PYTHONIOENCODING": "utf-8:replace"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="utf-8",
    )
    assert process.stdin
    log_thread = threading.Thread(target=_log_sync_errors, args=[process.stdout], daemon=True)
    log_thread.start()
    try:
        yield
    finally:
        process.stdin.close()
        try:
            process.wait(FLUSH_TIMEOUT_SECONDS)
            log_thread.join()
        except subprocess.TimeoutExpired:
            process.kill()  # with no wait: a process that is blocked in I/O can outlive SIGKILL
        if process.returncode != 0:
            sync_command = f"greyreid sync {shlex.quote(str(directory))}"
            logger.info(f"Some records did not reach MLflow. Send them later with: {sync_command}")


def _log_sync_errors(error_lines: Iterable[str]) -> None:
    """Log each error as it occurs, so that the user can fix it while the job still runs."""
    for line in error_lines:
        logger.warning(f"{line.strip()}. Training continues, and its records are kept on disk.")
