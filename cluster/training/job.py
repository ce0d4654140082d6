"""Starts or resumes a training run."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from greyreid.cluster.runs import records
from greyreid.cluster.runs.checkpoints import list_checkpoint_steps, load_checkpoint
from greyreid.cluster.runs.inputs import RunInputs, read_inputs
from greyreid.cluster.runs.records import RunRecord, SweepRecord
from greyreid.cluster.tracking.background import sync_in_background
from greyreid.cluster.training.checks import validate_phases, validate_sharding
from greyreid.cluster.training.process_group import (
    init_process_group,
    require_shared_directory,
    translate_distributed_errors,
)
from greyreid.cluster.training.step import seed_device
from greyreid.cluster.training.trainer import Trainer
from greyreid.cluster.training.watchdog import Watchdog
from greyreid.core.config.loading import Overrides, format_recipe
from greyreid.core.config.options import TrackedOptions
from greyreid.core.config.registry import find_method
from greyreid.core.config.schema import Config
from greyreid.core.data.provenance import PROVENANCE_FILE
from greyreid.core.data.readers import Sources
from greyreid.core.data.run_table import write_run_table
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import remove_partial_outputs, write_text

logger = get_logger(__name__)


def train(
    recipe: StrPath | Config, data: Sources, out: StrPath, overrides: Overrides = ()
) -> dict[str, Any] | None:
    """Train a model, or resume the run in `out`. Under a launcher, every rank must call this.

    Args:
        recipe: The name of a built-in recipe, the path of a YAML file, or a `Config`.
        data: The path of one dataset, or a list of them.
        out: The run directory. With several ranks, it must be on shared storage.
        overrides: Settings that replace the recipe's, as `key=value` strings or as a mapping.

    Returns:
        The test scores, as in `eval.json`, or None if the run has no test split to score.

    Raises:
        UserError: If a setting or an input is invalid, or differs from those of the run in `out`.
        Stopped: If SIGTERM, SIGUSR1 or SIGINT stopped the run. The same call resumes it.
        Diverged: If a loss or a weight is not finite.
        LostRank: If the connection to another rank fails.
    """
    run_directory = Path(out).absolute()
    config = records.load_job_config(run_directory, recipe, overrides)
    options = TrackedOptions(config.options)
    config = config.model_copy(update={"options": options})
    method_class = find_method(config.method)
    with (
        init_process_group(config.cluster.timeout) as device,
        translate_distributed_errors(),
        ExitStack() as stack,
    ):
        is_writer = ranks.get_rank() == 0
        resume_point: tuple[int, RunRecord | None] = (0, None)
        with ranks.fail_on_all_ranks():
            if is_writer:
                stack.enter_context(records.lock_run_directory(run_directory))
                resume_point = _find_resume_point(run_directory, config)
        require_shared_directory(run_directory)
        step, previous_record = ranks.all_gather_objects(resume_point)[0]

        inputs = read_inputs(data, config, method_class, run_directory, previous_record)
        with ranks.fail_on_all_ranks():
            seed_device(config.seed, device)
            train_table, is_new = inputs.partition.data.train, previous_record is None
            method = method_class(inputs.shrink_batch(config), train_table, device, fresh=is_new)
            validate_sharding(method)
            validate_phases(method)
        inputs = inputs.add_extra_images(method.extra_images)
        is_finished = (
            previous_record is not None
            and previous_record.status == "finished"
            and (run_directory / "model").exists()
        )
        with ranks.fail_on_all_ranks():
            if previous_record:
                inputs.require_unchanged(previous_record.inputs, run_directory)
            if is_writer and not is_finished:
                _write_run_records(run_directory, config, inputs, device, step, previous_record)

        watchdog = stack.enter_context(Watchdog(config.cluster.timeout))
        if is_writer:
            stack.enter_context(sync_in_background(run_directory, config.tracking))
        if is_finished:
            logger.info(f"{run_directory} has finished already.")
            return records.read_scores(run_directory)
        if is_writer:
            stack.enter_context(records.record_exit_status(run_directory))
        stack.callback(watchdog.pause_timeout)
        action = f"Resuming after step {step}" if step else "Training"
        logger.info(f"{action} on {_describe_device(device)}.")
        with ranks.fail_on_all_ranks():
            checkpoint = load_checkpoint(run_directory, step) if previous_record else None
        trainer = Trainer(method, inputs, run_directory, watchdog, checkpoint)
        del checkpoint  # its tensors have been copied into the engines
        trainer.run_steps(options)
        return trainer.finish_run()


def _find_resume_point(run_directory: Path, config: Config) -> tuple[int, RunRecord | None]:
    """Return the last checkpoint's step and the run's record, or (0, None) if nothing is saved."""
    record, steps = records.load_record(run_directory), list_checkpoint_steps(run_directory)
    if isinstance(record, SweepRecord):
        raise UserError(f"{run_directory} is a sweep; choose another directory as --out")
    if not steps and not (run_directory / "model").exists():
        return 0, None
    if record is None:
        raise UserError(f"{run_directory} has no run.json, so it cannot resume; choose a new --out")
    stored = records.get_resume_invariants(record.settings, type(config))
    requested = records.get_resume_invariants(config.to_flat_dict(), type(config))
    if changes := records.list_differences(stored, requested):
        raise records.make_resume_mismatch_error(run_directory, changes)
    return max(steps, default=0), record


def _write_run_records(
    run_directory: Path,
    config: Config,
    inputs: RunInputs,
    device: torch.device,
    step: int,
    previous_record: RunRecord | None,
) -> None:
    """Write the run's records, and discard any metrics logged after `step`."""
    for directory in (run_directory, run_directory / "checkpoints", run_directory / "pictures"):
        remove_partial_outputs(directory)
    record = RunRecord(
        settings=config.to_flat_dict(),
        metadata=dict(inputs.metadata),
        inputs=(previous_record.inputs if previous_record else {}) | inputs.digests,
        ranks=ranks.get_world_size(),
        device=_describe_device(device),
    )
    if previous_record:
        record.id = previous_record.id
    elif (
        isinstance(aborted_record := records.load_record(run_directory), RunRecord)
        and aborted_record.settings == record.settings
        and aborted_record.inputs == record.inputs
    ):
        # A job that was killed before its first checkpoint also keeps its MLflow run.
        record.id = aborted_record.id
    write_text(run_directory / "config.yaml", format_recipe(config))
    write_run_table(run_directory, inputs.partition)
    inputs.provenance.save(run_directory / PROVENANCE_FILE)
    records.rewind_metrics(run_directory, step)
    record.save(run_directory)


def _describe_device(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return name if ranks.get_world_size() == 1 else f"{name}, with {ranks.get_world_size()} ranks"
