"""Models, galleries and checkpoints in earlier formats open and give their stored results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from greyreid.cluster.runs import records
from greyreid.core import Embeddings, build_gallery, calibrate, evaluate, load_model, search
from greyreid.core.methods.color.recolor import translate_files
from greyreid.core.methods.color.translator import Translator
from greyreid.core.models.storage import StoredModel
from tests.support import ROOT, load_weights, read_metric

FIXTURES = ROOT / "tests" / "fixtures"
FORMAT_1, FORMAT_3 = FIXTURES / "format-1", FIXTURES / "format-3"
IMAGE_PATHS = sorted(FORMAT_1.glob("people/*/*.png"))


@pytest.fixture(params=[1, 2])
def site_format(request, tmp_path, monkeypatch, without_openvino):
    """Enter a copy of `format-N/site`, and return N."""
    source = FIXTURES / f"format-{request.param}" / "site"
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "site"))
    return request.param


@pytest.mark.parametrize("network", ["streams", "stripes"])
def test_format_1_model_reproduces_its_gallery(network):
    gallery, model = Embeddings.load(FORMAT_1 / f"{network}.npz"), load_model(FORMAT_1 / network)
    paths = [FORMAT_1 / path for path in gallery.labels.paths]
    np.testing.assert_allclose(model.embed(paths), gallery.features, atol=1e-3)
    assert search(model, paths[3], gallery)[0][0].identity == gallery.labels.identities[3]


def test_format_1_store_matches_its_npz_file(tmp_path, without_openvino):
    store = shutil.copytree(FORMAT_1 / "store", tmp_path / "store")
    npz_path = FORMAT_1 / "streams.npz"
    np.testing.assert_equal(Embeddings.load(store).features, Embeddings.load(npz_path).features)
    model, query = load_model(FORMAT_1 / "streams"), IMAGE_PATHS[0]
    (image_matches,) = search(model, query, store, top=99, by="image")
    (expected_matches,) = search(model, query, npz_path, top=99)
    assert [match.path for match in image_matches] == [match.path for match in expected_matches]
    (track_matches,) = search(model, query, store, top=99, by="track")
    assert sum(match.images for match in track_matches) == len(image_matches) > len(track_matches)


@pytest.mark.parametrize("name", ["adapted", "imported"])
def test_format_3_model_reproduces_its_features(name):
    features = load_model(FORMAT_3 / name).embed(IMAGE_PATHS)
    np.testing.assert_allclose(features, np.load(FORMAT_3 / f"{name}.npy"), atol=1e-3)


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_3], ids=["painter", "dyer"])
def test_stored_generator_reproduces_its_fake(directory):
    generator = StoredModel.from_directory(directory / "translator").load_network(Translator)
    fakes = translate_files(generator, [str(IMAGE_PATHS[0])], np.array([[1, 0]]))
    expected = np.array(Image.open(directory / "fake.png"), float)
    np.testing.assert_allclose(fakes[0], expected, atol=1)


def test_format_1_checkpoint_resumes(tmp_path, cli):
    run_directory = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    recipe_path = run_directory / "config.yaml"
    cli("train", recipe_path, "--data", FORMAT_1 / "people", "--out", run_directory)
    assert read_metric(run_directory) == [1, 2, 3, 4]


def test_newer_format_is_rejected(tmp_path):
    config_path = shutil.copytree(FORMAT_1 / "streams", tmp_path / "model") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="newer greyreid"):
        load_model(tmp_path)


def test_stored_model_is_scored_on_its_held_out_identities(site_format):
    expected_scores = records.read_scores(Path("first"))
    for model in ("first", "first/model"):
        scores = evaluate(model, "people")
        assert {key: scores[key] for key in expected_scores} == pytest.approx(expected_scores)
    assert calibrate("first", "people", far=0.5)["split"] == "validation"
    # Outside its run, a format-1 model cannot distinguish validation from test identities.
    shutil.copytree("first/model", "detached")
    assert evaluate("detached", "people")["identities"] == (4 if site_format == 1 else 2)
    assert load_model("detached").provenance.is_complete == (site_format == 2)


def test_appending_to_a_stored_gallery_embeds_nothing_again(site_format):
    summary = build_gallery("first", "people", "first.npz", append=True)
    assert (summary.embedded, summary.total) == (0, 20)
    assert Embeddings.load("first.npz").seen_in_training.sum() == 12


@pytest.mark.parametrize("data", ["people", "tuned/data.csv"])
def test_stored_run_resumes_to_the_weights_of_its_release(site_format, cli, stop_after, data):
    command = ["train", "tuned/config.yaml", "--data", data, "--out", "tuned"]
    stop_after(3)
    cli(*command, code=75)
    cli(*command)
    expected_weights = load_file("tuned-model/model.safetensors")
    torch.testing.assert_close(load_weights("tuned"), expected_weights, atol=1e-3, rtol=1e-3)
    parent, child = (load_model(name).provenance for name in ("first", "tuned"))
    assert set(parent.training) <= set(child.training) and child.is_complete
