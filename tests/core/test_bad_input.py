"""Corrupt or oversized input raises `UserError`, in bounded time and memory."""

import io
import os
import random
import signal
import struct
import zipfile

import numpy as np
import pytest
from scipy.io import savemat

from greyreid.core import Embeddings, UserError
from greyreid.core.config.loading import format_recipe, load_recipe
from greyreid.core.data.readers import read_data
from greyreid.core.runtime import workers
from tests.support import run_with_limits, write_random_identities, write_random_image

# Byte strings that are syntax in CSV or YAML, or invalid in both.
FUZZ_TOKENS = [
    *(bytes([code]) for code in b"\"',;\n\r\0\\&*:-[]{}!?#%. \t\xff"),
    b"&a ",
    b"*a",
    b"<<: ",
    b"9" * 30,
]


def mutate_bytes(rng, sample):
    """Return `sample` with one to four random insertions, deletions or replacements."""
    data = bytearray(sample)
    for _ in range(rng.randint(1, 4)):
        start, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        copied = data[source : source + 12]
        replacement = rng.choice([rng.choice(FUZZ_TOKENS), rng.randbytes(1), copied, b""])
        data[start : start + rng.choice([0, 1, len(replacement), 20])] = replacement
    return bytes(data)


def mutate_archive(rng, sample):
    """Mutate the ZIP file `sample`, mostly with valid checksums so that its arrays are parsed."""
    if rng.random() < 0.3:
        return mutate_bytes(rng, sample)
    with (
        zipfile.ZipFile(io.BytesIO(sample)) as original,
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as mutated,
    ):
        target_name = rng.choice(original.namelist())
        for name in original.namelist():
            contents = original.read(name)
            mutated.writestr(name, mutate_bytes(rng, contents) if name == target_name else contents)
    return buffer.getvalue()


def serialize_gallery():
    arrays = {
        "features": np.eye(2),
        "identities": [1, 2],
        "format": 1,
        "learnt": [True, False],
        "paths": ["a.jpg", "b.jpg"],
        "digests": ["x" + "0" * 20] * 2,
        "fingerprint": "f",
    }
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


# The reader, a valid file and the mutation, by file name.
FUZZ_TARGETS = {
    "t.csv": (
        read_data,
        b'file,pid,cam,time,split,note\na/1.jpg,1,1,5,train,"x"\nb/2.jpg,-1.0,2,6,query,\n',
        mutate_bytes,
    ),
    "list.txt": (read_data, b"a/1.jpg 1\nb/2.jpg 2\n", mutate_bytes),
    "r.yaml": (load_recipe, format_recipe(load_recipe("color-sensitive")).encode(), mutate_bytes),
    "short.yaml": (
        load_recipe,
        b"base: ctgan\nbatch: &a {identities: 4}\nloss.margin: 0.3\n",
        mutate_bytes,
    ),
    "g.npz": (Embeddings.load, serialize_gallery(), mutate_archive),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUZZ_TARGETS)
