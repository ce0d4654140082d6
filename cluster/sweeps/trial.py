"""A Tune trainable that runs `greyreid train` processes and reports their validation scores.

This module imports Ray, so import it only inside `local_ray.connect_to_ray`.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Any

from ray import tune

from greyreid.cluster.runs import records
from greyreid.cluster.sweeps.local_ray import find_free_ports
from greyreid.cluster.sweeps.plan import Sweep
from greyreid.cluster.sweeps.trial_records import TrialRecord
from greyreid.core.config.flat_settings import Settings
from greyreid.core.config.loading import format_recipe
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import acquire_lock, write_text
from greyreid.core.runtime.workers import set_parent_death_signal

logger = get_logger(__name__)

_POLL_INTERVAL_SECONDS = 0.2


class Trial(tune.Trainable):
    """Runs one trial. In a resumed sweep, a trial that has ended only replays its scores."""

    def setup(
        self,
        point: Settings,
        sweep: Sweep,
        world_size: int,
        environment: dict[str, str],
        cli_module: str,
    ) -> None:
        """Start `world_size` ranks for the trial at `point`, unless it has already ended."""
        name, overrides = sweep.resolve_trial(point)
        config = sweep.build_trial_config(overrides)
        self.record = TrialRecord(sweep.directory, name)
        self.total_steps, self.reported_step = config.train.steps, 0
        self.processes: list[subprocess.Popen[bytes]] = []
        self.exit_stack = ExitStack()
        # A search may propose the same point twice.
        self.exit_stack.enter_context(acquire_lock(self.record.get_path("lock")))
        if self.record.run_directory.exists():
            # Wait for a killed sweep's trial, which may still be writing its checkpoint.
            with records.acquire_job_lock(self.record.run_directory):
                pass
        if self.record.outcome == "failed":
            self.record.mark_started(overrides)
            write_text(self.record.get_path("yaml"), format_recipe(config))
            self._start_ranks(cli_module, sweep.data, world_size, environment)

    def step(self) -> dict[str, Any]:
        """Block until the next validation score or the end of the trial, and return the result."""
        while True:
            exit_codes = [process.poll() for process in self.processes]
            has_ended = None not in exit_codes or any(exit_codes)
            entries = self.record.read_validation_metrics()
            new_entries = [entry for entry in entries if entry["step"] > self.reported_step]
            if has_ended and self.record.outcome == "failed":
                return {"done": True, "failed": True}
            # The last step's score is withheld until the run has saved its model and exited.
            if has_ended or (new_entries and new_entries[0]["step"] < self.total_steps):
                break
            time.sleep(_POLL_INTERVAL_SECONDS)
        result: dict[str, Any] = {"done": has_ended and len(new_entries) < 2, "failed": False}
        if entries:
            entry = new_entries[0] if new_entries else entries[-1]
            self.reported_step = entry["step"]
            result |= {"mAP": entry["val/mAP"], "percent": 100 * entry["step"] / self.total_steps}
        return result

    def cleanup(self) -> None:
        """Send SIGTERM to the ranks, and wait for them to checkpoint and exit."""
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.wait()
        self.exit_stack.close()

    def _start_ranks(
        self, cli_module: str, data: list[str], world_size: int, environment: dict[str, str]
    ) -> None:
        """Start one `train` process per rank, all on this node."""
        command = [sys.executable, "-P", "-m", cli_module, "train"]
        command += [str(self.record.get_path("yaml")), "--out", str(self.record.run_directory)]
        command += [f"--data={source}" for source in data]
        thread_count = max(1, int(os.environ.get("OMP_NUM_THREADS", 1)) // world_size)
        environment = os.environ | environment
        environment |= {
            "OMP_NUM_THREADS": str(thread_count),
            "WORLD_SIZE": str(world_size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(find_free_ports(1)[0]),
        }
        # Tune changes the working directory, but paths such as PYTHONPATH's are relative to the
        # sweep's.
        working_directory = environment["PWD"] if os.path.isdir(environment["PWD"]) else None
        with self.record.get_path("log").open("a") as log_file:
            for rank in map(str, range(world_size)):
                process = subprocess.Popen(
                    command,
                    env=environment | {"RANK": rank, "LOCAL_RANK": rank},
                    cwd=working_directory,
                    stdout=log_file,
                    stderr=log_file,
                    preexec_fn=set_parent_death_signal,
                )
                self.processes.append(process)


class ProgressReporter(tune.Callback):
    """Logs each trial's outcome, and records which trials ASHA stopped."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        name = self.sweep.resolve_trial(trial.config)[0]
        record = TrialRecord(self.sweep.directory, name)
        if not trial.last_result["failed"] and trial.last_result.get("percent", 100) < 100:
            record.get_path("stopped").touch()
        hint = f"; see {record.get_path('log')}" if record.outcome == "failed" else ""
        logger.info(f"Trial {name} {record.outcome}{hint}.")
