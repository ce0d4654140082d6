"""The training loop, which all methods use."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.runs import records
from greyreid.cluster.runs.checkpoints import Checkpoint, save_checkpoint
from greyreid.cluster.runs.inputs import RunInputs
from greyreid.cluster.training.checks import report_unread_options, require_options_read
from greyreid.cluster.training.evaluator import DistributedEvaluator
from greyreid.cluster.training.metrics import MetricsAccumulator, require_finite
from greyreid.cluster.training.step import TrainStep, get_global_batch_size
from greyreid.cluster.training.watchdog import Watchdog
from greyreid.core.config.options import TrackedOptions
from greyreid.core.inference.model import Model
from greyreid.core.methods import Batch, Method
from greyreid.core.methods.batches import BatchLoader
from greyreid.core.methods.method import RoundState
from greyreid.core.models.network import Network
from greyreid.core.models.storage import make_frozen_copy, save_model
from greyreid.core.runtime import ranks
from greyreid.core.runtime.outputs import write_atomically, write_json
from greyreid.core.runtime.progress import show_progress


class Trainer:
    """Trains `method` from `checkpoint`, or from step 0, and writes to `run_directory`.

    A `step` is an index from 0. Logs and file names use `step_count`, the steps completed.
    """

    def __init__(
        self,
        method: Method,
        inputs: RunInputs,
        run_directory: Path,
        watchdog: Watchdog,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._method, self._inputs, self._watchdog = method, inputs, watchdog
        self._run_directory, self._is_writer = run_directory, ranks.get_rank() == 0
        self._config = method.config.train
        self._first_step: int = checkpoint.step if checkpoint else 0
        self._round_state: RoundState = checkpoint.round_state if checkpoint else {}
        state = checkpoint.tensors if checkpoint else None
        self._train_step = TrainStep(method, self._first_step, state)
        self._metrics = MetricsAccumulator(get_global_batch_size(method))

    def run_steps(self, options: TrackedOptions) -> None:
        """Run the remaining steps. `options` is the method's `config.options`."""
        first_step, total_steps = self._first_step, self._config.steps
        progress_bar = show_progress(
            None, "training", initial=first_step, total=total_steps, unit=" steps", delay=0
        )
        with progress_bar, closing(self._iter_batches()) as batches:
            for step, batch in enumerate(batches, first_step):
                self._metrics.add_losses(step + 1, self._train_step.run_phases(batch, step))
                if step == 0:  # before any checkpoint, so a corrected command reuses the directory
                    require_options_read(self._method, options)
                progress_bar.update()
                if metrics := self._run_periodic_tasks(step + 1):
                    progress_bar.set_postfix_str(_format_progress(metrics), refresh=False)
        if first_step == 0:
            report_unread_options(self._method, options)

    def finish_run(self) -> dict[str, Any] | None:
        """Save the model. Return its test scores, or None if there is nothing to evaluate."""
        network, weights = self._method.network, self._train_step.gather_network_weights()
        model_directory = self._run_directory / "model"
        with ranks.fail_on_all_ranks():
            if self._is_writer and not model_directory.exists():
                save_model(model_directory, network, weights, self._inputs.provenance)
        if not (self._inputs.test and isinstance(network, Network)):
            return None
        evaluator = self._make_evaluator(make_frozen_copy(network, weights), is_interruptible=True)
        scores = evaluator.evaluate_retrieval(*self._inputs.test)
        with ranks.fail_on_all_ranks():
            if self._is_writer:
                write_json(self._run_directory / "eval.json", scores)
        return scores

    def _iter_batches(self) -> Generator[Batch, None, None]:
        """Prefetching restarts at each round, since the round's state determines its batches."""
        step, total_steps = self._first_step, self._config.steps
        round_length, loader = self._method.steps_per_round, BatchLoader(self._method)
        while step < total_steps:
            stop = total_steps
            if round_length:
                if step % round_length == 0:
                    self._round_state = self._start_round(step)
                self._method.enter_round(self._round_state)
                stop = min(stop, step - step % round_length + round_length)
            try:
                with closing(loader.iter_batches(range(step, stop))) as batches:
                    yield from self._metrics.time_batches(batches)
            finally:
                self._train_step.reset_graphs()  # they may read tensors of the previous round
            step = stop

    def _start_round(self, step: int) -> RoundState:
        """Return rank 0's state on all ranks, so that rounding errors cannot make them diverge."""
        evaluator = self._make_evaluator(self._snapshot_network(step))
        self._watchdog.pause_timeout()
        self._train_step.seed_step(step)
        state = self._method.start_round(step, evaluator.embed_paths)
        arrays = {name: np.array(value) for name, value in state.items()} if self._is_writer else {}
        return ranks.all_gather_objects(arrays)[0]

    def _run_periodic_tasks(self, step_count: int) -> dict[str, float]:
        """Log, evaluate, checkpoint and stop, where due. Return any training metrics read."""
        config, is_last_step = self._config, step_count == self._config.steps
        should_log, should_evaluate, should_save = (
            is_last_step or (interval > 0 and step_count % interval == 0)
            for interval in (config.log_every, config.eval_every, config.checkpoint_every)
        )
        is_task_due = should_log or should_evaluate or should_save
        watchdog = self._watchdog
        should_stop = watchdog.poll_stop() if is_task_due else watchdog.poll_stop_async()
        if not (is_task_due or should_stop):
            return {}
        metrics = self._metrics.flush_metrics()
        scores = self._run_validation(step_count) if should_evaluate else {}
        if should_log or scores:
            with ranks.fail_on_all_ranks():
                if self._is_writer:
                    entry = {"step": step_count} | metrics | scores
                    records.append_metrics(self._run_directory, entry)
        if should_save or should_stop:
            self._save_checkpoint(step_count)
        if should_stop and not is_last_step:
            raise Stopped(f"stopped after step {step_count}; the same command resumes")
        self._metrics.reset_timer()
        return metrics

    def _run_validation(self, step_count: int) -> dict[str, float]:
        """Return the validation metrics, and save the method's preview image if it has one."""
        method = self._method
        validation = self._inputs.validation if isinstance(method.network, Network) else None
        if not validation and type(method).render_preview is Method.render_preview:
            return {}
        network = self._snapshot_network(step_count)
        with ranks.fail_on_all_ranks():
            if self._is_writer and (preview := method.render_preview(network)):
                path = self._run_directory / "pictures" / f"step-{step_count:08}.png"
                with write_atomically(path) as temporary_path:
                    preview.save(temporary_path)
        if not validation:
            return {}
        scores = self._make_evaluator(network).evaluate_retrieval(*validation)
        self._watchdog.poll_stop()  # restarts the timeout
        scores_by_prefix = {"val": scores}
        for source, source_scores in scores.get("sources", {}).items():
            scores_by_prefix[f"val/{source}"] = source_scores
        return {
            f"{prefix}/{key}": values[key]
            for prefix, values in scores_by_prefix.items()
            for key in ("mAP", "rank1")
        }

    def _snapshot_network(self, step_count: int) -> Any:
        weights = self._train_step.gather_network_weights()
        require_finite(weights, step_count)
        return make_frozen_copy(self._method.network, weights).to(self._method.device)

    def _make_evaluator(
        self, network: Network, is_interruptible: bool = False
    ) -> DistributedEvaluator:
        model = Model(network, self._method.device, compile=bool(self._config.compile))
        return DistributedEvaluator(model, self._watchdog, is_interruptible)

    def _save_checkpoint(self, step_count: int) -> None:
        checkpoint = Checkpoint(step_count, self._train_step.gather_state(), self._round_state)
        require_finite(checkpoint.tensors, step_count)
        with ranks.fail_on_all_ranks():
            if self._is_writer:
                save_checkpoint(self._run_directory, checkpoint, self._config.keep_checkpoints)


def _format_progress(metrics: dict[str, float]) -> str:
    throughput, data_wait = metrics["images_per_second"], metrics["data_wait"]
    return f"loss {metrics['loss']:.3f}, {throughput:.0f} images/s, data wait {data_wait:.0%}"
