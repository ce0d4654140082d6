"""`Model.embed` returns the network's features on every backend and for every type of input."""

import copy
import gc
import io
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from greyreid.core import UserError, load_model
from greyreid.core.config.schema import Architecture
from greyreid.core.inference import batching
from greyreid.core.inference.backends.openvino import OpenVinoBackend
from greyreid.core.inference.backends.torch import TorchBackend
from greyreid.core.inference.model import Model
from greyreid.core.inference.pipeline import make_probe_images
from greyreid.core.inference.runtimes import import_openvino
from greyreid.core.methods.greyreid.network import StreamNetwork
from greyreid.core.runtime.devices import has_bf16

SIZE = (64, 32)
IMAGES = make_probe_images(SIZE, 70).numpy()
ONE_STREAM = {"streams": ["rgb"], "widths": [16]}


class CustomNetwork(StreamNetwork):
    """Not a built-in class, so it is never traced."""


def build_network(network_class=StreamNetwork, **spec):
    torch.manual_seed(0)
    return network_class(Architecture(**{"backbone": "test_resnet"} | spec), SIZE).eval()


@torch.no_grad()
def compute_reference_features(network, images, grey=False):
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).float()
    if grey:
        pixels = torch.einsum("nchw,c->nhw", pixels, torch.tensor([0.299, 0.587, 0.114]))
        pixels = pixels[:, None].repeat(1, 3, 1, 1)
    flips = [pixels, pixels.flip(3)] if network.spec.flip_average else [pixels]
    outputs = [network.describe(network.maps(network.palette(flip))) for flip in flips]
    return F.normalize(sum(torch.cat(list(output.values()), 1) for output in outputs)).numpy()


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def record_calls(monkeypatch, owner, name):
    """Return a list that gains an item for each call of the attribute `name` of `owner`."""
    calls, function = [], getattr(owner, name)

    def call_and_record(*arguments, **options):
        calls.append(name)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, call_and_record)
    return calls


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    ("network_class", "backend_class"),
    [(StreamNetwork, OpenVinoBackend), (CustomNetwork, TorchBackend)],
)
def test_backend_matches_reference_features(network_class, backend_class, grey):
    network = build_network(network_class, flip_average=True, pooling="gem")
    expected, model = compute_reference_features(network, IMAGES, grey), Model(network, "cpu")
    features = model.embed(IMAGES, grey)
    np.testing.assert_allclose(features, expected, atol=1e-5)
    np.testing.assert_array_equal(model.embed_on_device(IMAGES, grey), features)
    assert model.embed([], grey).shape == (0, model.embedding_dim)

    backend = model.get_backend(grey)
    assert isinstance(backend, backend_class)
    actual = backend.embed_batch(torch.from_numpy(IMAGES[:1]), backend.plan_batches(1))
    torch.testing.assert_close(actual, torch.from_numpy(expected[:1]), atol=1e-5, rtol=0)


