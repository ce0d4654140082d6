"""Shared test helpers: tiny settings, readers of run directories, subprocesses and images."""

import json
import os
import re
import resource
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
BIN_DIRECTORY = Path(sys.executable).parent

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# A tiny model and run, at the recipe's own `train.precision` and `train.compile`.
TINY_AT_DEFAULTS = [
    *("model.backbone=test_resnet", "model.pretrained=false", "data.size=[64,32]"),
    *("batch.identities=4", "batch.instances=2", "train.steps=4", "train.log_every=1"),
    "tracking.enabled=false",
]
# For runs whose results are compared. It also skips OpenVINO's slow trace in their evaluation.
EAGER_FP32 = ["train.precision=fp32", "train.compile=false"]
NO_TEST_SPLIT = "data.use_test=false"

TINY = [*TINY_AT_DEFAULTS, *EAGER_FP32]
TINY_CTGAN = [
    *TINY,
    *("data.size=[32,16]", "ctgan.channels=4", "ctgan.blocks=1", "ctgan.critic_layers=2"),
    "ctgan.critic_steps=2",
]
TINY_VIT = [
    *TINY,
    *("model.backbone=test_vit", "data.early_size=[32,16]", "data.early_share=0.5"),
    *("model.head=stripes", "model.widths=[]", "model.class_token=true"),
    *("model.shared_backbone=true", "batch.across_cameras=true", "augment.jitter=0.2"),
]
TINY_NARROW = [*TINY, "model.widths=[128,64,64]", NO_TEST_SPLIT]
TINY_STUDENT = [*TINY, "model.widths=[32]", "distill.passes=2"]
TINY_SELF_TRAIN = [*TINY[2:], "self_train.rounds=2"]  # the backbone comes from model.init
TINY_ROUNDS = [*TINY, "method=tests.cluster.training.methods:Reclustering", "train.steps=8"]
TINY_COLOR = [
    *TINY,
    *("color.fake_identities=2", "color.fake_colors=3", "color.fake_instances=2"),
    *("color.unchanged_above=0.999", "optimizer.lr=0.005", "optimizer.head_lr=0.02"),
]


def use_default_execution(settings):
    """Return `settings` without the overrides of `train.precision` and `train.compile`."""
    return [setting for setting in settings if setting not in EAGER_FP32]


def load_weights(run_directory):
    """Return the state dict of the run's model."""
    return load_file(Path(run_directory, "model", "model.safetensors"))


def assert_same_weights(actual_run, expected_run, tolerance=0):
    """Compare two runs' models. With a tolerance, also use `tests.updates.assert_same_updates`."""
    actual, expected = load_weights(actual_run), load_weights(expected_run)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def read_metric(run_directory, key="step"):
    """Return the value of `key` in each complete line of the run's metrics.jsonl."""
    path = Path(run_directory, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line)[key] for line in lines]


def wait_until(condition, timeout_seconds=180):
    """Poll `condition()` until it is true."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)


def make_train_arguments(data, run_directory, *overrides, recipe="greyreid"):
    """Return the command-line arguments of a `TINY` training run."""
    return ["train", recipe, "--data", data, "--out", run_directory, *TINY, *overrides]


@contextmanager
def start_process(command, log_path, **variables):
    """Start `command` with further environment `variables`, and append its output to `log_path`.

    On exit, the process and all of its descendants are killed.
    """
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = ":".join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env |= {"PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}", "TEST_LOG_PATH": log_path} | variables
    with open(log_path, "a") as log_file:
        process = subprocess.Popen(
            list(map(str, command)),
            env={name: str(value) for name, value in env.items()},
            stdout=log_file,
            stderr=log_file,
            cwd=Path(log_path).parent,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        for child in find_descendants(log_path):
            with suppress(psutil.Error):
                child.kill()


def find_descendants(log_path):
    """Return the live processes that descend from the one logging to `log_path`, orphans too."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("TEST_LOG_PATH") == str(log_path)
    ]


def run_process(command, log_path, code=0, **variables):
    """Run `command` to completion, assert that its exit code is `code`, and return its output."""
    with start_process(command, log_path, **variables) as process:
        assert process.wait(600) == code, Path(log_path).read_text()[-5000:]
    return Path(log_path).read_text()


def write_random_image(path, seed=None):
    """Write a 32×16 noise image to `path`, and return the path.

    The default `seed` is a hash of `path`, without the prefix that varies between pytest runs.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    stable_path = re.sub(rb".*/pytest-\d+/(popen-gw\d+/)?", b"", os.fsencode(path))
    rng = np.random.default_rng(zlib.crc32(stable_path) if seed is None else seed)
    Image.fromarray(rng.integers(256, size=(4, 2, 3), dtype=np.uint8)).resize((16, 32)).save(path)
    return path


def write_random_identities(
    directory, identity_count=20, image_count=4, name="p{identity}/{n}.jpg"
):
    """Write `image_count` noise images per identity under `directory`, by the template `name`."""
    for identity in range(identity_count):
        for image_index in range(image_count):
            write_random_image(directory / name.format(identity=identity, n=image_index))
    return directory


def run_with_limits(*arguments, directory, code=2):
    """Run a greyreid command within 30 s and 1.5 GB of address space, and return its stderr."""

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (3 * 2**29, 3 * 2**29))

    result = subprocess.run(
        [BIN_DIRECTORY / "greyreid", *map(str, arguments)],
        cwd=directory,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        preexec_fn=limit_memory,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
    return result.stderr
