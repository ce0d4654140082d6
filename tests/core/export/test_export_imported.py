"""An imported ONNX graph exports in its own opset and batch size, with no shape arithmetic."""

import numpy as np
import onnx
import pytest

from greyreid.core import adapt, export_onnx, import_model, load_model
from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.export import int8
from greyreid.core.export.inputs import run_export
from greyreid.core.export.shapes import fold_shape_nodes
from greyreid.core.inference.runtimes import create_onnx_session

SIZE = (32, 16)
# Each body leads from `pooled` [N, 12] or `grid` [N, 3, 4, 1] to `y`.
GELU = "y = Gelu(pooled)"
FIXED_TOKEN = """
    token = Constant<value = float[2, 1] {1, 1}>()
    y = Concat<axis = 1>(token, pooled)
"""
NORMALIZE = """
    norm = ReduceL2<axes = [1]>(pooled)
    shape = Shape(pooled)
    divisor = Expand(norm, shape)
    y = Div(pooled, divisor)
"""
BATCH_SHAPE = """
    shape = Shape(grid)
    index = Constant<value = int64[1] {0}>()
    batch_size = Gather(shape, index)
"""
VIEW = f"""{BATCH_SHAPE}
    rest = Constant<value = int64[1] {{-1}}>()
    target = Concat<axis = 0>(batch_size, rest)
    y = Reshape(grid, target)
"""
CLASS_TOKEN = f"""{BATCH_SHAPE}
    one = Constant<value = int64[1] {{1}}>()
    repeats = Concat<axis = 0>(batch_size, one)
    token = Constant<value = float[1, 2] {{3, 4}}>()
    tokens = Tile(token, repeats)
    y = Concat<axis = 1>(tokens, pooled)
"""
RESIZE = f"""{BATCH_SHAPE}
    rest = Constant<value = int64[3] {{3, 6, 2}}>()
    sizes = Concat<axis = 0>(batch_size, rest)
    resized = Resize<mode = "linear">(grid, , , sizes)
    y = Flatten(resized)
"""


def build_graph(body, opset=17, batch_size="N"):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}]>
        test (float[{batch_size}, 3, 32, 16] images) => (float[{batch_size}, D] y) {{
            weights = Constant<value = float[3, 3, 1, 1] {{1, 0, 0.5, 0, 1, -1, 0.5, 0, 1}}>()
            mixed = Conv(images, weights)
            grid = AveragePool<kernel_shape = [8, 16], strides = [8, 16]>(mixed)
            pooled = Flatten(grid)
            {body}
        }}
    """)


def import_graph(directory, graph):
    onnx.save(graph, directory / "source.onnx")
    import_model(directory / "source.onnx", directory / "model", "unit", bgr=True)
    return directory / "model"


def measure_min_cosine(file, model, dataset, size=SIZE, scale=1):
    """Return the smallest cosine between the features of the export and of `embed`."""
    paths = sorted(dataset.glob("query/*"))[:5]
    crops = np.stack([load_pixels(path, size) for path in paths])
    images = crops.transpose(0, 3, 1, 2).astype(np.float32) / scale
    features = run_export(create_onnx_session(file.read_bytes()), images)
    return (features * load_model(model).embed(crops)).sum(1).min()


def list_operators(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "opset", "batch_size", "expected_opset", "expected_batch_size"),
    [
        (GELU, 20, "N", 20, "batch"),
        (FIXED_TOKEN, 14, 2, 14, 2),
        (NORMALIZE, 17, "N", 17, "batch"),
        (VIEW, 9, 1, 13, "batch"),
    ],
    ids=["gelu", "fixed-batch", "shape-nodes", "opset-9"],
)
def test_export_keeps_opset_and_batch_size(
    synthetic_dataset, tmp_path, body, opset, batch_size, expected_opset, expected_batch_size
):
    model = import_graph(tmp_path, build_graph(body, opset, batch_size))
    export_onnx(model, file := tmp_path / "out.onnx", "raw")
    onnx.checker.check_model(exported := onnx.load(file), full_check=True)
    assert [entry.version for entry in exported.opset_import] == [expected_opset]
    assert create_onnx_session(file.read_bytes()).get_inputs()[0].shape[0] == expected_batch_size
    assert not list_operators(exported) & {"Shape", "Expand"}
    assert measure_min_cosine(file, model, synthetic_dataset) > 0.99999


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [(GELU, 23), (FIXED_TOKEN, 13, 2)], ids=["gelu", "fixed-batch"]
)
def test_adapted_graph_exports_at_another_size(synthetic_dataset, tracks_csv, tmp_path, arguments):
    adapt(
        import_graph(tmp_path, build_graph(*arguments)), tracks_csv, model := tmp_path / "adapted"
    )
    export_onnx(model, file := tmp_path / "out.onnx", "unit", size=(64, 32))
    assert measure_min_cosine(file, model, synthetic_dataset, (64, 32), scale=255) > 0.999


@pytest.mark.slow
def test_fixed_batch_graph_is_quantized(synthetic_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "MAX_LOSS", 0.05)  # 13 mean colours rank images with many near ties
    model = import_graph(tmp_path, build_graph(FIXED_TOKEN, 14, 2))
    export_onnx(model, file := tmp_path / "out.onnx", "raw", int8=True, data=synthetic_dataset)
    assert "QuantizeLinear" in list_operators(onnx.load(file))
    assert measure_min_cosine(file, model, synthetic_dataset) > 0.999


@pytest.mark.parametrize(
    "body", [NORMALIZE, VIEW, CLASS_TOKEN, RESIZE], ids=["expand", "reshape", "tile", "resize"]
)
def test_folding_removes_shape_nodes_and_keeps_outputs(body):
    graphs = [build_graph(body), fold_shape_nodes(build_graph(body))]
    assert "Shape" not in list_operators(graphs[1])
    for batch_size in (1, 7):
        feed = {"images": np.random.default_rng(0).random((batch_size, 3, *SIZE), np.float32)}
        expected, actual = (
            create_onnx_session(g.SerializeToString()).run(None, feed)[0] for g in graphs
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)
