"""The records in a run or sweep directory. MLflow runs and result tables are derived from them."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from greyreid.cluster.exit_codes import Stopped
from greyreid.core.config.flat_settings import Settings
from greyreid.core.config.loading import Overrides, load_recipe
from greyreid.core.config.migrations import find_default_change, migrate_record_settings
from greyreid.core.config.registry import get_builtin_config_class
from greyreid.core.config.schema import Config, is_within
from greyreid.core.runtime.errors import UserError, format_item_list, translate_file_errors
from greyreid.core.runtime.files import (
    StrPath,
    make_corrupt_file_error,
    open_input,
    read_json,
    read_versioned_json,
)
from greyreid.core.runtime.outputs import (
    OUTPUT_MARKER_FILE,
    acquire_lock,
    require_empty_directory,
    write_json,
    write_text,
)
from greyreid.core.runtime.versions import get_installed_versions

FORMAT = 2  # a run of format 1 has no provenance.json

_RECORDED_PACKAGES = (
    *("greyreid", "torch", "triton", "deepspeed"),
    *("nvidia-dali-cuda130", "timm", "mlflow"),
)
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt")
# These do not affect the weights, so a resumed run may change them.
_MUTABLE_KEYS = (
    *("cluster.zero_stage", "cluster.timeout", "tracking", "train.compile", "train.log_every"),
    *("train.eval_every", "train.checkpoint_every", "train.keep_checkpoints"),
    *("batch.shrink", "model.trust_code"),
)


@dataclass(kw_only=True)
class JobRecord:
    """The fields of `run.json` that runs and sweeps have in common.

    Attributes:
        format: The version of the file's layout.
        id: Identifies the job's MLflow run. Resuming keeps it.
        status: `running`, `finished`, `stopped` or `failed`. A killed job stays `running`.
        versions: The versions of Python and the main libraries.
        settings: Every setting by dotted key, migrated to the current release.
        metadata: Further top-level fields, such as the evaluation `rule` and those that a
            method's `add_labels` returns.
    """

    format: int = FORMAT
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: str = "running"
    versions: dict[str, str] = field(
        default_factory=lambda: get_installed_versions(_RECORDED_PACKAGES)
    )
    settings: Settings
    metadata: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, contents: dict[str, Any]) -> Self:
        """Build a record from the `contents` of `run.json`. Unknown keys become `metadata`."""
        field_names = cls.__dataclass_fields__.keys() - {"metadata"}
        values = {key: value for key, value in contents.items() if key in field_names}
        metadata = {key: value for key, value in contents.items() if key not in field_names}
        return cls(**values, metadata=metadata)

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `run.json`."""
        contents: dict[str, Any] = {}
        for name in self.__dataclass_fields__:
            value = getattr(self, name)
            if name == "metadata":
                contents |= value
            elif value is not None:
                contents[name] = value
        return contents

    def save(self, directory: Path) -> None:
        """Write `run.json` in `directory` atomically."""
        write_json(directory / "run.json", self.to_json())


@dataclass(kw_only=True)
class RunRecord(JobRecord):
    """The record of a training run.

    Attributes:
        inputs: The digest of each input's contents, by setting; `data` for the images and labels.
        ranks: The world size of the latest launch.
        device: The device name of the latest launch.
    """

    inputs: dict[str, str]
    ranks: int | None = None
    device: str | None = None


@dataclass(kw_only=True)
class SweepRecord(JobRecord):
    """The record of a sweep. Its `settings` are those that the trials override.

    Attributes:
        space: The search space or grid, as JSON.
        test: Whether the trials report test scores instead of validation scores.
        data: The digest of the images and labels.
    """

    space: dict[str, Any]
    test: bool = False
    data: str | None = None


def load_record(directory: Path) -> RunRecord | SweepRecord | None:
    """Return the record in `directory` with its settings migrated, or None if it has none."""
    path = directory / "run.json"
    if not os.path.exists(path):
        return None
    contents = read_versioned_json(path, FORMAT, id=str, status=str, versions=dict, settings=dict)
    is_sweep = "space" in contents
    required_key = "space" if is_sweep else "inputs"
    if not isinstance(contents.get(required_key), dict):
        raise make_corrupt_file_error(path, f"it has no valid `{required_key}`")
    try:
        contents["settings"] = migrate_record_settings(contents["settings"])
    except UserError as error:
        raise make_corrupt_file_error(path, str(error)) from None
    return SweepRecord.from_json(contents) if is_sweep else RunRecord.from_json(contents)


def require_record(directory: Path) -> RunRecord | SweepRecord:
    """Return the record in `directory`, or raise `UserError` if it has none."""
    record = load_record(directory)
    if record is None:
        raise UserError(f"{directory} is neither a run nor a sweep: it has no run.json")
    return record


def list_trial_directories(sweep_directory: Path) -> list[Path]:
    """Return the run directories of the trials in `sweep_directory`, sorted by name."""
    return [path.parent for path in sorted(sweep_directory.glob("trials/*/run.json"))]


