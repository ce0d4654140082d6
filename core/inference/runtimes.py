"""Access to ONNX Runtime and OpenVINO. Both send telemetry unless they are first imported here."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from greyreid.core.runtime.scoped import hide_module, override_environment

_ONNX_LOG_LEVEL_FATAL = 4  # errors are raised, so they need not be printed as well


def import_onnxruntime(module: str = "onnxruntime") -> Any:
    """Import ONNX Runtime or its submodule `module`, with telemetry disabled."""
    with override_environment({"ORT_DISABLE_TELEMETRY": "1"}):
        return import_module(module)


def create_onnx_session(contents: bytes, thread_count: int = 0) -> Any:
    """Return a CPU session for the ONNX file `contents`. A `thread_count` of 0 uses all cores."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _ONNX_LOG_LEVEL_FATAL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])


def import_openvino(module: str = "openvino") -> Any:
    """Import OpenVINO or its submodule `module`, with telemetry disabled."""
    with hide_module("openvino_telemetry"):
        return import_module(module)


@cache
def get_openvino_core() -> Any:
    """Return the process's only `openvino.Core`.

    Each instance installs an alternate signal stack and frees it on destruction. After two were
    destroyed in the wrong order, the next signal would crash the process.
    """
    return import_openvino().Core()


def read_openvino_model(xml: bytes, weights: bytes) -> Any:
    """Return the OpenVINO model whose IR files hold `xml` and `weights`."""
    weight_tensor = import_openvino().Tensor(np.frombuffer(weights, np.uint8).copy())
    return get_openvino_core().read_model(xml, weight_tensor)


def get_port_name(port: Any) -> str:
    """Return a stable name for an input or output `port` of an OpenVINO model."""
    return min(port.names, default=port.node.friendly_name)


def compile_openvino_model(model: Any, precision: str, thread_count: int, stream_count: int) -> Any:
    """Compile `model` for the CPU. `stream_count` parallel requests share `thread_count`."""
    properties = {
        "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
        "INFERENCE_NUM_THREADS": thread_count,
        "NUM_STREAMS": stream_count,
        "ENABLE_CPU_PINNING": False,  # other processes would pin the same cores
    }
    return get_openvino_core().compile_model(model, "CPU", properties)
