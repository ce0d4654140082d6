"""`import_model` reproduces a graph's features, and rejects files that are not Re-ID models."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from greyreid.cluster import train
from greyreid.core import UserError, evaluate, export_onnx, import_model, load_model, write_report
from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.inference.backends.onnxruntime import OnnxRuntimeBackend
from greyreid.core.inference.backends.openvino import OpenVinoIrBackend
from greyreid.core.inference.runtimes import create_onnx_session, get_openvino_core, import_openvino
from tests.support import TINY, TINY_STUDENT, read_metric

SIZE = (32, 16)
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
WEIGHTS = np.random.default_rng(0).normal(size=(3 * 32 * 16, 24)).astype(np.float32) / 40
PROJECTION = [("Flatten",), ("MatMul", WEIGHTS)]


def write_graph(file, operations=PROJECTION, shape=("N", 3, *SIZE), output_count=1):
    """Write an ONNX chain of `operations`, each an operator with at most one constant operand."""
    nodes, constants = [], []
    for index, (operator, *operands) in enumerate(operations):
        inputs = [f"x{index}"]
        if operands:
            constants.append(numpy_helper.from_array(np.asarray(operands[0]), f"c{index}"))
            inputs.append(f"c{index}")
        nodes.append(helper.make_node(operator, inputs, [f"x{index + 1}"]))
    image_input = helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)
    outputs = [
        helper.make_empty_tensor_value_info(f"x{len(operations) - index}")
        for index in range(output_count)
    ]
    graph = helper.make_graph(nodes, "test", [image_input], outputs, constants)
    opsets = [helper.make_opsetid("", 13)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), file)
    return file


def convert_to_openvino(onnx_file):
    xml_file = onnx_file.with_suffix(".xml")
    import_openvino().save_model(get_openvino_core().read_model(onnx_file), xml_file, False)
    return xml_file


def write_lfs_pointer(path):
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'7' * 64}\nsize 9\n")


def load_images(paths):
    return np.stack([load_pixels(path, SIZE) for path in paths]).transpose(0, 3, 1, 2)


def project_images(images):
    features = images.reshape(len(images), -1) @ WEIGHTS
    return features / np.linalg.norm(features, axis=1, keepdims=True)


@pytest.fixture
def paths(synthetic_dataset):
    return sorted(synthetic_dataset.glob("query/*"))[:7]


@pytest.fixture
def info_log(caplog):
    caplog.set_level("INFO", "greyreid")
    return caplog


@pytest.mark.parametrize(
    ("options", "preprocess", "reason"),
    [
        ({}, lambda x: (x / 255 - MEAN) / STD, "assumed"),
        ({"input": "raw", "bgr": True}, lambda x: x[:, ::-1], "set by the options"),
        ({"input": "unit"}, lambda x: x / 255, "set by the options"),
        ({"input": "signed"}, lambda x: x / 127.5 - 1, "set by the options"),
    ],
)
def test_options_set_the_preprocessing(tmp_path, paths, info_log, options, preprocess, reason):
    import_model(write_graph(tmp_path / "g.onnx"), tmp_path / "model", **options)
    assert reason in info_log.text
    (tmp_path / "g.onnx").unlink()
    actual = load_model(tmp_path / "model").embed(paths)
    np.testing.assert_allclose(actual, project_images(preprocess(load_images(paths))), atol=1e-4)


@pytest.mark.parametrize("backend_class", [OnnxRuntimeBackend, OpenVinoIrBackend])
def test_preprocessing_is_inferred_from_the_graph(tmp_path, paths, info_log, backend_class):
    file = write_graph(tmp_path / "g.onnx", [("Sub", 255 * MEAN[::-1]), *PROJECTION])
    if backend_class is OpenVinoIrBackend:
        file = convert_to_openvino(file)
    import_model(file, tmp_path / "model")
    assert "inferred from the graph" in info_log.text
    model = load_model(tmp_path / "model")
    expected = project_images((load_images(paths) - 255 * MEAN)[:, ::-1])
    np.testing.assert_allclose(model.embed(paths), expected, atol=1e-4)
    assert isinstance(model.get_backend(), backend_class)


def test_grey_option_applies_to_an_imported_graph(tmp_path, paths):
    import_model(write_graph(tmp_path / "g.onnx"), tmp_path / "model", "unit")
    grey = np.einsum("nchw,c->nhw", load_images(paths) / 255, [0.299, 0.587, 0.114])
    actual = load_model(tmp_path / "model").embed(paths, grey=True)
    np.testing.assert_allclose(actual, project_images(grey[:, None].repeat(3, 1)), atol=1e-4)


def test_preprocessing_is_selected_on_tracks(tmp_path, tracks_csv):
    # The graph clamps its input at 20, which makes it constant in every format but `raw`.
    operations = [("Max", np.float32(20)), ("Log",), ("Sub", np.float32(4.6)), *PROJECTION]
    file = write_graph(tmp_path / "g.onnx", operations)
    assert import_model(file, tmp_path / "model", data=tracks_csv).spec.input == "raw"


@pytest.mark.slow
def test_fixed_batch_graph_embeds_and_exports_any_batch_size(tmp_path, paths):
    operations = [("Reshape", np.array([4, -1])), ("MatMul", WEIGHTS)]
    file = write_graph(tmp_path / "g.onnx", operations, (4, 3, *SIZE))
    import_model(file, tmp_path / "model", "unit")
    expected = project_images(load_images(paths) / 255)
    np.testing.assert_allclose(load_model(tmp_path / "model").embed(paths), expected, atol=1e-4)
    export_onnx(tmp_path / "model", tmp_path / "out.onnx", "raw")
    session = create_onnx_session((tmp_path / "out.onnx").read_bytes())
    (actual,) = session.run(None, {"images": load_images(paths).astype(np.float32)})
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.slow
def test_imported_graph_evaluates_and_teaches_but_does_not_train(tmp_path, synthetic_dataset):
    import_model(write_graph(tmp_path / "g.onnx"), model := tmp_path / "model")
    assert (
        write_report(model, synthetic_dataset, tmp_path / "r.html")["mAP"]
        == evaluate(model, synthetic_dataset)["mAP"]
    )
    train(
        "distill",
        synthetic_dataset,
        tmp_path / "student",
        [*TINY_STUDENT, f"distill.teacher={model}"],
    )
    assert read_metric(tmp_path / "student") == [1, 2, 3, 4]
    with pytest.raises(UserError, match=r"imported graph.* cannot be trained"):
        train("finetune", synthetic_dataset, tmp_path / "tuned", [*TINY, f"model.init={model}"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operations": [("Relu",)]}, "detector or a bare backbone"),
        ({"operations": [*PROJECTION, ("Softmax",)]}, "class probabilities"),
        ({"operations": [*PROJECTION, ("Mul", np.float32(0))]}, "the same features"),
        ({"operations": [*PROJECTION, ("Log",)]}, "NaN"),
        ({"operations": [("NoSuchOperator",)]}, "not a valid onnx graph"),
        ({"shape": ("N", 1, 96, 16)}, "only colour images"),
        ({"shape": ("N", 3, "H", "W")}, "does not run on an input of shape"),
        ({"output_count": 2}, "--output"),
    ],
)
def test_unsuitable_graph_is_rejected(tmp_path, cli, options, message):
    file = write_graph(tmp_path / "g.onnx", **options)
    assert message in cli("import", file, "--out", tmp_path / "model", code=2)
    assert not (tmp_path / "model").exists()


def test_invalid_file_is_rejected(tmp_path, cli):
    def get_error(name, out=tmp_path / "model"):
        return cli("import", tmp_path / name, "--out", out, code=2)

    contents = write_graph(tmp_path / "g.onnx").read_bytes()
    (tmp_path / "truncated.onnx").write_bytes(contents[: len(contents) // 2])
    (tmp_path / "no_weights.xml").write_text("<net/>")
    (tmp_path / "page.onnx").write_text("\n\n<!DOCTYPE html>\n<html></html>")
    torch.save({}, tmp_path / "weights.pt")
    assert "corrupt" in get_error("truncated.onnx")
    assert "no_weights.bin" in get_error("no_weights.xml")
    assert "an HTML page" in get_error("page.onnx")
    assert "pass an .onnx file" in get_error("weights.pt")
    assert "missing.onnx" in get_error("missing.onnx")
    assert "not empty" in get_error("g.onnx", tmp_path)


@pytest.mark.parametrize(
    ("source_name", "pointer_name"),
    [("g.onnx", "g.onnx"), ("g.onnx", "g.data"), ("g.xml", "g.xml"), ("g.xml", "g.bin")],
)
def test_lfs_pointer_of_a_graph_is_reported(tmp_path, cli, source_name, pointer_name):
    file = write_graph(tmp_path / "g.onnx")
    convert_to_openvino(file)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="g.data")
    write_lfs_pointer(tmp_path / pointer_name)
    message = cli("import", tmp_path / source_name, "--out", tmp_path / "model", code=2)
    assert f"{pointer_name}: it is a Git LFS pointer" in message and "git lfs pull" in message


def test_lfs_pointer_of_weights_is_reported(tmp_path, trained_run, synthetic_dataset):
    model = shutil.copytree(trained_run / "model", tmp_path / "model")
    write_lfs_pointer(pointer := model / "model.safetensors")
    with pytest.raises(UserError, match="Git LFS pointer"):
        load_model(model)
    with pytest.raises(UserError, match="Git LFS pointer"):
        train(
            "greyreid", synthetic_dataset, tmp_path / "run", [*TINY, f"model.pretrained={pointer}"]
        )


def test_cpu_fallback_of_imported_graph_is_reported(tmp_path, monkeypatch, info_log):
    import_model(write_graph(tmp_path / "g.onnx"), tmp_path / "model")
    monkeypatch.setattr("greyreid.core.inference.model.select_device", torch.device)
    assert load_model(tmp_path / "model", "cuda").device.type == "cpu"
    assert "runs on the CPU and not on cuda" in info_log.text
