"""No command sends telemetry, imports untrusted code, or prints secrets or control characters."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from greyreid.core import UserError, load_model
from greyreid.core.config.secrets import hide_secrets, strip_secrets
from tests.support import (
    BIN_DIRECTORY,
    TINY,
    make_train_arguments,
    run_process,
    write_random_identities,
)

URIS_WITH_SECRETS = [
    "http://me:s3cret@127.0.0.1:1/",
    "http://s3cret@127.0.0.1:1/",
    "http://me:a/s3cret@127.0.0.1:1/",
    "http://me:s3cret#x@127.0.0.1:1/",
    "http://127.0.0.1:1/?password=s3cret",
    "postgresql://127.0.0.1:1/db?user=me&password=a@s3cret",
]
RUN_COMMANDS_SCRIPT = """
import fcntl, json, socket, struct, sys
from greyreid.core.export import int8
from greyreid.launch.cli import main
int8.MAX_NOISE = int8.MAX_LOSS = 1  # a model of 4 steps may fail the check by chance
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # brings loopback up
for command in json.loads(sys.argv[1]):
    assert main(command) == 0, command
"""


@pytest.mark.slow
def test_commands_write_nothing_to_the_home_directory(synthetic_dataset, tmp_path):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rn", "true"], check=False).returncode
    ):
        pytest.skip("needs a network namespace, so that a regression cannot reach the network")
    (tmp_path / "home").mkdir()
    image = min(synthetic_dataset.glob("query/*"))
    settings = " ".join(TINY)
    commands = [
        f"train greyreid --data {synthetic_dataset} --out run {settings} tracking.enabled=true",
        f"embed run {image} --out g.npz",
        f"search run {image} --gallery g.npz --html s.html",
        f"export run --out m.onnx --int8 --data {synthetic_dataset} --branches rgb",
        "sync run",
        f"sweep greyreid --data {synthetic_dataset} --out s --space lambda-margin --trials 1 "
        f"{settings}",
    ]
    # Libraries disable telemetry when they detect a test environment, so clear the environment.
    clean_environment = [
        "env",
        "-i",
        f"PATH={BIN_DIRECTORY}:/usr/bin:/bin",
        f"HOME={tmp_path / 'home'}",
        f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}",
        "OMP_NUM_THREADS=1",
    ]
    script = [
        sys.executable,
        "-c",
        RUN_COMMANDS_SCRIPT,
        json.dumps([line.split() for line in commands]),
    ]
    output = run_process(["unshare", "-rn", *clean_environment, *script], tmp_path / "log")
    assert all("matplotlib" in p.parts for p in (tmp_path / "home").rglob("*") if p.is_file())
    assert "accelerator" not in output


def test_custom_class_is_imported_only_with_trust_code(
    trained_run, synthetic_dataset, tmp_path, cli, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "untrusted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    run_copy = shutil.copytree(trained_run, tmp_path / "run")
    for file, change in [
        ("model/config.json", {"network": "untrusted:Net"}),
        ("run.json", {"settings": {"method": "untrusted:Method"}}),
    ]:
        (run_copy / file).write_text(json.dumps(json.loads((run_copy / file).read_text()) | change))
    assert "--trust-code" in cli("eval", run_copy, "--data", synthetic_dataset, code=2)
    assert "--trust-code" in cli("export", run_copy, "--out", tmp_path / "m.onnx", code=2)
    ctgan_arguments = make_train_arguments(
        synthetic_dataset, tmp_path / "gan", f"ctgan.reid_model={run_copy}", recipe="ctgan"
    )
    assert "--trust-code" in cli(*ctgan_arguments, code=2)
    with pytest.raises(UserError, match="trust_code=True"):
        load_model(run_copy)
    assert cli("table", run_copy, "--json")[0]["runs"] == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("uri", URIS_WITH_SECRETS)
def test_secret_in_a_uri_is_neither_saved_nor_printed(synthetic_dataset, tmp_path, cli, uri):
    assert "s3cret" not in cli(
        *make_train_arguments(synthetic_dataset, tmp_path / "run", f"tracking.uri={uri}"), code=2
    )
    assert not (tmp_path / "run").exists()
    assert "s3cret" not in strip_secrets(uri) + hide_secrets(f"no answer from {uri}", uri)


def test_secret_is_redacted_from_a_connection_error(trained_run, cli):
    for uri in URIS_WITH_SECRETS[:2] + URIS_WITH_SECRETS[4:5]:
        message = cli("sync", trained_run, "--uri", uri, code=2)
        assert (
            "could not reach MLflow at http://127.0.0.1:1/" in message and "s3cret" not in message
        )


def test_control_characters_in_file_names_are_escaped(trained_run, tmp_path, cli):
    data = write_random_identities(tmp_path / "a\x1b[2J", 1, 2, "p\x1b]0;title\x07/{n}.jpg")
    output = cli("embed", trained_run, data, "--out", gallery := tmp_path / "g\x1b[H.npz")
    output += cli("search", trained_run, next(data.glob("*/*")), "--gallery", gallery)
    (data / "bad\r\x9b\n.jpg").touch()
    output += cli("embed", trained_run, data, "--out", gallery, code=2)
    assert all(line.isprintable() for line in output.split("\n")) and r"bad\r\x9b\n.jpg" in output


def test_printed_grid_has_one_line_per_job(synthetic_dataset, tmp_path, cli):
    (tmp_path / "space.yaml").write_text('grid: {tracking.experiment: ["a\\nrm x", b]}')
    command = ["sweep", "greyreid", "--data", synthetic_dataset, "--out", tmp_path / "s"]
    command += ["--space", tmp_path / "space.yaml"]
    first_line, _ = cli(*command, "--print").splitlines()
    assert r'tracking.experiment="a\nrm x"' in shlex.split(first_line)


def test_unencodable_character_is_escaped(tmp_path):
    data = write_random_identities(tmp_path / "人", 8)
    output = run_process(
        [BIN_DIRECTORY / "greyreid", "data", "check", data],
        tmp_path / "log",
        PYTHONIOENCODING="latin-1",
    )
    assert r"\u4eba" in output
