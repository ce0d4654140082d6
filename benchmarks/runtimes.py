"""Baselines: tuned ONNX Runtime and OpenVINO pipelines, from image files to features."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from greyreid.core.inference.backends.openvino import select_batch_size
from greyreid.core.inference.runtimes import get_openvino_core, import_onnxruntime, import_openvino
from greyreid.core.runtime.workers import get_local_cpu_count

Embed = Callable[[list[str]], np.ndarray]
Size = tuple[int, int]


def build_onnx_embedder(onnx_path: Path, size: Size, image_count: int) -> Embed:
    """Use all cores for a single image. For more, run one batch per core, which is faster."""
    is_batched = image_count > 1
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1 if is_batched else get_local_cpu_count()
    # Spinning threads would slow the implementation that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(onnx_path, options, providers=["CPUExecutionProvider"])

    def embed_batch(paths: list[str]) -> np.ndarray:
        return session.run(None, {"images": _load_images(paths, size)})[0]

    def embed_in_threads(paths: list[str]) -> np.ndarray:
        with ThreadPoolExecutor(get_local_cpu_count()) as pool:
            return np.concatenate(list(pool.map(embed_batch, _split_batches(paths, size))))

    return embed_in_threads if is_batched else embed_batch


def build_openvino_embedder(onnx_path: Path, size: Size, image_count: int, precision: str) -> Embed:
    """Compile for a static shape, in latency mode for a single image and else throughput mode."""
    is_batched = image_count > 1
    compiled = compile_with_openvino(
        onnx_path,
        (select_batch_size(image_count // get_local_cpu_count(), size), 3, *size),
        precision,
        PERFORMANCE_HINT="THROUGHPUT" if is_batched else "LATENCY",
    )
    if not is_batched:
        request = compiled.create_infer_request()
        return lambda paths: request.infer(_load_images(paths, size), share_inputs=True)[0]
    queue = import_openvino().AsyncInferQueue(compiled, 2 * get_local_cpu_count())

    def embed_asynchronously(paths: list[str]) -> np.ndarray:
        outputs: dict[int, np.ndarray] = {}

        def store_output(finished_request: Any, batch_index: int) -> None:
            outputs[batch_index] = finished_request.get_output_tensor().data.copy()

        queue.set_callback(store_output)
        for batch_index, batch in enumerate(_split_batches(paths, size)):
            queue.start_async(_load_images(batch, size), batch_index)
        queue.wait_all()
        return np.concatenate([outputs[index] for index in sorted(outputs)])

    return embed_asynchronously


def compile_with_openvino(
    graph_path: Path, shape: tuple[int, ...], precision: str, **properties: Any
) -> Any:
    """Compile the graph for the CPU, with the input `shape` and OpenVINO's `properties`."""
    core = get_openvino_core()
    graph = core.read_model(graph_path)
    graph.reshape(list(shape))
    properties |= {"INFERENCE_PRECISION_HINT": precision.replace("fp", "f")}
    return core.compile_model(graph, "CPU", properties)


def _load_images(paths: list[str], size: Size) -> np.ndarray:
    """Return float32 RGB images [N, 3, H, W], from 0 to 255."""
    images = [
        Image.open(path).convert("RGB").resize(size[::-1], Image.Resampling.BILINEAR)
        for path in paths
    ]
    return np.stack(list(map(np.asarray, images))).transpose(0, 3, 1, 2).astype(np.float32, "C")


def _split_batches(paths: list[str], size: Size) -> list[list[str]]:
    """Split `paths` into batches of the size that greyreid uses."""
    length = select_batch_size(len(paths) // get_local_cpu_count(), size)
    return [paths[start : start + length] for start in range(0, len(paths), length)]
