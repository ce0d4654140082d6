"""`SWEEP/notes/`: each trial's overrides, outcome and log."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from greyreid.cluster.runs import records
from greyreid.core.config.flat_settings import Settings
from greyreid.core.runtime.files import read_json
from greyreid.core.runtime.outputs import write_json

Outcome = Literal["finished", "stopped early", "failed"]


@dataclass(frozen=True)
class TrialRecord:
    """The files of the trial `name` in `sweep_directory`. Each access reads them again."""

    sweep_directory: Path
    name: str

    @property
    def run_directory(self) -> Path:
        """The trial's run directory."""
        return self.sweep_directory / "trials" / self.name

    @property
    def settings(self) -> Settings:
        """The trial's overrides of the sweep's recipe."""
        return read_json(self.get_path("json"))["settings"]

    @property
    def start_time(self) -> float:
        """The Unix time at which the trial first started."""
        return read_json(self.get_path("json"))["began"]

    @property
    def outcome(self) -> Outcome:
        """How the trial ended. A killed or unstarted trial counts as failed, and so is run."""
        record = records.load_record(self.run_directory)
        if record and record.status == "finished":
            return "finished"
        return "stopped early" if self.get_path("stopped").exists() else "failed"

    def get_path(self, suffix: Literal["json", "yaml", "log", "lock", "stopped"]) -> Path:
        """Return the path of the trial's file with `suffix`."""
        return self.sweep_directory / "notes" / f"{self.name}.{suffix}"

    def mark_started(self, settings: Settings) -> None:
        """Record the start time and the overrides `settings`, unless the trial started before."""
        if not self.get_path("json").exists():
            write_json(self.get_path("json"), {"began": time.time(), "settings": settings})

    def read_validation_metrics(self) -> list[dict[str, Any]]:
        """Return the entries of the trial's `metrics.jsonl` that have validation scores."""
        return [entry for entry in records.read_metrics(self.run_directory) if "val/mAP" in entry]


def list_started_trials(sweep_directory: Path) -> list[TrialRecord]:
    """Return the trials that have started in `sweep_directory`, oldest first."""
    paths = sweep_directory.glob("notes/[!.]*.json")
    trials = [TrialRecord(sweep_directory, path.stem) for path in paths]
    return sorted(trials, key=lambda trial: trial.start_time)
