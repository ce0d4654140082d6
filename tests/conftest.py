"""Fixtures for all tests: a synthetic dataset, tiny trained runs and the command line."""

import gc
import hashlib
import json
import os
import signal
from contextlib import contextmanager

import pytest
import torch

from tests.support import HAS_GPU, TINY, TINY_CTGAN

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1"}
for variable in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):  # tests use only servers that they start
    os.environ.pop(variable, None)

if HAS_GPU:
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # so that fp32 runs can be compared closely
else:
    # Triton decides between compiling and interpreting when a kernel is defined.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        import greyreid.kernels.resnet.network
        import greyreid.kernels.triplet_triton
        import greyreid.kernels.views_triton  # noqa: F401

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

gc.set_threshold(50_000)  # Imports and tracing allocate millions of long-lived objects.


def pytest_collection_modifyitems(items):
    """Run the files with slow tests first, so that the workers finish at about the same time."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


@pytest.fixture(params=["pytorch", "triton"])
def device(request, monkeypatch):
    """The device for each kernel path. Without a GPU, Triton runs in its interpreter."""
    if request.param == "triton" and not HAS_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return "cuda" if request.param == "triton" and HAS_GPU else "cpu"


@pytest.fixture(scope="module")
def without_openvino():
    """Makes a module's models run in PyTorch, which saves a trace of 1 to 2 s for each.

    For modules that load many models, embed few images, and do not test inference itself.
    """
    from greyreid.core.inference.backends.openvino import OpenVinoBackend

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpenVinoBackend, "build_if_accurate", lambda *arguments: None)
        yield


def hash_tensors(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().numpy().tobytes())
    return digest.digest()


@contextmanager
def cache_openvino_traces(run_directory):
    """Trace each pipeline of the model in `run_directory` once. Other models are not affected."""
    from greyreid.core import load_model
    from greyreid.core.inference.backends import openvino

    weights_hash = hash_tensors(load_model(run_directory, "cpu").network.parameters())
    trace_pipeline, traces = openvino.trace_pipeline, {}

    def trace_with_cache(pipeline, example):
        torch_network = pipeline.network.torch_network
        if hash_tensors(torch_network.parameters()) != weights_hash:
            return trace_pipeline(pipeline, example)
        options = pipeline, torch_network.spec, pipeline.branches, pipeline.grey, example.shape
        key = repr(options), hash_tensors([*pipeline.parameters(), *pipeline.buffers()])
        if key not in traces:
            traces[key] = trace_pipeline(pipeline, example)
        return traces[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openvino, "trace_pipeline", trace_with_cache)
        yield


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    """A synthetic dataset of 16 identities: 96 training, 24 query and 72 gallery images."""
    from greyreid.core.data.synthetic.dataset import generate_dataset

    directory = tmp_path_factory.mktemp("people")
    generate_dataset(directory, identity_count=16)
    return directory


@pytest.fixture(scope="session")
def tracks_csv(synthetic_dataset, tmp_path_factory):
    """A CSV file of the synthetic dataset's 8 training identities, in 24 tracks."""
    from greyreid.core.data.synthetic.dataset import write_tracks

    table = tmp_path_factory.mktemp("tracks") / "tracks.csv"
    write_tracks(synthetic_dataset, table)
    return table


@pytest.fixture(scope="session")
def trained_run(synthetic_dataset, tmp_path_factory):
    """The run directory of a tiny trained GreyReID model.

    Tests load this model hundreds of times, so its OpenVINO traces are cached. The uncached first
    use is tested in `tests/core/inference/test_backends.py`.
    """
    from greyreid.cluster import train

    run_directory = tmp_path_factory.mktemp("trained")
    train("greyreid-small", synthetic_dataset, run_directory, [*TINY, "train.steps=20"])
    with cache_openvino_traces(run_directory):
        yield run_directory


@pytest.fixture(scope="session")
def translator_run(synthetic_dataset, trained_run, tmp_path_factory):
    """The run directory of a tiny trained colour translator."""
    from greyreid.cluster import train

    run_directory = tmp_path_factory.mktemp("translator")
    train(
        "ctgan", synthetic_dataset, run_directory, [*TINY_CTGAN, f"ctgan.reid_model={trained_run}"]
    )
    return run_directory


@pytest.fixture(scope="session")
def recolored_dataset(synthetic_dataset, translator_run, tmp_path_factory):
    """A directory of synthetic images that the translator has recoloured, in 3 colours."""
    from greyreid.core.methods.color.recolor import generate_fakes

    directory = tmp_path_factory.mktemp("fakes")
    generate_fakes(translator_run, synthetic_dataset, directory, color_count=3, max_images=2)
    return directory


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process and asserts that its exit code is `code`.

    It returns standard error for a non-zero `code`; otherwise standard output, parsed if `--json`.
    """
    from greyreid.launch.cli import main

    def run_command(*arguments, code=0):
        capsys.readouterr()
        exit_code = main(list(map(str, arguments)))
        stdout, stderr = capsys.readouterr()
        assert exit_code == code, stderr
        if code:
            return stderr
        return json.loads(stdout) if "--json" in arguments else stdout

    return run_command


@pytest.fixture
def stop_after(monkeypatch):
    """A function that makes this process's next run receive SIGUSR1 during step `last_step`."""
    from greyreid.cluster.training.step import TrainStep

    def schedule_signal(last_step):
        original_step = TrainStep.run_phases

        def step_with_signal(self, batch, step_index):
            if step_index + 1 == last_step:
                monkeypatch.setattr(TrainStep, "run_phases", original_step)
                signal.raise_signal(signal.SIGUSR1)
            return original_step(self, batch, step_index)

        monkeypatch.setattr(TrainStep, "run_phases", step_with_signal)

    return schedule_signal
