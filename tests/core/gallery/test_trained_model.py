"""`embed`, `search`, `compare` and `eval` with a trained model."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from greyreid.cluster.runs import records
from greyreid.core import Embeddings, evaluate, load_model
from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.models.storage import StoredModel
from tests.support import make_train_arguments


@pytest.fixture(scope="module")
def queries(synthetic_dataset):
    return sorted(synthetic_dataset.glob("query/*"))


def test_embed_equals_the_reference_network_for_every_input_type(trained_run, queries):
    model, network = (
        load_model(trained_run),
        StoredModel.from_directory(trained_run).load_embedder(),
    )
    pixels = torch.tensor(np.stack([load_pixels(path, model.size) for path in queries]))
    expected = torch.nn.functional.normalize(
        network(network.palette(pixels.permute(0, 3, 1, 2).float()))
    )
    arrays = np.stack([Image.open(path) for path in queries])
    for images in (queries, [Image.open(path) for path in queries], arrays, list(arrays)):
        assert (model.embed(images) * expected.numpy()).sum(1) == pytest.approx(1, abs=1e-4)
    assert model.embed(arrays[0]).shape == model.embed(queries[0]).shape == (1, 1280)
    assert model.embed([]).shape == (0, 1280)
    with pytest.raises(ValueError, match="uint8"):
        model.embed(arrays / 255)


def test_eval_from_a_model_equals_eval_from_its_files(
    trained_run, synthetic_dataset, tmp_path, cli
):
    for name in ("query", "bounding_box_test"):
        cli("embed", trained_run, synthetic_dataset / name, "--out", tmp_path / f"{name}.npz")
    expected = pytest.approx(records.read_scores(trained_run), abs=1e-3)
    assert cli("eval", trained_run / "model", "--data", synthetic_dataset, "--json") == expected
    assert evaluate(tmp_path / "query.npz", tmp_path / "bounding_box_test.npz") == expected
    assert evaluate([trained_run, trained_run], synthetic_dataset) == expected


def test_grey_branch_equals_its_slice_and_ignores_colour(
    trained_run, synthetic_dataset, queries, cli
):
    full_model, grey_model = load_model(trained_run), load_model(trained_run, branches=["grey"])
    grey_features = full_model.embed(queries)[:, full_model.get_branch_slice("grey")]
    np.testing.assert_allclose(
        grey_model.embed(queries),
        grey_features / np.linalg.norm(grey_features, axis=1, keepdims=True),
        atol=1e-3,
    )
    np.testing.assert_allclose(
        grey_model.embed(queries, grey=True), grey_model.embed(queries), atol=1e-3
    )
    assert not np.allclose(
        full_model.embed(queries, grey=True), full_model.embed(queries), atol=1e-3
    )
    assert "rgb, grey, joint" in cli(
        "eval", trained_run, "--data", synthetic_dataset, "--branches", "blue", code=2
    )


def test_append_embeds_only_new_content_and_retains_all_rows(trained_run, queries, tmp_path, cli):
    def append_images(directory, *images):
        (tmp_path / directory).mkdir(exist_ok=True)
        for name, image in images:
            shutil.copy(image, tmp_path / directory / name)
        return cli(
            "embed", trained_run, tmp_path / directory, "--out", tmp_path / "g.npz", "--append"
        )

    assert "Embedded 2 images" in append_images(
        "monday", ("a.jpg", queries[0]), ("b.jpg", queries[1])
    )
    assert "Embedded 1 images" in append_images("monday", ("c.jpg", queries[2]))
    assert "Embedded 1 images" in append_images("monday", ("b.jpg", queries[3]))
    shutil.rmtree(tmp_path / "monday")
    assert "holds 4" in append_images("tuesday", ("a.jpg", queries[4]))
    expected = load_model(trained_run).embed([queries[i] for i in (0, 3, 2, 4)])
    assert "--append" in cli(
        "embed", trained_run, tmp_path / "tuesday", "--out", tmp_path / "g.npz", code=2
    )
    (tmp_path / "tuesday" / "bad.jpg").touch()
    assert "bad.jpg" in cli(
        "embed", trained_run, tmp_path / "tuesday", "--out", tmp_path / "g.npz", "--append", code=2
    )
    np.testing.assert_allclose(Embeddings.load(tmp_path / "g.npz").features, expected, atol=1e-3)


def test_another_models_gallery_is_refused(trained_run, synthetic_dataset, queries, tmp_path, cli):
    other, gallery = tmp_path / "other", tmp_path / "g.npz"
    cli(*make_train_arguments(synthetic_dataset, other, "train.steps=1"))
    cli("embed", trained_run, synthetic_dataset / "query", "--out", gallery)
    assert "another model" in cli("search", other, queries[0], "--gallery", gallery, code=2)
    assert "another model" in cli("embed", other, queries[0], "--out", gallery, "--append", code=2)


def test_search_and_compare_apply_a_threshold(
    trained_run, synthetic_dataset, queries, tmp_path, cli
):
    cli("embed", trained_run, synthetic_dataset / "bounding_box_test", "--out", tmp_path / "g.npz")
    search = ["search", trained_run, queries[0], "--gallery", tmp_path / "g.npz"]
    (result,) = cli(*search, "--top", 1000, "--json")
    similarities = [match["similarity"] for match in result["matches"]]
    assert len(similarities) == 72
    assert similarities == sorted(similarities, reverse=True)
    assert len(cli(*search, "--threshold", similarities[2], "--json")[0]["matches"]) == 3
    assert "no match" in cli(*search, "--threshold", 1)
    comparison = cli(
        "compare",
        trained_run,
        queries[0],
        result["matches"][0]["path"],
        "--threshold",
        -1,
        "--json",
    )
    assert comparison == {
        "similarity": pytest.approx(similarities[0], abs=1e-3),
        "threshold": -1,
        "match": True,
    }


@pytest.mark.usefixtures("without_openvino")
def test_unsplit_data_is_scored_and_calibrated_on_unseen_identities(
    synthetic_dataset, tmp_path, cli
):
    data, run = tmp_path / "crops", tmp_path / "run"
    for path in synthetic_dataset.glob("*/*.jpg"):
        (data / f"person {path.name[:4]}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, data / f"person {path.name[:4]}")
    cli(*make_train_arguments(data, run, "data.val_fraction=0.3"))
    for source in (data, run / "data.csv"):
        assert cli("eval", run, "--data", source, "--json") == pytest.approx(
            records.read_scores(run), abs=1e-3
        )
    calibration = cli("calibrate", run, "--data", data, "--far", 0.1, "--json")
    assert (calibration["split"], calibration["impostor_pairs"]) == ("validation", 4 * 3 * 3 * 9)
    assert "person" not in (run / "model" / "config.json").read_text()
