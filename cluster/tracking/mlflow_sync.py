"""Copy a directory's records to MLflow. Only missing records are sent, so retrying is safe."""

import logging
import os
import re
import select
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import unquote, urlsplit

from greyreid.cluster.runs import records
from greyreid.cluster.tracking.uri import get_tracking_uri
from greyreid.core.config.secrets import hide_secrets, strip_secrets
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import hash_values
from greyreid.core.runtime.outputs import acquire_lock

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # by default one call can block for minutes
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

logging.getLogger("mlflow").setLevel(logging.ERROR)

_MLFLOW_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_ARTIFACT_NAMES = ("config.yaml", "eval.json", "best.yaml", "trials.csv", "trials.png")
_SYNC_INTERVAL_SECONDS = 5
_MAX_METRICS_PER_CALL = 1000  # MLflow's limit
_MAX_SEGMENT_LENGTH = 200  # MLflow limits a key to 250 characters
_MESSAGES_BY_ERROR_PATTERN = {
    "Invalid Host header": (
        "MLflow at {uri} rejects that host name (403); add it to the server's --allowed-hosts"
    ),
    r"code 40[13]\b|UNAUTHENTICATED|PERMISSION_DENIED": (
        "MLflow at {uri} denies access; set MLFLOW_TRACKING_USERNAME and "
        "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
    ),
    "Max retries exceeded|timed out|Connection (aborted|refused|reset)": (
        "could not reach MLflow at {uri}"
    ),
}


class MlflowSync:
    """A connection from the run or sweep in `directory` to its MLflow run at `uri`.

    After any error, create a new instance: the constructor queries which records MLflow has.
    """

    def __init__(self, directory: Path, uri: str) -> None:
        self.directory = directory
        safe_uri = strip_secrets(uri)
        if urlsplit(safe_uri).scheme in ("", "file") and not uri.startswith("databricks"):
            raise UserError(
                f"MLflow cannot use the directory {safe_uri} as its tracking store; "
                "use sqlite:///FILE or a server's URI"
            )
        database_path = None
        if uri.startswith("sqlite:///"):
            database_path = Path(unquote(uri.removeprefix("sqlite:///").split("?")[0]))
        # Creating the database's tables from two processes at once fails.
        lock_path = database_path and database_path.with_name(f".{database_path.name}.lock")
        with acquire_lock(lock_path) if lock_path else nullcontext():
            self.client = MlflowClient(uri)
            self.experiment_id = self._get_or_create_experiment(database_path)
        self.run_id = self._get_or_create_run(directory)
        run_data = self.client.get_run(self.run_id).data
        self.sent_metrics = {
            (metric.key, metric.step)
            for key in run_data.metrics
            for metric in self.client.get_metric_history(self.run_id, key)
        }
        record = records.require_record(directory)
        # MLflow's parameters are immutable, and a resumed run may have changed its intervals.
        new_params = [
            Param(encode_key(key), str(value))
            for key, value in record.settings.items()
            if encode_key(key) not in run_data.params
        ]
        self.client.log_batch(self.run_id, params=new_params, tags=_build_tags(record))
        self.client.update_run(self.run_id, "RUNNING")

    def send_metrics(self) -> None:
        """Send the logged metrics and test scores that MLflow does not have yet."""
        entries = records.read_metrics(self.directory)
        if entries and (scores := records.read_scores(self.directory)):
            source_scores = {f"test/{name}": s for name, s in scores.pop("sources", {}).items()}
            test_metrics = {
                f"{prefix}/{key}": value
                for prefix, values in ({"test": scores} | source_scores).items()
                for key, value in values.items()
                if not isinstance(value, str)
            }
            entries.append({"step": entries[-1]["step"]} | test_metrics)
        timestamp_ms = int(time.time() * 1000)
        metrics = [
            Metric(encode_key(key), value, timestamp_ms, entry["step"])
            for entry in entries
            for key, value in entry.items()
            if key != "step" and (encode_key(key), entry["step"]) not in self.sent_metrics
        ]
        for start in range(0, len(metrics), _MAX_METRICS_PER_CALL):
            self.client.log_batch(self.run_id, metrics[start : start + _MAX_METRICS_PER_CALL])
        self.sent_metrics |= {(metric.key, metric.step) for metric in metrics}

    def finish_run(self) -> None:
        """Send the final status and the artifacts. A job that is still `running` was killed."""
        record = records.require_record(self.directory)
        self.client.set_terminated(self.run_id, _MLFLOW_STATUSES.get(record.status, "KILLED"))
        paths = [self.directory / name for name in _ARTIFACT_NAMES]
        if record.settings["tracking.pictures"]:
            paths += self.directory.glob("pictures/*.png")
        for path in filter(Path.exists, paths):
            self.client.log_artifact(self.run_id, str(path))

    def _get_or_create_experiment(self, database_path: Path | None) -> str:
        name = records.require_record(self.directory).settings["tracking.experiment"]
        if self.client.get_experiment_by_name(name) is None:
            artifact_uri = None
            if database_path:
                artifact_uri = database_path.absolute().with_name("mlflow-artifacts").as_uri()
            try:
                self.client.create_experiment(name, artifact_uri)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # a concurrent job created it
                    raise
        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == "deleted":
            raise UserError(
                f"the MLflow experiment {name!r} is deleted; restore it, or set tracking.experiment"
            )
        return str(experiment.experiment_id)

    def _get_or_create_run(self, directory: Path) -> str:
        record = records.require_record(directory)
        tags = {"greyreid.id": record.id}
        parent_directory = record.settings["tracking.parent"]
        if parent_directory and records.load_record(Path(parent_directory)):
            tags["mlflow.parentRunId"] = self._get_or_create_run(Path(parent_directory))
        with acquire_lock(directory / ".mlflow.lock"):
            id_filter = f"tags.`greyreid.id` = '{record.id}'"
            if matches := self.client.search_runs([self.experiment_id], id_filter):
                run = matches[0]
            else:
                run = self.client.create_run(self.experiment_id, None, tags, directory.name)
        return str(run.info.run_id)


