"""Runs, sweeps, galleries and crops that earlier releases wrote open and resume."""

import csv
import json
import shutil
import tarfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from greyreid.cluster import train
from greyreid.cluster.runs import records
from greyreid.cluster.sweeps import search as sweep_search
from greyreid.cluster.sweeps.trial_records import list_started_trials
from greyreid.core import Embeddings, build_gallery, crop_tracks, load_model, search
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.readers import read_data
from tests.support import HAS_GPU, ROOT, read_metric

pytestmark = pytest.mark.usefixtures("without_openvino")

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
# The stored paths are absolute, and a resumed run may take its inputs from new ones.
RESUME_ARGUMENTS = {
    "greyreid": ["--data", "images"],
    "ctgan": ["--data", "images", "data.attributes=colors.csv", "ctgan.reid_model=trained"],
    "color-sensitive": ["--data", "images", "data.attributes=colors.csv", "data.fakes=fakes"],
    "distill": ["--data", "images", "distill.teacher=trained"],
    "self-train": ["--data", "tracks.csv", "model.init=trained"],
}


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """Enter the extracted archive of a release, and return its version."""
    with tarfile.open(ROOT / f"tests/fixtures/release-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.mark.parametrize(
    ("release", "recipe"),
    [
        *((v, recipe) for v in RELEASES for recipe in ("greyreid", "ctgan", "color-sensitive")),
        ("0.3.0", "distill"),
        ("0.3.0", "self-train"),
    ],
    indirect=["release"],
)
def test_stopped_run_resumes_with_the_losses_of_its_release(release, recipe, cli):
    run_id = records.load_record(Path(recipe)).id
    cli("train", f"{recipe}/config.yaml", "--out", recipe, *RESUME_ARGUMENTS[recipe])
    record = records.load_record(Path(recipe))
    assert (record.id, record.status, read_metric(recipe)) == (run_id, "finished", [1, 2, 3, 4])
    if not HAS_GPU:  # CUDA draws other random numbers
        lines = Path(f"{recipe}.expected.jsonl").read_text().splitlines()
        expected_losses = [json.loads(line)["loss"] for line in lines]
        assert read_metric(recipe, "loss") == pytest.approx(expected_losses, rel=1e-4)


def test_stopped_run_resumes_with_its_original_command(release, cli):
    overrides = json.loads(Path("overrides.json").read_text())
    cli("train", "greyreid", "--data", "images", "--out", "greyreid", *overrides)
    assert read_metric("greyreid") == [1, 2, 3, 4]


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"], indirect=True)
def test_ctgan_run_without_a_translator_setting_keeps_painter(release, cli):
    assert "translator" not in Path("ctgan/run.json").read_text()
    assert records.load_record(Path("ctgan")).settings["ctgan.translator"] == "painter"
    shutil.copy("ctgan/config.yaml", "copy.yaml")
    Path("child.yaml").write_text("base: copy.yaml\nseed: 1")
    for recipe in ("ctgan/config.yaml", "copy.yaml", "child.yaml"):
        assert load_recipe(recipe).ctgan.translator == "painter"

    Path("partial.yaml").write_text("method: ctgan")
    message = cli("train", "partial.yaml", "--out", "ctgan", *RESUME_ARGUMENTS["ctgan"], code=2)
    assert 'ctgan.translator: was "painter", is "dyer" (its default changed in' in message


@pytest.mark.parametrize("name", ["grid", "search"])
def test_stopped_sweep_resumes(release, name, cli, monkeypatch):
    """Ray stores nothing in a sweep, so the trials run in this process."""

    def run_trials(sweep, *_):
        for trial in list_started_trials(sweep.directory):
            point = trial.settings if sweep.space.search else {"trial": trial.name}
            assert sweep.resolve_trial(point) == (trial.name, trial.settings)
            if trial.outcome == "failed":
                train(sweep.build_trial_config(trial.settings), sweep.data, trial.run_directory)

    monkeypatch.setattr(sweep_search, "connect_to_ray", nullcontext)
    monkeypatch.setattr(sweep_search, "_choose_resources", lambda *_: ({}, 1))
    monkeypatch.setattr(sweep_search, "_run_trials", run_trials)
    sweep_id, trials = records.load_record(Path(name)).id, list_started_trials(Path(name))
    assert [trial.outcome for trial in trials] == ["finished", "failed"]
    initial_metrics = records.read_metrics(trials[1].run_directory)

    overrides = json.loads(Path("overrides.json").read_text())
    arguments = ["--data", "images", "--out", name, "--space", f"{name}.yaml", *overrides]
    cli("sweep", "greyreid", *arguments)
    assert records.load_record(Path(name)).id == sweep_id
    assert records.read_metrics(trials[1].run_directory)[:2] == initial_metrics
    with Path(name, "trials.csv").open() as file:
        assert [(row["runs"], row["note"]) for row in csv.DictReader(file)] == [("1", "")] * 2


@pytest.mark.parametrize(
    ("release", "gallery"),
    [*((version, "gallery.npz") for version in RELEASES), ("0.3.0", "store")],
    indirect=["release"],
)
def test_model_reproduces_searches_and_extends_its_gallery(release, gallery):
    model, paths = load_model("trained"), sorted(Path("images").glob("*/*.png"))
    np.testing.assert_allclose(model.embed(paths), Embeddings.load(gallery).features, atol=1e-3)
    assert search(model, paths[-1], gallery, by="image")[0][0].identity == "p9"
    summary = build_gallery("trained", "images", gallery, append=True)
    assert (summary.embedded, summary.total) == (0, 40)


@pytest.mark.parametrize("release", ["0.3.0"], indirect=True)
def test_crop_directory_opens_and_accepts_another_camera(release):
    crop_bytes = {path: path.read_bytes() for path in Path("crops").rglob("*.jpg")}
    assert len(read_data("crops").train) == len(crop_bytes) == 8
    for camera in ("door", "yard"):
        assert crop_tracks("frames", "boxes.txt", camera, "crops").crops == 8
    assert len(read_data("crops").train) == 16
    assert all(path.read_bytes() == contents for path, contents in crop_bytes.items())
