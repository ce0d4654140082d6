"""Captures a phase's step as one CUDA graph, which removes the host's launch overhead."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from greyreid.core.methods import Batch

StepFunction = Callable[[Batch], dict[str, Tensor]]

_WARMUP_STEPS = 2  # eager steps per input shape, in which kernels are compiled and autotuned


class CudaGraphRunner:
    """Runs a step function that launches the same kernels for all batches of one shape."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self.reset_graph()

    def reset_graph(self) -> None:
        """Free the graph and its memory. Required whenever the step starts to read new tensors."""
        self._input_shape: torch.Size | None = None
        self._captured_step: CapturedStep | None = None
        self._warmup_count = 0

    def run_step(self, step_function: StepFunction, batch: Batch) -> dict[str, Tensor]:
        """Return `step_function(batch)`: eagerly during warm-up, and then from the graph."""
        if batch.images.shape != self._input_shape:
            self.reset_graph()
            self._input_shape = batch.images.shape
        if self._warmup_count < _WARMUP_STEPS:
            self._warmup_count += 1
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss_dict = step_function(batch)
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss_dict
        if self._captured_step is None:
            self._captured_step = CapturedStep(step_function, batch, self._stream)
        return self._captured_step.replay_graph(batch)


class CapturedStep:
    """A CUDA graph of one step, with its static input and output tensors."""

    def __init__(
        self, step_function: StepFunction, batch: Batch, stream: torch.cuda.Stream
    ) -> None:
        self._static_batch = replace(
            batch,
            views=[view.clone() for view in batch.views],
            labels={name: values.clone() for name, values in batch.labels.items()},
            images=batch.images.clone(),
            augmentation=batch.augmentation.clone(),
            cameras=None if batch.cameras is None else batch.cameras.clone(),
        )
        self._graph = torch.cuda.CUDAGraph()
        # DALI's threads use the GPU during the capture, which the default mode forbids.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            loss_dict = step_function(self._static_batch)
            self._loss_names = list(loss_dict)
            self._static_losses = torch.stack(list(loss_dict.values()))

    def replay_graph(self, batch: Batch) -> dict[str, Tensor]:
        """Copy `batch` into the static inputs, replay, and return a copy of the losses."""
        static_inputs = _list_tensors(self._static_batch)
        for static_input, tensor in zip(static_inputs, _list_tensors(batch), strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        return dict(zip(self._loss_names, self._static_losses.clone(), strict=True))


def _list_tensors(batch: Batch) -> list[Tensor]:
    tensors = [*batch.views, *batch.labels.values(), batch.images, batch.augmentation]
    if batch.cameras is not None:
        tensors.append(batch.cameras)
    return tensors
