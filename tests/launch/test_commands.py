"""Commands run end to end: their imports, their errors, `doctor` and `demo`."""

import json
import re
import subprocess
import sys
from functools import partial

import pytest

from greyreid.launch import demo, doctor
from tests.support import ROOT, write_random_image

HEAVY_MODULES = {"torch", "timm", "deepspeed", "ray", "mlflow", "pydantic", "numpy", "rich"}
LIST_IMPORTS_SCRIPT = """
import contextlib, json, sys
from greyreid.launch.cli import main
modules_by_command = {}
with contextlib.redirect_stdout(sys.stderr):
    for command in sys.argv[1:]:
        assert main(command.split()) == 0, command
        modules_by_command[command] = list(sys.modules)
print(json.dumps(modules_by_command))
"""
pytestmark = pytest.mark.usefixtures("without_openvino")

ORACLE_DIRECTORY = ROOT / "tests" / "fixtures" / "oracle"


def parse_map(output, row_name):
    return float(re.search(rf"{row_name} +([\d.]+)", output)[1])


@pytest.mark.slow
def test_commands_import_only_the_libraries_they_need(synthetic_dataset, trained_run):
    # Each set contains the previous one, so one process can run all commands in this order.
    embeddings = f"--query {ORACLE_DIRECTORY}/query.npz --gallery {ORACLE_DIRECTORY}/gallery.npz"
    allowed_by_command = {
        "--help": set(),
        "gallery remove --help": set(),
        "recipes greyreid": {"pydantic"},
        f"data check {synthetic_dataset}": {"pydantic", "numpy"},
        f"table {trained_run}": {"pydantic", "numpy"},
        f"eval {embeddings}": {"pydantic", "numpy", "torch"},
        f"eval {trained_run} --data {synthetic_dataset}": {
            "pydantic",
            "numpy",
            "torch",
            "timm",
            "rich",
        },
    }
    output = subprocess.check_output(
        [sys.executable, "-c", LIST_IMPORTS_SCRIPT, *allowed_by_command]
    )
    modules_by_command = json.loads(output)
    for command, allowed_modules in allowed_by_command.items():
        assert HEAVY_MODULES.intersection(modules_by_command[command]) <= allowed_modules, command


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train grey --data {data} --out {out}", "greyreid-cpu"),
        ("train greyreid --data nowhere --out {out}", "does not exist"),
        (
            "train greyreid --data {data} --out {out} batch.identities=4 model.backbone=resnet5O",
            "resnet50",
        ),
        ("eval {data} --data {data}", "is not a model"),
        ("eval {model}", "--data"),
        ("eval {model} --data {data} --device abacus", "abacus"),
        ("eval {model} --data {data} --device mps", "use cpu, cuda"),
        ("embed {model} {out} --out {out}/g.npz", "no images"),
        ("search {model} --gallery missing.npz", "needs a query"),
        ("search {model} a.jpg --gallery missing.npz", "missing.npz: No such file"),
        ("compare {model} a.jpg b.jpg", "cannot read a.jpg"),
        ("compare {model} a.jpg b.jpg --threshold 80", "from -1 to 1"),
        ("calibrate {model} --data {data} --far 5", "--far must be"),
        ("recolor {model} --data {data} --out {out}", "ctgan recipe"),
        ("table {data}", "neither a run nor"),
        ("data synth {out} --identities 99999999", "100,000"),
    ],
)
def test_user_error_exits_with_2_and_names_the_cause(
    synthetic_dataset, trained_run, tmp_path, cli, command, expected_message
):
    arguments = command.format(data=synthetic_dataset, model=trained_run, out=tmp_path).split()
    assert expected_message in cli(*arguments, code=2)


def test_error_names_the_table_instead_of_its_directory(trained_run, tmp_path, cli):
    (tmp_path / "t.csv").write_text(f"path,identity\n{write_random_image(tmp_path / 'a.jpg')},Ana")
    assert "t.csv has no queries" in cli("eval", trained_run, "--data", tmp_path / "t.csv", code=2)


def test_doctor_passes_its_checks(cli):
    assert cli("doctor").count("ok: ") >= 4


def test_doctor_exits_with_1_if_a_kernel_is_wrong(cli, monkeypatch):
    monkeypatch.setattr(doctor, "_measure_grey_error", lambda device: 0.5)
    cli("doctor", code=1)


@pytest.mark.slow
def test_demo_improves_map_by_training_and_by_adapting(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(demo, "generate_dataset", partial(demo.generate_dataset, identity_count=70))
    overrides = ["model.backbone=test_resnet", "train.steps=50", "train.precision=fp32"]
    overrides += ["train.compile=false", "tracking.enabled=false"]
    output = cli("demo", "--out", tmp_path, *overrides)
    assert parse_map(output, "after") > parse_map(output, "before") + 25
    assert parse_map(output, "adapted") > parse_map(output, "as trained")
    assert (tmp_path / "report.html").exists()
    assert "<img" in (tmp_path / "people.html").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_full_size_demo_links_its_second_site(tmp_path, cli):
    output = cli("demo", "--out", tmp_path, "tracking.enabled=false")
    assert float(re.search(r"pair F1 of (\d\.\d+)", output)[1]) > 0.7