def test_corrupt_file_is_read_or_raises_user_error(tmp_path, name):
    """Set FUZZ_RUNS=100000 for a long search."""
    read_file, sample, mutate_sample = FUZZ_TARGETS[name]
    rng, run_count, error_count = random.Random(0), int(os.environ.get("FUZZ_RUNS", 150)), 0
    for _ in range(run_count):
        (tmp_path / name).write_bytes(mutate_sample(rng, sample))
        try:
            read_file(tmp_path / name)
        except UserError:
            error_count += 1
    assert 0 < error_count < run_count


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: greyreid-cpu\ntrain: {steps: 5000}\ntrain: {log_every: 5}", "line 3.*given twice"),
        ("train.steps: 5\ntrain: {steps: 6}", "train.steps is given twice"),
        ("", "is empty"),
        ("# base: greyreid-cpu", "is empty"),
        ("base:\nseed: 1", "neither a file"),
        ("train: &a {steps: *a}", "refers to itself"),
        ("seed: " + "[" * 5000, "nests more than 32"),
        ("seed: !!python/object/apply:os.getpid []", "not supported"),
        ("train: {steps: 1:30}", "train.steps"),
        ("model: {std: [0, 0, 0]}", "model.std"),
        ("#" * 300_000, "the limit"),
    ],
    ids=range(11),
)
def test_invalid_recipe_is_rejected_with_its_cause(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


def test_recipe_numbers_are_decimal_and_strings_keep_leading_zeros(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "seed: 010\noptimizer: {lr: 1e-3}\ntracking: {experiment: 007}"
    )
    config = load_recipe(tmp_path / "r.yaml")
    assert (config.seed, config.optimizer.lr, config.tracking.experiment) == (10, 1e-3, "007")


def write_alias_bomb(directory):
    levels = [f"  a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(10)]
    (directory / "r.yaml").write_text("\n".join(["options:", "  a0: &a0 [x]", *levels]))
    return "recipes", "r.yaml"


def write_deep_directories(directory):
    write_random_image(directory.joinpath("data", *"d" * 100, "0.jpg"))
    return "data", "check", "data"


def write_branching_links(directory):
    write_random_image(directory / "40" / "0.jpg")
    for level in range(40):
        (directory / str(level)).mkdir()
        for name in "ab":
            (directory / str(level) / name).symlink_to(directory / str(level + 1))
    return "data", "check", "0"


def write_oversized_line(directory):
    (directory / "t.csv").write_text("path,identity\na.jpg,")
    os.truncate(directory / "t.csv", 2**31)
    return "data", "check", "t.csv"


@pytest.mark.parametrize(
    "write_input",
    [write_alias_bomb, write_deep_directories, write_branching_links, write_oversized_line],
)
def test_input_beyond_a_limit_is_rejected_in_bounded_time_and_memory(tmp_path, write_input):
    assert "limit" in run_with_limits(*write_input(tmp_path), directory=tmp_path)


@pytest.mark.parametrize("name", ["data/p0/pipe.jpg", "pipe.csv"])
def test_named_pipe_is_rejected_without_blocking(tmp_path, name):
    write_random_identities(tmp_path / "data", 2, 2)
    os.mkfifo(tmp_path / name)
    message = run_with_limits("data", "check", name.split("/")[0], directory=tmp_path)
    assert f"{name}: it is not a regular file" in message


def kill_process_at_300(number):
    if number == 300:
        os.kill(os.getpid(), signal.SIGKILL)


def test_killed_worker_raises_user_error(monkeypatch):
    monkeypatch.setattr(workers, "get_local_cpu_count", lambda: 2)
    with pytest.raises(UserError, match="worker process was killed while checking"):
        workers.map_in_processes(kill_process_at_300, range(1000), "checking")


def test_oversized_or_foreign_embeddings_file_is_rejected(tmp_path):
    np.save(tmp_path / "features.npy", np.eye(2))
    savemat(tmp_path / "features.mat", {"query_f": np.eye(2)})
    with (
        zipfile.ZipFile(
            tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("features.npy", "w") as member,
    ):
        np.save(member, np.zeros((2**14, 2**14 + 1), np.uint8))
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (1000000, 1000000)}\n"
    with zipfile.ZipFile(tmp_path / "wrong_shape.npz", "w") as archive:
        archive.writestr("features.npy", b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header)
    for name, message in [
        ("features.npy", r"a single NumPy array.*np\.savez"),
        ("features.mat", r"a MATLAB file.*np\.savez"),
        ("bomb.npz", "the limit"),
        ("wrong_shape.npz", "its size differs from its header"),
        ("missing.npz", "No such file"),
    ]:
        with pytest.raises(UserError, match=message):
            Embeddings.load(tmp_path / name)


def test_embeddings_file_accepts_label_aliases(tmp_path):
    np.savez(tmp_path / "g.npz", features=np.eye(2), pids=[1, 2], camids=[3, 4], time=1.5)
    counts = Embeddings.load(tmp_path / "g.npz").labels.get_counts()
    assert counts == {"images": 2, "identities": 2, "cameras": 2}
