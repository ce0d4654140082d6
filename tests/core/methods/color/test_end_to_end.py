"""The pipeline from a Re-ID model, through CTGAN and its fakes, to a Color-Sensitive model."""

import shutil

import pytest
from PIL import Image

from greyreid.cluster.runs import records
from greyreid.core.data.readers import read_data
from tests.support import TINY_COLOR, TINY_CTGAN, make_train_arguments


@pytest.mark.slow
def test_color_sensitive_model_works_with_every_command(
    synthetic_dataset, recolored_dataset, tmp_path, cli
):
    run_directory, gallery = tmp_path / "run", tmp_path / "g.npz"
    settings = [*TINY_COLOR, f"data.fakes={recolored_dataset}", "data.val_fraction=0.25"]
    cli(
        *make_train_arguments(synthetic_dataset, run_directory, *settings, recipe="color-sensitive")
    )
    metrics = cli("eval", run_directory, "--data", synthetic_dataset, "--json")
    assert metrics["mAP"] == pytest.approx(records.read_scores(run_directory)["mAP"], abs=0.01)

    query = min(synthetic_dataset.glob("query/*"))
    cli("embed", run_directory, synthetic_dataset / "query", "--out", gallery)
    (result,) = cli("search", run_directory, query, "--gallery", gallery, "--json")
    assert result["matches"][0]["path"] == str(query)

    cli("report", run_directory, "--data", synthetic_dataset, "--out", tmp_path / "r.html")
    assert "stripe6" in (tmp_path / "r.html").read_text()
    assert "within" in cli("export", run_directory, "--out", tmp_path / "m.onnx")


def test_ctgan_run_saves_a_preview_and_is_rejected_as_a_reid_model(
    synthetic_dataset, translator_run, cli
):
    (preview,) = (translator_run / "pictures").iterdir()
    assert Image.open(preview).width > 5 * 64
    assert "only `recolor` accepts" in cli(
        "eval", translator_run, "--data", synthetic_dataset, code=2
    )


def test_one_garment_with_estimated_colors_and_no_identity_loss(synthetic_dataset, tmp_path, cli):
    data = shutil.copytree(
        synthetic_dataset, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv")
    )
    settings = [*TINY_CTGAN, "ctgan.garments=upper", "ctgan.identity_weight=0"]
    cli(*make_train_arguments(data, tmp_path / "gan", *settings, recipe="ctgan-cpu"))
    assert records.load_record(tmp_path / "gan").metadata["colors"] == "estimated"
    cli("recolor", tmp_path / "gan", "--data", data, "--out", tmp_path / "fakes", "--images", 1)
    table = read_data(tmp_path / "fakes").train
    assert all(table.upper_colors) and not any(table.lower_colors)


@pytest.mark.parametrize(
    ("recipe", "setting"), [("ctgan", "ctgan.reid_model"), ("color-sensitive", "data.fakes")]
)
def test_missing_input_names_its_setting(synthetic_dataset, tmp_path, cli, recipe, setting):
    assert f"set {setting}" in cli(
        *make_train_arguments(synthetic_dataset, tmp_path, recipe=recipe), code=2
    )
