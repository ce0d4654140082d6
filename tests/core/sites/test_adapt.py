"""`adapt` fits a projection without labels, and stores it as part of a model."""

import shutil

import numpy as np
import pytest

from greyreid.core import UserError, adapt, evaluate, export_onnx, import_model, link, load_model
from tests.core.sites.tables import read_rows, transform_table

pytestmark = pytest.mark.usefixtures("without_openvino")

IDENTITY_CHANGES = {
    "removed": lambda index, row: {key: text for key, text in row.items() if key != "identity"},
    "wrong or blank": lambda index, row: row | {"identity": ["Ana", "Ben", "", "#N/A"][index % 4]},
}


@pytest.mark.parametrize("transform", IDENTITY_CHANGES.values(), ids=IDENTITY_CHANGES)
def test_identities_do_not_affect_adapt_or_link(
    small_model, adapted_model, tracks_csv, tmp_path, transform
):
    changed_table = transform_table(tracks_csv, tmp_path / "changed.csv", transform)
    adapt(small_model, changed_table, tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert model.fingerprint == load_model(adapted_model).fingerprint
    unlabelled_summary = link(model, changed_table, tmp_path / "a.csv")
    labelled_summary = link(model, tracks_csv, tmp_path / "b.csv")
    actual, expected = ([r["identity"] for r in read_rows(tmp_path / f"{n}.csv")] for n in "ab")
    assert actual == expected
    metric_names = labelled_summary.keys() - unlabelled_summary.keys()
    assert metric_names == {"precision", "recall", "f1", "idf1"}


def test_adapted_model_exports_as_one_graph(
    adapted_model, small_model, synthetic_dataset, tmp_path
):
    export_onnx(adapted_model, tmp_path / "model.onnx")
    import_model(tmp_path / "model.onnx", imported_model := tmp_path / "imported")
    paths = sorted(synthetic_dataset.glob("query/*"))
    base_features, adapted_features, imported_features = (
        load_model(model, precision="fp32").embed(paths)
        for model in (small_model, adapted_model, imported_model)
    )
    np.testing.assert_allclose(imported_features, adapted_features, atol=1e-3)
    assert abs(adapted_features - base_features).max() > 0.01
    expected_map = evaluate(adapted_model, synthetic_dataset)["mAP"]
    assert evaluate(imported_model, synthetic_dataset)["mAP"] == pytest.approx(
        expected_map, abs=0.01
    )


def test_readapting_replaces_the_projection(adapted_model, tracks_csv, tmp_path):
    adapt(adapted_model, tracks_csv, tmp_path)
    assert load_model(tmp_path).fingerprint == load_model(adapted_model).fingerprint


def test_modified_projection_file_is_rejected(adapted_model, tmp_path):
    file = shutil.copytree(adapted_model, tmp_path / "model") / "adaptation.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UserError, match=r"adaptation\.safetensors"):
        load_model(tmp_path / "model")


def test_adapt_reports_limits_and_records_its_images(
    small_model, write_track_images, tmp_path, cli
):
    crops = write_track_images(tmp_path / "crops", [f"cam1/track{i}" for i in range(6)])
    output = cli("adapt", small_model, "--data", crops, "--out", tmp_path / "model")
    assert "24 images of 6 tracks" in output and "there is one camera" in output
    assert "only 6 tracks have several images" in output
    labelled = shutil.copytree(crops / "cam1", tmp_path / "labelled")
    for name, directory in zip("ABCDEF", sorted(labelled.iterdir()), strict=True):
        directory.rename(labelled / name)
    assert "fitted on 6 identities" in cli("eval", tmp_path / "model", "--data", labelled, code=2)


def test_few_matches_are_reported_with_the_track_count(small_model, tracks_csv, tmp_path):
    result = adapt(small_model, tracks_csv, tmp_path)
    assert result.limits[-1].startswith(f"{result.linked_tracks} of 24 tracks have a likely match")
