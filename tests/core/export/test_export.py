"""An ONNX export reproduces `Model.embed`, and int8 is written only if it is accurate."""

import numpy as np
import onnx
import pytest
from PIL import Image

from greyreid.core import UserError, export_onnx, load_model
from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.export import int8, onnx_file
from greyreid.core.export.inputs import ExportPipeline
from greyreid.core.inference.runtimes import create_onnx_session
from tests.support import ROOT, TINY_VIT, make_train_arguments, write_random_identities

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_openvino")]


def run_onnx_file(file, images, size, input_format):
    pixels = np.stack([load_pixels(image, size) for image in images])
    if input_format != "raw":
        pixels = pixels / 255
    if input_format == "normalized":
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    feed = {"images": pixels.transpose(0, 3, 1, 2).astype(np.float32)}
    return create_onnx_session(file.read_bytes()).run(["features"], feed)[0]


def list_operators(file):
    return {node.op_type for node in onnx.load(file).graph.node}


@pytest.mark.parametrize(
    ("input_format", "branches", "flags"),
    [("normalized", "rgb,grey,joint", []), ("raw", "rgb", ["--no-flip"])],
)
def test_export_matches_embed(
    trained_run, synthetic_dataset, tmp_path, cli, input_format, branches, flags
):
    options = ["--input", input_format, "--branches", branches, *flags]
    cli("export", trained_run, "--out", file := tmp_path / "m.onnx", *options)
    model = load_model(trained_run, "cpu", branches.split(","), flip="--no-flip" not in flags)
    paths = sorted(synthetic_dataset.glob("query/*"))[:5]
    actual = run_onnx_file(file, paths, model.size, input_format)
    np.testing.assert_allclose(actual, model.embed(paths), atol=1e-4)

    assert list(tmp_path.iterdir()) == [file]
    assert str(ROOT).encode() not in file.read_bytes()
    weight_names = " ".join(weight.name for weight in onnx.load(file).graph.initializer)
    assert ("backbones.1" in weight_names) == ("grey" in branches)
    assert not list_operators(file) & {"Shape", "Expand"}  # BoxMOT on a GPU rejects them


def test_larger_input_is_resized_with_antialiasing(trained_run, synthetic_dataset, tmp_path, cli):
    options = ["--input", "unit", "--size", "224x224", "--branches", "rgb"]
    cli("export", trained_run, "--out", file := tmp_path / "m.onnx", *options)
    checkerboard = 60 * (np.indices((224, 224, 3))[:2].sum(0) // 3 % 2)
    images = [
        (0.75 * load_pixels(path, (224, 224)) + checkerboard).astype(np.uint8)
        for path in sorted(synthetic_dataset.glob("query/*"))[:3]
    ]
    expected = load_model(trained_run, branches=["rgb"]).embed(images)
    assert (run_onnx_file(file, images, (224, 224), "unit") * expected).sum(1).min() > 0.9999


def test_transformer_with_hsv_stream_exports_without_shape_nodes(synthetic_dataset, tmp_path, cli):
    overrides = [
        *("model.streams=[rgb,hsv]", "model.head=joint", "model.fusion=adaptive"),
        *("model.flip_average=true", "train.steps=2"),
    ]
    cli(*make_train_arguments(synthetic_dataset, tmp_path / "run", *TINY_VIT, *overrides))
    assert export_onnx(tmp_path / "run", tmp_path / "m.onnx") <= 1e-3
    assert not list_operators(tmp_path / "m.onnx") & {"Shape", "Expand"}


def test_int8_is_written_only_if_accurate(
    trained_run, synthetic_dataset, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(int8, "MAX_LOSS", 0.05)  # a barely trained model loses about one point
    monkeypatch.setattr(int8, "MAX_NOISE", 0.1)
    monkeypatch.setattr(int8, "_LAYER_GROUP_COUNT", 2)  # each group costs a quantisation
    file, paths = tmp_path / "m.onnx", sorted(synthetic_dataset.glob("query/*"))
    command = ["export", trained_run, "--out", file, "--branches", "rgb", "--int8", "--data"]
    cli(*command, synthetic_dataset)
    assert "QuantizeLinear" in list_operators(file) and list(tmp_path.iterdir()) == [file]
    actual = run_onnx_file(file, paths, (64, 32), "normalized")
    assert (actual * load_model(trained_run, branches=["rgb"]).embed(paths)).sum(1).min() > 0.98

    # Unlabelled images whose differences are below the resolution of int8.
    (crops := tmp_path / "crops").mkdir()
    for index in range(int8.MIN_IMAGES):
        noise = np.random.default_rng(index).random((64, 32, 3)) < 0.01
        Image.fromarray(128 + noise.astype(np.uint8)).save(crops / f"crop-{index}.png")
    previous_contents = file.read_bytes()
    assert "omit --int8" in cli(*command, crops, code=2)
    assert file.read_bytes() == previous_contents


@pytest.mark.parametrize(
    ("int8_map", "margin", "is_acceptable"),
    [(0.795, 0, True), (0.78, 0.01, False), (0.78, 0.03, True)],
)
def test_significant_map_loss_rejects_int8(int8_map, margin, is_acceptable):
    report = int8.QuantizationReport(100, 0.001, (0.8, int8_map), margin)
    assert report.is_acceptable == is_acceptable


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": True}, "require each other"),
        ({"data": "few"}, "require each other"),
        ({"int8": True, "data": "few"}, "needs 64 images"),
        ({"size": (0, 64)}, "height.* width"),
        ({"input": "bgr"}, "one of normalized, raw, unit"),
    ],
)
def test_invalid_options_are_rejected(trained_run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(write_random_identities(tmp_path / "few", 3).parent)
    with pytest.raises(UserError, match=message):
        export_onnx(trained_run, "m.onnx", **options)


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("m.engine", "TensorRT"),
        ("m.XML", "OpenVINO"),
        ("m.pt", "PyTorch"),
        ("m.tflite", "TensorFlow"),
    ],
)
def test_file_name_of_another_format_is_rejected(trained_run, tmp_path, cli, name, format_name):
    message = cli("export", trained_run, "--out", tmp_path / name, code=2)
    assert format_name in message and str(tmp_path / "m.onnx") in message
    assert not list(tmp_path.iterdir())


def test_sensitive_layers_stay_in_fp32_until_noise_is_acceptable(
    trained_run, synthetic_dataset, monkeypatch
):
    monkeypatch.setattr(int8, "MAX_LOSS", 1)
    monkeypatch.setattr(int8, "_LAYER_GROUP_COUNT", 4)
    pipeline = ExportPipeline(load_model(trained_run, "cpu", ["rgb"], flip=False), "raw", (64, 32))
    contents = onnx_file._convert_to_onnx(pipeline)
    sample = int8.QuantizationSample.from_data(synthetic_dataset)

    def quantize_with_limit(max_noise):
        monkeypatch.setattr(int8, "MAX_NOISE", max_noise)
        quantized, report = int8.quantize_model(contents, pipeline, sample)
        return quantized.count(b"DequantizeLinear"), report

    full_node_count, full_report = quantize_with_limit(np.inf)
    partial_node_count, partial_report = quantize_with_limit(0.9 * full_report.noise)
    assert partial_report.is_acceptable and 0 < partial_node_count < full_node_count