def sync_directory(directory: Path, uri: str | None = None) -> None:
    """Send MLflow the missing records of the ended run, or sweep and trials, in `directory`.

    `uri` overrides the stored `tracking.uri`.
    """
    directories = records.list_trial_directories(directory)
    if records.load_record(directory) or not directories:  # a `--print` grid has only its trials
        directories.insert(0, directory)
    configured_uri = uri or records.require_record(directories[0]).settings["tracking.uri"]
    uri = get_tracking_uri(directory, configured_uri)
    for job_directory in directories:
        busy_message = f"{job_directory} is still running, and sends its records itself"
        with (
            records.acquire_job_lock(job_directory, busy_message),
            acquire_lock(job_directory / ".mirror.lock"),
        ):
            try:
                connection = MlflowSync(job_directory, uri)
                connection.send_metrics()
                connection.finish_run()
            except Exception as error:  # each tracking and artifact store has its own error types
                raise UserError(_format_error(error, uri)) from None


def sync_until_stdin_closes(directory: Path, uri: str) -> int:
    """Sync `directory` to `uri` periodically, and return the process's exit code.

    Standard input is a pipe from the job, so it closes however the job ends. Each distinct error
    is printed immediately, as one line.
    """
    connection, reported_messages = None, set()
    with acquire_lock(directory / ".mirror.lock"):
        while True:
            has_job_ended = _wait_for_stdin_close(0)
            try:
                connection = connection or MlflowSync(directory, uri)
                connection.send_metrics()
                if has_job_ended:
                    connection.finish_run()
                    return 0
            except Exception as error:
                connection = None
                if (message := _format_error(error, uri)) not in reported_messages:
                    reported_messages.add(message)
                    print(message, flush=True)
                if _wait_for_stdin_close(0):
                    return 1
            _wait_for_stdin_close(_SYNC_INTERVAL_SECONDS)


def encode_key(name: str) -> str:
    """Return a valid MLflow key for `name`. Distinct names get distinct keys.

    A path segment that has to be altered ends with a digest of its original text.
    """
    segments = []
    for segment in name.split("/"):
        sanitized = re.sub(r"[^\w. -]", "_", segment)[:_MAX_SEGMENT_LENGTH]
        is_valid = sanitized == segment and segment not in ("", ".", "..")
        segments.append(segment if is_valid else f"{sanitized}-{hash_values([segment])[:6]}")
    return "/".join(segments)


def _wait_for_stdin_close(timeout_seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], timeout_seconds)[0])


def _build_tags(record: records.JobRecord) -> list[RunTag]:
    """Return tags for the library versions and the scalar fields of `record`."""
    tags = {f"version.{name}": version for name, version in record.versions.items()}
    for name, value in record.to_json().items():
        if isinstance(value, str | int) and name not in ("format", "id", "status"):
            tags[name] = str(value)
    return [RunTag(name, str(value)) for name, value in tags.items()]


def _format_error(error: Exception, uri: str) -> str:
    """Return one line with the cause of `error` and its fix, and without the secrets in `uri`."""
    if isinstance(error, UserError):
        return str(error)
    text, safe_uri = " ".join(hide_secrets(str(error), uri).split()), strip_secrets(uri)
    for pattern, message in _MESSAGES_BY_ERROR_PATTERN.items():
        if re.search(pattern, text):
            return message.format(uri=safe_uri)
    return f"MLflow at {safe_uri} failed: {text[:300]}"


if __name__ == "__main__":
    sys.exit(sync_until_stdin_closes(Path(sys.argv[1]), os.environ["MLFLOW_TRACKING_URI"]))