def load_job_config(directory: Path, recipe: StrPath | Config, overrides: Overrides) -> Config:
    """Resolve `recipe` and `overrides` for a job that starts or resumes in `directory`."""
    record = load_record(directory)
    config = load_recipe(recipe, overrides, record.settings if record else None)
    config.check_complete()
    return config


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, which must be a greyreid output or contain only logs.

    If the job fails before it writes any output, a newly created `directory` is removed.
    """
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise UserError(f"{directory} is a file; pass a directory as --out")
    if not os.path.exists(directory / OUTPUT_MARKER_FILE) and not load_record(directory):
        require_empty_directory(directory, lambda path: path.suffix in _LOG_SUFFIXES)
    is_new = not directory.exists()
    try:
        with acquire_job_lock(directory, f"another job is running in {directory}"):
            with translate_file_errors("write in", directory):
                (directory / OUTPUT_MARKER_FILE).touch()
            try:
                yield
            finally:
                if all(p.name[0] == "." or p.suffix in _LOG_SUFFIXES for p in directory.iterdir()):
                    (directory / OUTPUT_MARKER_FILE).unlink(missing_ok=True)
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty
                directory.rmdir()


def acquire_job_lock(
    directory: Path, busy_message: str | None = None
) -> AbstractContextManager[None]:
    """Lock the job in `directory`. If it is locked, raise `busy_message`, or wait if it is None."""
    return acquire_lock(directory / ".job.lock", busy_message=busy_message)


@contextmanager
def record_exit_status(directory: Path) -> Iterator[None]:
    """Store how the block ends as the `status` of the record in `directory`."""
    status = "failed"
    try:
        yield
        status = "finished"
    except (Stopped, KeyboardInterrupt):
        status = "stopped"
        raise
    finally:
        with suppress(UserError):  # a full disk must not mask the error that it caused
            path = directory / "run.json"
            write_json(path, read_json(path) | {"status": status})


def get_resume_invariants(settings: Settings, config_class: type[Config] | None = None) -> Settings:
    """Return the `settings` that determine a run's weights, which resuming must not change.

    Input paths are left out, because inputs are compared by digest. `config_class` is the
    method's settings class; by default it is looked up without importing a custom method.
    """
    key_source = config_class or get_builtin_config_class(settings["method"])
    mutable_keys = (*_MUTABLE_KEYS, *key_source.file_keys, *key_source.model_keys)
    invariants = {
        key: value
        for key, value in migrate_record_settings(settings, config_class).items()
        if not is_within(key, mutable_keys)
    }
    for key in key_source.model_keys:
        if isinstance(settings.get(key), list):
            invariants[key] = len(settings[key])
    return invariants | {key: bool(settings.get(key)) for key in ("model.init", "model.pretrained")}


def list_differences(stored: dict[str, Any], requested: dict[str, Any]) -> list[str]:
    """Return one line for each key whose value differs between `stored` and `requested`."""
    lines = []
    for key in sorted(stored.keys() | requested.keys()):
        if stored.get(key) == requested.get(key):
            continue
        line = f"{key}: was {json.dumps(stored.get(key))}, is {json.dumps(requested.get(key))}"
        if release := find_default_change(key):
            line += f" (its default changed in {release})"
        lines.append(line)
    return lines


def make_resume_mismatch_error(directory: Path, changes: list[str]) -> UserError:
    """Return the error for resuming the job in `directory` despite `changes`, one per line."""
    heading = (
        f"{directory} was started with other settings or inputs; revert these changes, or pass a "
        "new --out:"
    )
    return UserError(format_item_list(heading, changes, max_items=None))


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    """Return the entries of `metrics.jsonl` in `directory`, without an incomplete last line."""
    path = directory / "metrics.jsonl"
    if not path.exists():
        return []
    with open_input(path) as file:
        complete_lines = file.read().split(b"\n")[:-1]
    with suppress(ValueError, RecursionError):
        entries = list(map(json.loads, complete_lines))
        if all(isinstance(entry, dict) and "step" in entry for entry in entries):
            return entries
    raise make_corrupt_file_error(path, "a line is not a JSON object with a `step`")


def rewind_metrics(directory: Path, step: int) -> None:
    """Delete the metrics in `directory` after `step`, since a resumed run repeats those steps."""
    entries = [entry for entry in read_metrics(directory) if entry["step"] <= step]
    write_text(directory / "metrics.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries))


def append_metrics(directory: Path, entry: dict[str, Any]) -> None:
    """Append `entry` to `metrics.jsonl` in `directory`, and flush it to disk."""
    with (
        translate_file_errors("write in", directory),
        (directory / "metrics.jsonl").open("a") as file,
    ):
        file.write(json.dumps(entry) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_scores(directory: Path) -> dict[str, Any] | None:
    """Return the test scores of the run in `directory`, or None if it has none."""
    path = directory / "eval.json"
    return read_json(path) if path.exists() else None