def test_first_use_traces_once_and_compiles_once_per_batch_plan(monkeypatch):
    """Counts the libraries' own calls, so that no cache of ours or of a fixture can hide one."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    traces = record_calls(monkeypatch, torch.export, "export")
    compilations = record_calls(monkeypatch, import_openvino().Core, "compile_model")
    model = Model(build_network(**ONE_STREAM), "cpu")
    assert (len(traces), len(compilations)) == (0, 0)
    # The accuracy check's compilation serves single images. Then come batches of 1 and of 4.
    for image_count, compilation_count in [(1, 1), (1, 1), (5, 2), (9, 2), (70, 3), (40, 3)]:
        model.embed(IMAGES[:image_count])
        assert (len(traces), len(compilations)) == (1, compilation_count)
    assert model.precision == "fp32" and len(traces) == 1
    model.embed(IMAGES[0], grey=True)
    assert (len(traces), len(compilations)) == (2, 4)
    Model(build_network(**ONE_STREAM), "cpu", compile=False).embed(IMAGES[0])
    assert (len(traces), len(compilations)) == (2, 4)


@pytest.mark.parametrize("use_openvino", [False, True])
def test_all_input_types_give_the_same_features(trained_run, tmp_path, use_openvino):
    model = Model(load_model(trained_run).network, "cpu", compile=use_openvino)
    pixels = make_probe_images((90, 40), 1)[0].numpy()
    (path := tmp_path / "image.png").write_bytes(encoded := encode_png(pixels))
    images = [path, str(path), Image.open(path), encoded, bytearray(encoded), memoryview(encoded)]
    expected = model.embed(pixels)
    for image in images:
        np.testing.assert_array_equal(model.embed(image), expected)
    np.testing.assert_allclose(model.embed(images), expected.repeat(len(images), 0), atol=1e-6)
    for corrupt in (b"", b"text", encoded[:100]):
        with pytest.raises(UserError, match="the encoded image at index 6"):
            model.embed([*images, corrupt])


def test_encoded_image_is_rotated_like_its_file(tmp_path):
    model = Model(build_network(**ONE_STREAM), "cpu", compile=False)
    (exif := Image.Exif())[274] = 6  # orientation: rotated by 90°
    Image.fromarray(IMAGES[0]).save(path := tmp_path / "image.jpg", exif=exif)
    np.testing.assert_array_equal(model.embed(path.read_bytes()), model.embed(path))


@pytest.mark.slow
@pytest.mark.parametrize("fusion", ["sum", "product", "concat", "concat-se", "adaptive"])
def test_openvino_supports_every_fusion(fusion):
    assert isinstance(Model(build_network(fusion=fusion), "cpu").get_backend(), OpenVinoBackend)


@pytest.mark.parametrize("core_count", [1, 3])
def test_features_do_not_depend_on_batch_or_thread(monkeypatch, core_count):
    monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)
    monkeypatch.setattr(batching, "_QUEUED_BATCHES_PER_STREAM", 2)
    model = Model(build_network(backbone="test_vit", head="stripes", widths=[]), "cpu")
    expected = model.embed(IMAGES)
    with ThreadPoolExecutor(4) as pool:
        chunks = list(pool.map(model.embed, np.split(IMAGES, [1, 3, 8, 20, 21])))
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-6)
    with pytest.raises(UserError, match=r"missing\.jpg"):
        model.embed([*IMAGES, "missing.jpg"])
    np.testing.assert_array_equal(model.embed(IMAGES), expected)


def test_copied_model_builds_a_separate_backend(trained_run):
    model = load_model(trained_run)
    expected = model.embed(IMAGES[:1])
    copied = copy.deepcopy(model)
    np.testing.assert_allclose(copied.embed(IMAGES[:1]), expected, atol=1e-6)
    assert copied.get_backend() is not model.get_backend()


@pytest.mark.skipif(not has_bf16(torch.device("cpu")), reason="needs native bf16")
@pytest.mark.slow
def test_bf16_is_selected_only_if_accurate():
    network = build_network(backbone="resnet10t", streams=["rgb"], widths=[64])
    expected = compute_reference_features(network, IMAGES)
    model = Model(copy.deepcopy(network), "cpu")
    assert model.precision == "bf16" and (model.embed(IMAGES) * expected).sum(1).min() > 0.999
    assert Model(copy.deepcopy(network), "cpu", precision="fp32").precision == "fp32"
    # Subtracting the mean feature causes catastrophic cancellation in bf16.
    maps = network.maps(network.palette(make_probe_images(SIZE, 2).permute(0, 3, 1, 2).float()))
    network.heads["rgb"].norm.running_mean += network.describe(maps)["rgb"].mean(0).detach()
    assert Model(network, "cpu").precision == "fp32"


def test_unsupported_operator_falls_back_to_pytorch(caplog):
    caplog.set_level("INFO", "greyreid")
    network = build_network(**ONE_STREAM)
    last_stage = network.backbones[0].body.layer4
    last_stage.register_forward_hook(lambda *call: torch.digamma(call[2] + 2))
    expected, model = compute_reference_features(network, IMAGES[:3]), Model(network, "cpu")
    np.testing.assert_allclose(model.embed(IMAGES[:3]), expected, atol=1e-5)
    assert isinstance(model.get_backend(), TorchBackend)
    assert re.search(r"OpenVINO cannot run .* \(\w+: .+\); falling back to PyTorch", caplog.text)


@pytest.mark.parametrize("method", [Model.embed, Model.embed_on_device])
def test_fp16_overflow_is_reported_and_retried_in_fp32(caplog, method):
    caplog.set_level("INFO", "greyreid")
    network = build_network(CustomNetwork, **ONE_STREAM)
    last_stage = network.backbones[0].body.layer4
    last_stage.register_forward_hook(lambda *call: call[2] * 1e3 * 1e6 / 1e9)
    expected, model = compute_reference_features(network, IMAGES[:3]), Model(network, "cpu")
    model.get_backend().precision = "fp16"
    np.testing.assert_allclose(method(model, IMAGES[:3]), expected, atol=1e-5)
    assert model.precision == "fp32" and "overflow fp16" in caplog.text


def test_gallery_embedded_without_flip_requires_no_flip(
    trained_run, synthetic_dataset, tmp_path, cli
):
    image, gallery = min(synthetic_dataset.glob("query/*")), tmp_path / "g.npz"
    cli("embed", trained_run, image, "--out", gallery, "--no-flip", "--precision", "fp32")
    assert "1.0000" in cli("search", trained_run, image, "--gallery", gallery, "--no-flip")
    assert "--no-flip" in cli("search", trained_run, image, "--gallery", gallery, code=2)
    unflipped, averaged = (
        load_model(trained_run, flip=flip).embed(image) for flip in (False, True)
    )
    assert (unflipped * averaged).sum() < 0.9999


def test_signals_are_delivered_after_models_are_destroyed(trained_run):
    models, received = [load_model(trained_run, "cpu") for _ in range(2)], []
    for model in models:
        model.embed(IMAGES[0])
    del model
    while models:
        del models[0]
        gc.collect()
    previous_handler = signal.signal(signal.SIGUSR2, lambda number, _: received.append(number))
    signal.raise_signal(signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, previous_handler)
    assert received == [signal.SIGUSR2]
