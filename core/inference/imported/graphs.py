"""Reads and inspects ONNX graphs and OpenVINO IR through one interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from greyreid.core.inference.runtimes import create_onnx_session, get_port_name, read_openvino_model
from greyreid.core.runtime.files import open_input, read_bytes

MAX_GRAPH_BYTES = 2**31 - 1  # the limit of a protobuf message

Runtime = Literal["onnx", "openvino"]
Operation = tuple[str, np.ndarray]  # an ONNX operator name, and its constant operand, flattened


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    name: str
    shape: tuple[int | None, ...]  # None for a dynamic dimension
    dtype: str  # as NumPy names it


class OnnxGraph:
    """The ONNX model in `file`. Weights in external data files are read into `contents`."""

    runtime: Runtime = "onnx"

    def __init__(self, file: Path) -> None:
        import onnx

        model = onnx.load_from_string(read_bytes(file, MAX_GRAPH_BYTES))
        external_files = {
            entry.value
            for weight in model.graph.initializer
            for entry in weight.external_data
            if entry.key == "location"
        }
        for name in external_files:
            with open_input(file.parent / name):  # reports a missing file or a Git LFS pointer
                pass
        onnx.load_external_data_for_model(model, str(file.parent))
        self.contents: list[bytes] = [model.SerializeToString()]
        session = create_onnx_session(self.contents[0], thread_count=1)
        self.inputs = list(map(self._convert_port, session.get_inputs()))
        self.outputs = list(map(self._convert_port, session.get_outputs()))
        self.metadata: dict[str, Any] = session.get_modelmeta().custom_metadata_map

    def iterate_input_operations(self) -> Iterator[Operation]:
        """Yield the chain of operations on the input, up to the first value with two consumers."""
        import onnx

        graph = onnx.load_from_string(self.contents[0]).graph
        constants, value = get_onnx_constants(graph), self.inputs[0].name
        while True:
            consumers = [n for n in graph.node if value in n.input and n.op_type != "Shape"]
            if len(consumers) != 1:
                return
            (node,) = consumers
            tensors = [constants[name] for name in node.input if name in constants]
            has_operand = tensors and tensors[0].data_type
            operand = onnx.numpy_helper.to_array(tensors[0]) if has_operand else ()
            yield node.op_type, np.ravel(operand)
            value = node.output[0]

    @staticmethod
    def _convert_port(port: Any) -> Port:
        dtype = port.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(size if isinstance(size, int) and size > 0 else None for size in port.shape)
        return Port(port.name, shape, {"float": "float32", "double": "float64"}.get(dtype, dtype))


class OpenVinoGraph:
    """The OpenVINO IR in the .xml `file`, and in the .bin file of the same name."""

    runtime: Runtime = "openvino"
    _ONNX_OPERATORS = {"Subtract": "Sub", "Multiply": "Mul", "Divide": "Div", "Convert": "Cast"}

    def __init__(self, file: Path) -> None:
        paths = file, file.with_suffix(".bin")
        self.contents = [read_bytes(path, MAX_GRAPH_BYTES) for path in paths]
        self._model = read_openvino_model(*self.contents)
        self.inputs = list(map(self._convert_port, self._model.inputs))
        self.outputs = list(map(self._convert_port, self._model.outputs))
        self.metadata: dict[str, Any] = {}

    def iterate_input_operations(self) -> Iterator[Operation]:
        """Yield the chain of operations on the input, up to the first value with two consumers."""
        value = self._model.input()
        while len(consumers := value.get_target_inputs()) == 1:
            node = consumers.pop().get_node()
            constants = []
            for input_value in node.input_values():
                producer = input_value.get_node()
                if producer.get_type_name() == "Convert":  # upcasts a compressed constant
                    producer = producer.input_value(0).get_node()
                if producer.get_type_name() == "Constant":
                    constants.append(producer.get_data())
            operator = self._ONNX_OPERATORS.get(node.get_type_name(), node.get_type_name())
            yield operator, np.ravel(constants[0] if constants else ())
            value = node.output(0)

    @staticmethod
    def _convert_port(port: Any) -> Port:
        shape = tuple(size.get_length() if size.is_static else None for size in port.partial_shape)
        return Port(get_port_name(port), shape, port.element_type.to_dtype().name)


SourceGraph = OnnxGraph | OpenVinoGraph
GRAPH_CLASSES: dict[str, type[SourceGraph]] = {".onnx": OnnxGraph, ".xml": OpenVinoGraph}


def get_onnx_constants(graph: Any) -> dict[str, Any]:
    """Return the `TensorProto` of each initializer and Constant node of `graph`, by value name."""
    constants = {weight.name: weight for weight in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
    return constants
