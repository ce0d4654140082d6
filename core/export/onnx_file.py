"""`export_onnx`: writes a model, with its colour conversions, as a single ONNX file."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch

from greyreid.core.config.schema import validate_image_size
from greyreid.core.data.loading.pillow import Size
from greyreid.core.export.inputs import ExportPipeline, run_export
from greyreid.core.export.int8 import MAX_LOSS, MAX_NOISE, QuantizationSample, quantize_model
from greyreid.core.export.shapes import SHAPE_OPERATORS, fold_shape_nodes
from greyreid.core.export.splicing import require_onnx_graph, splice_imported_graph
from greyreid.core.inference.imported.network import find_imported_network
from greyreid.core.inference.input_formats import InputFormat, validate_input_format
from greyreid.core.inference.model import load_model
from greyreid.core.inference.pipeline import make_probe_images
from greyreid.core.inference.runtimes import create_onnx_session, import_onnxruntime
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath, open_input
from greyreid.core.runtime.logs import get_logger
from greyreid.core.runtime.outputs import OutputType
from greyreid.core.runtime.scoped import suppress_logs_below_error

logger = get_logger(__name__)

_OPSET = 18
_MAX_DISTANCE = 1e-3  # between the L2-normalised features of ONNX Runtime and of PyTorch
# Trackers select a runtime by the file's suffix, so an ONNX file must not have one of these.
_OTHER_FORMATS = {
    "TensorRT": (".engine", ".trt", ".plan"),
    "OpenVINO": (".xml", ".bin", ".blob", "_openvino_model"),
    "PyTorch": (".pt", ".pth", ".pt2", ".pte", ".ckpt", ".torchscript", ".jit"),
    "safetensors": (".safetensors",),
    "TensorFlow": (".tflite", ".pb", ".h5", ".keras", "_saved_model"),
    "Core ML": (".mlmodel", ".mlpackage"),
    "ORT": (".ort",),
    "NCNN": (".param", ".ncnn", "_ncnn_model"),
    "MNN": (".mnn",),
    "RKNN": (".rknn",),
    "Hailo": (".hef",),
}


def _is_greyreid_export(path: Path) -> bool:
    """Search the end of the file, where protobuf stores the metadata, for two of our keys."""
    with open_input(path) as file:
        file.seek(max(0, path.stat().st_size - 4096))
        tail = file.read()
    return b"\n\x0bfingerprint\x12" in tail and b"\n\x05input\x12" in tail


_ONNX_OUTPUT = OutputType("an ONNX file", _is_greyreid_export)


def export_onnx(
    model: StrPath,
    out: StrPath,
    input: InputFormat = "normalized",
    branches: Sequence[str] | None = None,
    trust_code: bool = False,
    *,
    flip: bool = True,
    size: Size | None = None,
    int8: bool = False,
    data: StrPath | None = None,
) -> float:
    """Export a model to ONNX, and verify the export against PyTorch before writing it.

    The graph maps `images`, float RGB [N, 3, H, W], to `features`, L2-normalised [N, D].

    Args:
        model: A run directory or a model directory.
        out: The ONNX file to write.
        input: The pixel scaling of `images`: `normalized`, `raw`, `unit` or `signed`.
        branches: The branches whose features are concatenated; by default all.
        trust_code: Whether to import a network class that greyreid does not ship.
        flip: If false, disables the model's averaging over horizontal flips.
        size: The (height, width) of `images`, which the graph resizes; by default the model's.
        int8: Whether to quantise the convolutions to int8. It requires `data`.
        data: The images on which int8 is calibrated and validated.

    Returns:
        The largest Euclidean distance between the features of ONNX Runtime and of PyTorch on
        probe images, before quantisation.

    Raises:
        UserError: The export disagrees with PyTorch, or int8 loses too much accuracy.
    """
    validate_input_format(input)
    if int8 != (data is not None):
        raise UserError("--int8 and --data require each other: int8 is calibrated on your images")
    _ONNX_OUTPUT.validate_target(out)
    _reject_other_format(out)
    loaded = load_model(model, "cpu", branches, trust_code, flip=flip)
    pipeline = ExportPipeline(
        loaded, input, loaded.size if size is None else validate_image_size(size)
    )
    sample = None if data is None else QuantizationSample.from_data(data)

    contents, fingerprint = _convert_to_onnx(pipeline), loaded.fingerprint
    distance = _measure_max_distance(contents, pipeline)
    if not distance <= _MAX_DISTANCE:
        raise UserError(
            f"ONNX Runtime's features are {distance:.2g} from PyTorch's, above the limit of "
            f"{_MAX_DISTANCE:g}; {out} was not written"
        )
    if sample:
        contents, report = quantize_model(contents, pipeline, sample)
        if not report.is_acceptable:
            raise UserError(
                f"{report}. The limits are an error of {MAX_NOISE:.1%} and a loss of "
                f"{100 * MAX_LOSS:g} mAP, so {out} was not written; omit --int8"
            )
        logger.info(f"The {report}, which is within the limits.")
        fingerprint += ":int8"
    onnx_model = onnx.load_from_string(contents)
    provenance = json.dumps(loaded.provenance.to_json())
    metadata = {"provenance": provenance, "fingerprint": fingerprint, "input": input}
    onnx.helper.set_model_props(onnx_model, metadata)
    with _ONNX_OUTPUT.write_atomically(out) as temporary_path:
        temporary_path.write_bytes(onnx_model.SerializeToString())
    return distance


def _reject_other_format(out: StrPath) -> None:
    for format_name, suffixes in _OTHER_FORMATS.items():
        if Path(out).name.lower().endswith(suffixes):
            raise UserError(
                f"{out} is a name for the {format_name} format, but `export` writes only ONNX; "
                f"pass --out {Path(out).with_suffix('.onnx')}, and convert that file"
            )


def _convert_to_onnx(pipeline: ExportPipeline) -> bytes:
    import_onnxruntime()  # before the exporter imports it with telemetry enabled
    imported = find_imported_network(pipeline)
    if imported is not None:
        require_onnx_graph(imported)
    with suppress_logs_below_error("torch.onnx"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            pipeline,
            (torch.zeros(2, 3, *pipeline.input_size),),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=[{0: "batch"}],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # it holds stack traces with local paths
    model = program.model_proto
    if imported is not None:
        model = splice_imported_graph(model, imported)
    model = fold_shape_nodes(model)
    if any(node.op_type in SHAPE_OPERATORS for node in model.graph.node):
        logger.warning(
            "the export keeps Shape nodes that cannot be folded; BoxMOT on CUDA will refuse it"
        )
    return model.SerializeToString()


@torch.no_grad()
def _measure_max_distance(contents: bytes, pipeline: ExportPipeline) -> float:
    session = create_onnx_session(contents)
    images = pipeline.prepare_input(make_probe_images(pipeline.input_size))
    # Both batch sizes differ from the traced one, which tests the dynamic batch dimension.
    actual = np.concatenate([run_export(session, batch.numpy()) for batch in images.split([1, 3])])
    return float(np.linalg.norm(actual - pipeline(images).numpy(), axis=1).max())
