"""Fold the shape arithmetic of an ONNX graph whose only dynamic dimension is the batch size.

ONNX Runtime runs such nodes on the CPU, and BoxMOT on CUDA disables the CPU fallback. Symbolic
shape inference fails on many traced graphs, so values are measured by running the graph instead.
"""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnxscript import ir, optimizer

from greyreid.core.inference.runtimes import create_onnx_session

SHAPE_OPERATORS = ("Shape", "Size")

_PROBE_BATCH_SIZES = (2, 5)

Samples = dict[Any, list[np.ndarray]]  # each `ir.Value`, evaluated at each probe batch size


def fold_shape_nodes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with constants in place of the values that it computes from shapes."""
    ir_model = ir.from_proto(model)
    graph = ir_model.graph
    if not (derived_values := _find_shape_derived_values(graph)):
        return model
    rewritable = [
        node
        for node in graph
        if node.op_type in ("Reshape", "Expand", "Resize")
        and node.inputs[-1] in derived_values
        and node.outputs[0] not in derived_values
    ]
    operands = [(node.inputs[0], node.outputs[0]) for node in rewritable]
    samples = _sample_values(model, chain(derived_values, *operands))

    for value in derived_values:
        _fold_value(value, samples[value])
    for source, result in operands:
        _fold_shape_operand(result.producer(), samples[source], samples[result])
    optimizer.remove_unused_nodes(ir_model)
    return ir.to_proto(ir_model)


def _find_shape_derived_values(graph: Any) -> dict[Any, None]:
    """Return the ordered set of values that depend on tensor shapes, but not on pixels."""
    constants = {None, *graph.initializers.values()}  # None is an omitted input
    derived_values: dict[Any, None] = {}
    for node in graph:
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            continue  # a subgraph can read any value of the outer graph
        variables = [value for value in node.inputs if value not in constants]
        if node.op_type not in SHAPE_OPERATORS and not variables:
            constants.update(node.outputs)
        elif node.op_type in SHAPE_OPERATORS or all(v in derived_values for v in variables):
            derived_values |= dict.fromkeys(node.outputs)
    return derived_values


def _sample_values(model: onnx.ModelProto, values: Iterable[Any]) -> Samples:
    """Evaluate `values` on zero images, at two batch sizes if `model` accepts more than one."""
    by_name = {value.name: value for value in values}
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, by_name))
    session = create_onnx_session(probe.SerializeToString())
    (images,) = session.get_inputs()
    batch_size, *image_shape = images.shape
    outputs = [
        session.run(list(by_name), {images.name: np.zeros((size, *image_shape), np.float32)})
        for size in ([batch_size] if isinstance(batch_size, int) else _PROBE_BATCH_SIZES)
    ]
    return dict(zip(by_name.values(), map(list, zip(*outputs, strict=True)), strict=True))


def _fold_value(value: Any, samples: list[np.ndarray]) -> None:
    """Replace `value` if it is constant, or repeats one row along the batch, as class tokens do."""
    node, first, last = value.producer(), samples[0], samples[-1]
    if not isinstance(first, np.ndarray):  # a sequence
        return
    if np.array_equal(first, last):
        value.replace_all_uses_with(_insert_node(node, "Constant", value=ir.tensor(first)))
    elif first.dtype.kind == "f" and first.ndim:
        rows_per_image, row = len(first) // _PROBE_BATCH_SIZES[0], first[:1]
        expected = [row.repeat(rows_per_image * size, 0) for size in _PROBE_BATCH_SIZES]
        if all(map(np.array_equal, samples, expected)):
            value.replace_all_uses_with(_insert_repeated_row(node, row, rows_per_image))


def _insert_repeated_row(successor: Any, row: np.ndarray, rows_per_image: int) -> Any:
    """Repeat `row` [1, ...] along the batch, by adding it to zeros made from each image's pixel."""
    insert = partial(_insert_node, successor)
    starts, ends, axes = np.array([[0, 0, 0], [1, 1, 1], [1, 2, 3]])
    pixels = insert("Slice", successor.graph.inputs[0], starts, ends, axes)
    zeros = insert("Mul", pixels, np.zeros(rows_per_image, np.float32))
    zeros = insert("Reshape", zeros, np.array([-1] + [1] * (row.ndim - 1)))
    zeros = insert("Cast", zeros, to=onnx.helper.np_dtype_to_tensor_dtype(row.dtype))
    return insert("Add", zeros, row)


def _fold_shape_operand(node: Any, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
    """Rewrite a Reshape, Expand or Resize `node` so that it needs no computed target shape."""
    output_shapes = np.array([sample.shape for sample in outputs], np.int64)
    input_shapes = np.array([(1,) * (outputs[0].ndim - x.ndim) + x.shape for x in inputs])
    is_dynamic = output_shapes[0] != output_shapes[-1]
    if node.op_type == "Reshape":
        if is_dynamic.sum() <= 1:
            shape = np.where(is_dynamic, -1, output_shapes[0])
            node.replace_input_with(1, _insert_node(node, "Constant", value=ir.tensor(shape)))
        return
    factors = output_shapes.astype(np.float32) / input_shapes.astype(np.float32)
    if (factors[0] != factors[-1]).any():
        return
    if node.op_type == "Expand" and outputs[0].dtype.kind == "f":
        ones = np.ones(factors[0].astype(int), outputs[0].dtype)
        node.outputs[0].replace_all_uses_with(_insert_node(node, "Mul", node.inputs[0], ones))
    elif (
        node.op_type == "Resize"
        and len(node.inputs) == 4
        and "axes" not in node.attributes
        and (np.floor(factors * input_shapes) == output_shapes).all()
    ):
        node.replace_input_with(2, _insert_node(node, "Constant", value=ir.tensor(factors[0])))
        node.replace_input_with(3, None)


def _insert_node(successor: Any, operator: str, *inputs: Any, **attributes: Any) -> Any:
    """Insert a node before `successor`, and return its output. Array inputs become constants."""
    values = [
        _insert_node(successor, "Constant", value=ir.tensor(x)) if isinstance(x, np.ndarray) else x
        for x in inputs
    ]
    successor.graph.insert_before(successor, node := ir.node(operator, values, attributes))
    return node.outputs[0]
