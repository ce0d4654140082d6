"""Run a sweep on Ray Tune: a search with Optuna and ASHA, or every point of a grid."""

import io
import os
import signal
import tempfile
from contextlib import redirect_stdout
from typing import Any

from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.runs import records
from greyreid.cluster.runs.inputs import get_inherited_provenance, read_sources
from greyreid.cluster.sweeps.local_ray import connect_to_ray
from greyreid.cluster.sweeps.plan import Sweep
from greyreid.cluster.sweeps.resources import get_trial_resources, list_node_resources
from greyreid.cluster.sweeps.space import SearchRange
from greyreid.cluster.sweeps.summary import write_summary
from greyreid.cluster.sweeps.trial_records import list_started_trials
from greyreid.cluster.tracking.background import sync_in_background
from greyreid.core.config.registry import find_method
from greyreid.core.data.check import check_data
from greyreid.core.data.hashes import get_byte_digests
from greyreid.core.data.splits import join_sources, partition_data
from greyreid.core.data.table import ImageTable
from greyreid.core.runtime.errors import UserError, join_lines
from greyreid.core.runtime.files import hash_values
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import remove_partial_outputs

logger = get_logger(__name__)

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "900",  # a stopped trial first writes its checkpoint
}
# Trials must find weights and MLflow where this process does, not under Ray's private HOME.
_FORWARDED_VARIABLE_PREFIXES = ("MLFLOW_", "HF_", "PYTHONPATH", "HOME")
_ASHA_GRACE_PERCENT = 25  # of a trial's steps
_RANDOM_TRIAL_COUNT = 5  # before Optuna's TPE sampler starts to model the scores


def run_sweep(
    sweep: Sweep,
    gpus_per_trial: float | None = None,
    workers: int | None = None,
    *,
    cli_module: str,
) -> list[dict[str, Any]]:
    """Start or resume `sweep`.

    Args:
        sweep: The sweep to run.
        gpus_per_trial: `--gpus-per-trial`; None for one per rank, if the cluster has GPUs.
        workers: `--workers`, the number of ranks per trial.
        cli_module: The module whose `train` command runs a trial, as `python -m` takes it.

    Returns:
        The rows of the sweep's result table.

    Raises:
        Stopped: The sweep received SIGINT or SIGTERM.
    """
    directory = sweep.directory
    with records.lock_run_directory(directory):
        _write_sweep_record(sweep, _validate_data(sweep))
        with (
            sync_in_background(directory, sweep.base_config.tracking),
            records.record_exit_status(directory),
        ):
            previous_handler = signal.getsignal(signal.SIGTERM)
            try:
                with redirect_stdout(io.StringIO()), connect_to_ray() as ray:  # Tune prints banners
                    signal.signal(signal.SIGTERM, signal.default_int_handler)  # replaces Ray's
                    resources, world_size = _choose_resources(ray, gpus_per_trial, workers)
                    _run_trials(sweep, resources, world_size, cli_module)
            except KeyboardInterrupt:
                raise Stopped("stopped; the same command resumes the sweep") from None
            finally:
                signal.signal(signal.SIGTERM, previous_handler)
            return write_summary(sweep)


def _validate_data(sweep: Sweep) -> str:
    """Check that the data has unseen identities to compare trials on, and return its digest."""
    config = sweep.build_trial_config({})
    method_class = find_method(config.method)
    sources = read_sources(sweep.data, method_class)
    provenance = get_inherited_provenance(sources, config, method_class)
    combined = join_sources([partition_data(source, config.data, provenance) for source in sources])
    check_data(combined, method_class.needs_identities).log_and_raise()
    if sweep.reports_test:
        split_name, scored_images = (
            "test",
            ImageTable.concat_rows([combined.data.query, combined.data.gallery]),
        )
    else:
        split_name, scored_images = "validation", combined.validation
    if not len(scored_images) or provenance.find_seen_identities(scored_images):
        heading = (
            f"{', '.join(sweep.data)} has no {split_name} split of unseen identities to compare "
            "trials on."
        )
        raise UserError(join_lines([heading, *combined.notes]))
    images = combined.all_images
    return hash_values(zip(get_byte_digests(images.digests), *images.labels, strict=True))


