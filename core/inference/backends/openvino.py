"""The OpenVINO backends: for traced PyTorch networks, and for imported IR."""

import threading
import warnings
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.loading.pillow import Size
from greyreid.core.inference.backends.base import BatchPlan
from greyreid.core.inference.backends.graph import CompiledGraph, GraphBackend, SerializedGraph
from greyreid.core.inference.pipeline import EmbeddingPipeline, make_probe_images
from greyreid.core.inference.runtimes import (
    compile_openvino_model,
    get_port_name,
    import_openvino,
    read_openvino_model,
)
from greyreid.core.runtime.devices import has_bf16
from greyreid.core.runtime.errors import summarize_error
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_MIN_COSINE = {"bf16": 0.9995, "fp32": 0.99999}  # to PyTorch's fp32 features of the probe images
_MIN_PARAMETERS_FOR_BF16 = 10**6  # with fewer, decoding dominates the time
_MAX_BATCH_PIXELS = 2**17  # for batches above 4; a larger one overflows one core's cache
_LATENCY_PLAN = BatchPlan(batch_size=1)  # one image at a time, on all cores


class OpenVinoBackend:
    """Runs `traced_model`, an OpenVINO model of an `EmbeddingPipeline`, on the CPU.

    The model is compiled once for each batch size and stream count, on first use.
    """

    device = torch.device("cpu")

    def __init__(self, traced_model: Any, size: Size, precision: str) -> None:
        self.precision = precision
        self._traced_model, self._size = traced_model, size
        self._core_count = torch.get_num_threads()
        self._compiled_models: dict[tuple[int, int], tuple[Any, SimpleQueue[Any]]] = {}
        self._compile_lock = threading.Lock()

    @classmethod
    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def build_if_accurate(
        cls, pipeline: EmbeddingPipeline, allow_low_precision: bool
    ) -> Self | None:
        """Trace `pipeline`, and return a backend in the fastest precision that agrees with PyTorch.

        If there is none, or tracing fails, log the cause and return None.
        """
        size = pipeline.network.size
        probes = make_probe_images(size, 2)
        expected = pipeline(probes)
        is_large = sum(map(Tensor.numel, pipeline.parameters())) >= _MIN_PARAMETERS_FOR_BF16
        try_bf16 = allow_low_precision and is_large and has_bf16(cls.device)
        try:
            # Other pixels than the probes', so that a trace that depends on its input is caught.
            traced_model = trace_pipeline(pipeline, 255 - probes)
            for precision in ["bf16", "fp32"] if try_bf16 else ["fp32"]:
                backend = cls(traced_model, size, precision)
                actual = torch.cat([backend.embed_batch(x, _LATENCY_PLAN) for x in probes.split(1)])
                if (cosine := (actual * expected).sum(1).min()) >= _MIN_COSINE[precision]:
                    return backend
            cause = f"its features have a cosine of only {cosine:.6f} to PyTorch's"
        except Exception as error:  # the tracer and the converter raise many exception classes
            cause = f"{type(error).__name__}: {summarize_error(error)}"
        logger.info(
            f"OpenVINO cannot run {pipeline.network.name} ({cause}); falling back to PyTorch."
        )
        return None

    def plan_batches(self, image_count: int) -> BatchPlan:
        """Optimise a few images for latency, and more for throughput, with one stream per core."""
        core_count = self._core_count
        if image_count < min(max(2, core_count), 4):
            return _LATENCY_PLAN
        return BatchPlan(
            select_batch_size(image_count // core_count, self._size),
            worker_count=core_count + (core_count + 1) // 2,  # some always wait for the GIL
            stream_count=core_count,
        )

    def embed_batch(self, images: Tensor, plan: BatchPlan) -> Tensor:
        compiled_model, idle_requests = self._get_compiled_model(plan)
        try:
            request, input_buffer, output_buffer = idle_requests.get_nowait()
        except Empty:
            request = compiled_model.create_infer_request()
            input_buffer = request.get_input_tensor().data
            output_buffer = request.get_output_tensor().data
        pixels = images.numpy()
        input_buffer[: len(pixels)] = pixels
        request.infer(share_outputs=True)
        features = output_buffer[: len(pixels)].copy()
        idle_requests.put((request, input_buffer, output_buffer))
        return torch.from_numpy(features)

    def _get_compiled_model(self, plan: BatchPlan) -> tuple[Any, SimpleQueue[Any]]:
        """Return the compiled model for `plan`, and the queue of its idle inference requests."""
        key = plan.batch_size, plan.stream_count
        with self._compile_lock:
            if key not in self._compiled_models:
                self._traced_model.reshape([plan.batch_size, *self._size, 3])
                compiled_model = compile_openvino_model(
                    self._traced_model, self.precision, self._core_count, plan.stream_count
                )
                self._compiled_models[key] = compiled_model, SimpleQueue()
            return self._compiled_models[key]


class OpenVinoIrBackend(GraphBackend):
    """Runs a graph in OpenVINO's IR format."""

    @staticmethod
    def compile_graph(
        graph: SerializedGraph, thread_count: int, stream_count: int
    ) -> CompiledGraph:
        model = read_openvino_model(*graph.contents)
        output_index = list(map(get_port_name, model.outputs)).index(graph.output_name)
        model.reshape(list(graph.input_shape))
        compiled_model = compile_openvino_model(model, "fp32", thread_count, stream_count)

        def run_request(inputs: np.ndarray) -> np.ndarray:
            request = compiled_model.create_infer_request()
            return request.infer(inputs, share_inputs=True)[output_index]

        return run_request


def select_batch_size(images_per_core: int, size: Size) -> int:
    """Return a batch size at which each core gets several batches of `size` images.

    There are only three sizes, because each needs its own compilation.
    """
    if images_per_core >= 64 and 16 * size[0] * size[1] <= _MAX_BATCH_PIXELS:
        return 16
    return 4 if images_per_core >= 16 else 1


def trace_pipeline(pipeline: EmbeddingPipeline, example: Tensor) -> Any:
    """Return `pipeline` as an OpenVINO model, traced on the uint8 batch `example` [N, H, W, 3].

    This calls the PyTorch frontend directly, since `openvino.convert_model` may send telemetry.
    """
    frontend = import_openvino("openvino.frontend").FrontEndManager().load_by_framework("pytorch")
    decoder_class = import_openvino("openvino.frontend.pytorch.fx_decoder").TorchFXPythonDecoder
    dynamic_batch = ({0: torch.export.Dim.DYNAMIC},)
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(pipeline, (example,), dynamic_shapes=dynamic_batch)
        decoder = decoder_class.from_exported_program(program, dynamic_shapes=False)
        return frontend.convert(frontend.load(decoder))
