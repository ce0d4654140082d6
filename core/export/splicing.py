"""Splice an imported ONNX graph into an export, between preprocessing and postprocessing."""

import numpy as np
import onnx
from onnx import compose, helper, inliner, numpy_helper, version_converter

from greyreid.core.inference.imported.graphs import get_onnx_constants
from greyreid.core.inference.imported.network import PLACEHOLDER_OPERATOR, ImportedNetwork
from greyreid.core.inference.pipeline import make_probe_images
from greyreid.core.inference.runtimes import create_onnx_session
from greyreid.core.runtime.errors import UserError, summarize_error
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_MIN_OPSET = 13  # per-channel int8 needs it, and the surrounding nodes convert to none lower
_PREFIX = "imported/"
_DISTILL_ADVICE = "train `distill` with it as the teacher, and export the student"


def require_onnx_graph(imported: ImportedNetwork) -> None:
    """Raise `UserError` if `imported` holds OpenVINO's IR."""
    if imported.spec.runtime != "onnx":
        raise UserError(
            f"OpenVINO IR cannot be exported; import the model's ONNX file, or {_DISTILL_ADVICE}"
        )


def splice_imported_graph(export: onnx.ModelProto, imported: ImportedNetwork) -> onnx.ModelProto:
    """Return `export` with the graph of `imported` in place of its placeholder node.

    The result has the imported graph's opset, and its batch size if that cannot be made dynamic.
    """
    source = _load_graph(imported)
    opset = max(_get_opset(source), _MIN_OPSET)
    source, export = _convert_opset(source, opset), _convert_opset(export, opset)
    dynamic_model = _make_batch_dynamic(source, imported.spec.batch or 1)
    if _accepts_any_batch(dynamic_model, imported):
        source = dynamic_model
    else:
        batch_size = imported.spec.batch or 1
        logger.info(
            f"The export keeps the fixed batch size of {imported.name}, which is {batch_size}."
        )
        for port in (*export.graph.input, *export.graph.output):
            port.type.tensor_type.shape.dim[0].dim_value = batch_size

    prefixed, nodes = compose.add_prefix(source, _PREFIX).graph, list(export.graph.node)
    index = [f"{node.domain}::{node.op_type}" for node in nodes].index(PLACEHOLDER_OPERATOR)
    placeholder = nodes[index]
    nodes[index : index + 1] = [
        helper.make_node("Identity", placeholder.input, [prefixed.input[0].name]),
        *prefixed.node,
        helper.make_node("Flatten", [prefixed.output[0].name], ["imported"]),
        helper.make_node("Cast", ["imported"], placeholder.output, to=onnx.TensorProto.FLOAT),
    ]
    weights = [*export.graph.initializer, *prefixed.initializer]
    graph = helper.make_graph(nodes, "main", export.graph.input, export.graph.output, weights)
    ir_version = max(export.ir_version, source.ir_version)
    return helper.make_model(graph, opset_imports=source.opset_import, ir_version=ir_version)


def _load_graph(imported: ImportedNetwork) -> onnx.ModelProto:
    """Return the graph with functions inlined, and only its image input and feature output."""
    model = inliner.inline_local_functions(onnx.load_from_string(imported.contents[0]))
    model.ir_version = max(model.ir_version, 4)  # older versions list every weight as an input
    graph, weight_names = model.graph, {weight.name for weight in model.graph.initializer}
    (images,) = [port for port in graph.input if port.name not in weight_names]
    (features,) = [port for port in graph.output if port.name == imported.spec.output]
    for ports, port in [(graph.input, images), (graph.output, features)]:
        del ports[:]
        ports.append(port)
    return model


def _get_opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if _get_opset(model) == opset:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise UserError(
            f"cannot convert from opset {_get_opset(model)} to {opset} ({summarize_error(error)}); "
            f"import a graph of opset 18, or {_DISTILL_ADVICE}"
        ) from None


def _make_batch_dynamic(model: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    """Return a copy of `model` whose reshapes to `batch_size` rows accept any number of rows.

    Tracing writes the batch size into reshapes. Other sizes can equal it, so verify the result.
    """
    dynamic_model = onnx.ModelProto()
    dynamic_model.CopyFrom(model)
    graph = dynamic_model.graph
    del graph.value_info[:]
    graph.input[0].type.tensor_type.ClearField("shape")
    graph.output[0].ClearField("type")
    constants = get_onnx_constants(graph)
    for node in graph.node:
        target = constants.get(node.input[1]) if node.op_type == "Reshape" else None
        if target is not None and target.data_type:
            first, *rest = numpy_helper.to_array(target).tolist() or [None]
            if first == batch_size:
                node.input[1] = f"{node.output[0]}/shape"
                shape = np.array([0 if -1 in rest else -1, *rest])  # 0 copies the input's size
                graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
                del node.attribute[:]  # `allowzero`
    return dynamic_model


def _accepts_any_batch(model: onnx.ModelProto, imported: ImportedNetwork) -> bool:
    """Return whether `model` reproduces the features of `imported` at another batch size."""
    pixels = make_probe_images(imported.size, 2 if imported.spec.batch == 3 else 3)
    views = imported.palette(pixels.permute(0, 3, 1, 2).float())
    expected = imported(views).numpy()
    feed = {model.graph.input[0].name: imported.convert_input(views[0]).numpy()}
    try:
        (actual,) = create_onnx_session(model.SerializeToString()).run(None, feed)
        error = np.linalg.norm(actual.reshape(len(actual), -1) - expected)
    except Exception:  # ONNX Runtime's error classes have no common base
        return False
    return len(actual) == len(expected) and bool(error <= 1e-3 * np.linalg.norm(expected))
