"""A command overwrites only its own type of file, and leaves no partial output."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from greyreid.core import UserError, load_model
from greyreid.core.inference.model import Model
from greyreid.core.runtime.outputs import require_empty_directory, write_atomically, write_text
from tests.support import make_train_arguments, write_random_image

pytestmark = pytest.mark.usefixtures("without_openvino")

COMMANDS = {
    "search": "search {model} {image} --gallery {directory}/g.npz --html",
    "report": "report {model} --data {data} --out",
    "export": "export {model} --out",
    "embed": "embed {model} {data}/query --out",
}
KILL_DURING_WRITE_SCRIPT = """
import os, sys
from greyreid.core.runtime.outputs import write_atomically
with write_atomically(sys.argv[1]) as temporary:
    temporary.write_text("half")
    os.kill(os.getpid(), 9)
"""
EXIT_BETWEEN_MOVES_SCRIPT = """
import os, pathlib, sys
from greyreid.core.runtime.outputs import write_atomically
with write_atomically(sys.argv[1]) as temporary:
    temporary.mkdir()
    for name in ("first", "second"):
        (temporary / name).write_text("old")
    rename = pathlib.Path.replace
    pathlib.Path.replace = lambda a, b: os._exit(9) if a.name == "second" else rename(a, b)
"""
WRITE_TO_MOUNTS_SCRIPT = """
import sys
from greyreid.core.runtime.outputs import OutputType, write_atomically, require_empty_directory
from pathlib import Path
require_empty_directory(Path("parent/out"))
with write_atomically("parent/out") as temporary:
    temporary.mkdir()
    (temporary / "weights").write_text("new")
OutputType("a file", lambda path: True).validate_target("mounted-file")
"""


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("command", COMMANDS)
def test_invalid_target_is_rejected_before_embedding(
    trained_run, synthetic_dataset, tmp_path, cli, monkeypatch, command
):
    monkeypatch.setattr(Model, "embed", None)
    image = write_random_image(tmp_path / "photo.jpg")
    (tmp_path / "labels.csv").write_text("path,identity\n")
    (tmp_path / "index.html").write_text("<!doctype html><title>mine</title>")
    (tmp_path / "foreign.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    (tmp_path / "link.html").symlink_to(image)
    np.savez(tmp_path / "foreign.npz", features=np.eye(2))
    shutil.copy(trained_run / "model" / "model.safetensors", tmp_path)
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    os.mkfifo(tmp_path / "pipe")
    arguments = (
        COMMANDS[command]
        .format(model=trained_run, data=synthetic_dataset, image=image, directory=tmp_path)
        .split()
    )
    for target in [*original_contents, tmp_path / "pipe", tmp_path]:
        assert re.search("that greyreid wrote|not empty", cli(*arguments, target, code=2))
    for target in (image / "below", tmp_path / ("x" * 300)):
        assert "cannot write" in cli(*arguments, target, code=2)
    assert {
        path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()
    } == original_contents


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_output_of_same_type_is_replaced_and_keeps_its_mode(
    trained_run, synthetic_dataset, tmp_path, cli, command
):
    image, out = min(synthetic_dataset.glob("query/*")), tmp_path / "out.npz"
    cli("embed", trained_run, image, "--out", tmp_path / "g.npz")
    arguments = (
        COMMANDS[command]
        .format(model=trained_run, data=synthetic_dataset, image=image, directory=tmp_path)
        .split()
    )
    cli(*arguments, out)
    out.chmod(0o600)
    original_inode = out.stat().st_ino
    cli(*arguments, out)
    assert get_mode(out) == 0o600 and out.stat().st_ino != original_inode
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.npz", "out.npz"]


def test_run_files_follow_the_umask(synthetic_dataset, tmp_path, cli):
    umask = os.umask(0o027)
    try:
        cli(*make_train_arguments(synthetic_dataset, tmp_path / "run", "train.steps=1"))
    finally:
        os.umask(umask)
    assert {(p.is_dir(), get_mode(p)) for p in tmp_path.rglob("*")} == {
        (True, 0o750),
        (False, 0o640),
    }


def test_temporary_files_of_killed_writer_are_removed(tmp_path):
    write_text(tmp_path / "out", "old")
    subprocess.run([sys.executable, "-c", KILL_DURING_WRITE_SCRIPT, tmp_path / "out"], check=False)
    assert (tmp_path / "out").read_text() == "old" and list(tmp_path.glob(".partial-*"))
    write_text(tmp_path / "out", "new")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_recolor_rejects_output_inside_the_dataset(
    synthetic_dataset, translator_run, tmp_path, cli
):
    data = shutil.copytree(synthetic_dataset, tmp_path / "data")
    (tmp_path / "link").symlink_to(data)
    for out in (data / "fakes", tmp_path / "link" / "query" / "fakes"):
        assert "outside" in cli("recolor", translator_run, "--data", data, "--out", out, code=2)
    assert not list(data.rglob("fakes"))


@pytest.mark.parametrize("existing_name", [".gitkeep", "lost+found"])
def test_adapt_writes_into_existing_directory(
    trained_run, tracks_csv, tmp_path, cli, existing_name
):
    (tmp_path / existing_name).touch()
    inode = tmp_path.stat().st_ino
    cli("adapt", trained_run, "--data", tracks_csv, "--out", tmp_path)
    assert list(load_model(tmp_path).branch_dims) == ["adapted"]
    model_files = {"adaptation.safetensors", "config.json", "model.safetensors"}
    assert set(os.listdir(tmp_path)) == {existing_name, *model_files}
    assert tmp_path.stat().st_ino == inode


def test_mounted_directory_is_written_and_mounted_file_is_rejected(tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], check=False).returncode:
        pytest.skip("needs mount namespaces")
    for name in ("volume", "parent/out"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "mounted-file").touch()
    mounts = "mount -o bind,ro parent parent; mount --bind volume parent/out"
    script = f'{mounts}; mount --bind mounted-file mounted-file; exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec", script, "sh", sys.executable]
    result = subprocess.run(
        [*command, "-c", WRITE_TO_MOUNTS_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert "mounted-file is a mounted file" in result.stderr
    assert os.listdir(tmp_path / "volume") == ["weights"]


def test_interrupted_move_into_directory_is_rolled_back(tmp_path):
    subprocess.run([sys.executable, "-c", EXIT_BETWEEN_MOVES_SCRIPT, tmp_path], check=False)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["first"]
    require_empty_directory(tmp_path)
    with write_atomically(tmp_path) as temporary:
        temporary.mkdir()
        (temporary / "third").touch()
    assert os.listdir(tmp_path) == ["third"]


def test_directory_filled_during_the_work_is_not_overwritten(tmp_path):
    with pytest.raises(UserError, match="not empty"), write_atomically(tmp_path) as temporary:
        temporary.mkdir()
        (temporary / "config.json").write_text("new")
        (tmp_path / "config.json").write_text("old")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_overlong_directory_name_is_rejected_before_the_work(tmp_path):
    with pytest.raises(UserError, match="name too long"):
        require_empty_directory(tmp_path / ("x" * 300))