def _write_sweep_record(sweep: Sweep, data_digest: str) -> None:
    """Write `run.json`, unless it would mix trials of different settings, spaces or data."""
    record = records.SweepRecord(
        settings=sweep.base_config.to_flat_dict(),
        space=sweep.space.model_dump(mode="json"),
        test=sweep.reports_test,
        data=data_digest,
    )
    if previous_record := records.load_record(sweep.directory):
        if not isinstance(previous_record, records.SweepRecord):
            raise UserError(f"{sweep.directory} is a run; pass a new --out for the sweep")
        stored, requested = (
            records.get_resume_invariants(r.settings, type(sweep.base_config))
            | {"space": r.space, "test": r.test, "data": r.data}
            for r in (previous_record, record)
        )
        changes = records.list_differences(stored, requested)
        if not changes:
            record.id = previous_record.id
        elif any(sweep.directory.glob("trials/*/checkpoints/step-*")):
            raise records.make_resume_mismatch_error(sweep.directory, changes)
        else:  # no trial has a checkpoint, and the old points may lie outside the new space
            for trial in list_started_trials(sweep.directory):
                trial.get_path("json").unlink()
    record.save(sweep.directory)


def _choose_resources(
    ray: Any, gpus: float | None, workers: int | None
) -> tuple[dict[str, float], int]:
    """Return `get_trial_resources` for the connected cluster, and report if trials must wait."""
    nodes = list_node_resources(ray.nodes())
    can_grow = bool(os.environ.get("RAY_ADDRESS"))  # a private Ray has only its head
    resources, world_size = get_trial_resources(nodes, gpus, workers, can_grow)
    if resources["gpu"] and not any(node.get("GPU") for node in nodes):
        logger.info(
            "Trials wait for a GPU worker to join Ray. For CPU trials, pass --gpus-per-trial 0."
        )
    return resources, world_size


def _run_trials(
    sweep: Sweep, resources: dict[str, float], world_size: int, cli_module: str
) -> None:
    from ray import tune

    from greyreid.cluster.sweeps.trial import ProgressReporter, Trial

    if sweep.space.search:
        param_space = {key: _build_domain(tune, r) for key, r in sweep.space.search.items()}
        tune_options = _build_search_options(sweep)
    else:
        param_space = {"trial": tune.grid_search(list(sweep.list_grid_trials()))}
        tune_options = {}

    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_FORWARDED_VARIABLE_PREFIXES)
    }
    environment["PWD"] = os.getcwd()
    if not resources["gpu"]:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    trainable = tune.with_parameters(
        Trial, sweep=sweep, world_size=world_size, environment=environment, cli_module=cli_module
    )
    os.environ.update(_TUNE_ENVIRONMENT)
    logger.info(f"Each trial's log is in {sweep.directory / 'notes'}.")
    remove_partial_outputs(sweep.directory)
    with tempfile.TemporaryDirectory(
        prefix=".partial-", dir=sweep.directory, ignore_cleanup_errors=True
    ) as storage_path:
        tune.Tuner(
            tune.with_resources(trainable, resources),
            param_space=param_space,
            tune_config=tune.TuneConfig(**tune_options),
            run_config=tune.RunConfig(
                "tune",
                storage_path,
                verbose=0,
                callbacks=[ProgressReporter(sweep)],
                # Trials checkpoint in their run directories, not through Tune.
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _build_search_options(sweep: Sweep) -> dict[str, Any]:
    """Return the `TuneConfig` arguments of a search. Trials that have started are queued first."""
    import optuna
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    started_points = [trial.settings for trial in list_started_trials(sweep.directory)]
    # Each resume needs a new seed, or the sampler would propose its first points again.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=_RANDOM_TRIAL_COUNT,
        seed=(sweep.base_config.seed + len(started_points)) % 2**32,
    )
    objective = {"metric": "mAP", "mode": "max"}
    return {
        "search_alg": OptunaSearch(points_to_evaluate=started_points, sampler=sampler, **objective),
        # `max_t` exceeds 100, so that ASHA never stops a trial that is about to finish.
        "scheduler": ASHAScheduler(
            "percent", max_t=101, grace_period=_ASHA_GRACE_PERCENT, reduction_factor=2, **objective
        ),
        "num_samples": max(sweep.trial_count, len(started_points)),
    }


def _build_domain(tune: Any, search_range: SearchRange) -> Any:
    if search_range.choice:
        return tune.choice(search_range.choice)
    if search_range.integer:
        return tune.randint(search_range.integer[0], search_range.integer[1] + 1)
    if search_range.uniform:
        return tune.uniform(*search_range.boundary_values)
    return tune.loguniform(*search_range.boundary_values)
