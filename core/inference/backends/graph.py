"""The base class of the backends that run a serialized graph from another toolkit."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.loading.pillow import Size
from greyreid.core.inference.backends.base import BatchPlan, plan_serial_batches
from greyreid.core.runtime.workers import map_in_threads

CompiledGraph = Callable[[np.ndarray], np.ndarray]
Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class SerializedGraph:
    """A graph's files, and the input and output through which it is run."""

    contents: list[bytes]  # an ONNX file, or OpenVINO's .xml and .bin
    input_shape: tuple[int, ...]  # of one request, with the batch dimension first
    output_name: str


class GraphBackend(ABC):
    """Runs `graph` on the CPU in its own precision. A subclass binds it to one runtime.

    `preprocess` maps uint8 images [N, H, W, 3] of `size` to the graph's input, and `postprocess`
    maps the graph's output [N, D] to L2-normalised features.
    """

    device = torch.device("cpu")
    precision = "fp32"

    def __init__(
        self, graph: SerializedGraph, size: Size, preprocess: Transform, postprocess: Transform
    ) -> None:
        self._graph, self._size = graph, size
        self._preprocess, self._postprocess = preprocess, postprocess
        self._compiled_graphs: dict[int, CompiledGraph] = {}  # by stream count
        self._compile_lock = threading.Lock()

    @staticmethod
    @abstractmethod
    def compile_graph(
        graph: SerializedGraph, thread_count: int, stream_count: int
    ) -> CompiledGraph:
        """Compile `graph` for `stream_count` callers, which share `thread_count` threads."""

    def plan_batches(self, image_count: int) -> BatchPlan:
        return plan_serial_batches(self._size, self.device)

    @torch.inference_mode()
    def embed_batch(self, images: Tensor, plan: BatchPlan) -> Tensor:
        return self._postprocess(self.run_graph(self._preprocess(images)))

    def run_graph(self, inputs: Tensor) -> Tensor:
        """Return the graph's float32 output [N, D] for any number N of preprocessed `inputs`.

        A single request uses all cores. Several run in parallel, one per core, which is faster.
        """
        array, input_shape = inputs.numpy(), self._graph.input_shape
        request_size, thread_count = input_shape[0], torch.get_num_threads()
        starts = range(0, len(array), request_size)
        stream_count = thread_count if len(starts) > 1 else 1
        compiled_graph = self._get_compiled_graph(thread_count, stream_count)

        def run_request(start: int) -> np.ndarray:
            padded = np.resize(array[start : start + request_size], input_shape)
            return compiled_graph(padded).reshape(request_size, -1)

        outputs = list(map_in_threads(run_request, starts, stream_count, len(starts)))
        return torch.from_numpy(np.concatenate(outputs, dtype=np.float32)[: len(array)])

    def _get_compiled_graph(self, thread_count: int, stream_count: int) -> CompiledGraph:
        with self._compile_lock:
            if stream_count not in self._compiled_graphs:
                compiled_graph = self.compile_graph(self._graph, thread_count, stream_count)
                self._compiled_graphs[stream_count] = compiled_graph
            return self._compiled_graphs[stream_count]
