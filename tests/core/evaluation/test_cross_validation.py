"""An adapted model is calibrated on the identities of its own site, out of sample."""

from dataclasses import replace

import numpy as np
import pytest

from greyreid.core import UserError, adapt, calibrate, evaluate, load_model
from greyreid.core.data.readers import read_data
from greyreid.core.data.table import ImageTable
from greyreid.core.evaluation.cross_validation import CrossValidation
from greyreid.core.models.storage import StoredModel, save_model


@pytest.fixture(scope="module")
def model(adapted_model):
    return load_model(adapted_model)


def test_threshold_keeps_its_rate_on_unseen_identities(model, adapted_table, site_rows):
    unseen = site_rows[site_rows.identities > "0030"]
    features = model.embed(unseen.paths)
    is_impostor = unseen.identities[:, None] != unseen.identities
    impostor_scores = np.where(is_impostor, features @ features.T, -1)

    result = calibrate(model, adapted_table, far=0.05)
    assert (result["split"], result["people"]) == ("cross-validation", 30)
    assert result["impostor_pairs"] == 90 * 87
    assert 0.025 < np.mean(impostor_scores[is_impostor] >= result["threshold"]) < 0.1

    result = calibrate(model, adapted_table, far=0.3, gallery_size=30, by="image")
    assert (result["split"], result["track_queries"]["people"]) == ("cross-validation", 30)
    # Each five consecutive identities are a gallery, which the other 25 search.
    is_accepted = impostor_scores.reshape(180, 6, 30).max(2) >= result["threshold"]
    is_outside = np.arange(180)[:, None] // 30 != np.arange(6)
    assert 0.15 < is_accepted[is_outside].mean() < 0.45


def test_each_fold_is_embedded_by_a_model_adapted_without_it(
    model, base_model, adapted_rows, write_data, tmp_path
):
    rows = adapted_rows[adapted_rows.identities <= "0002"]
    features = CrossValidation(model, adapted_rows).embed_rows(rows)
    is_first = rows.identities == "0001"
    adapt(
        base_model, write_data(adapted_rows[adapted_rows.identities != "0001"]), tmp_path / "model"
    )
    expected = load_model(tmp_path / "model").embed(rows.paths[is_first])
    np.testing.assert_allclose(features[is_first], expected, atol=1e-3)


def test_unconfirmed_and_junk_rows_are_fitted_but_not_scored(model, adapted_rows, write_data):
    names = adapted_rows.identities
    rows = replace(
        adapted_rows,
        identities=np.where(names > "0020", "-1", names),
        labelled_by=np.where(names > "0006", "model", "").astype(object),
    )
    result = calibrate(model, write_data(rows), far=0.1)
    assert (result["split"], result["people"]) == ("cross-validation", 6)
    with pytest.raises(UserError, match="at least half of the 180 images that `adapt` used"):
        calibrate(model, write_data(rows[names <= "0006"], "part.csv"), far=0.1)


def test_identities_of_the_base_model_stay_excluded(
    base_model, synthetic_dataset, adapted_rows, write_data, tmp_path
):
    training_rows = read_data(synthetic_dataset).train
    names = "trained " + training_rows.identities
    training_rows = replace(training_rows, identities=names, tracks=names)
    table = write_data(ImageTable.concat_rows([training_rows, adapted_rows]))
    adapt(base_model, table, tmp_path / "model")
    assert calibrate(tmp_path / "model", table, far=0.1)["people"] == 30


def test_mostly_unseen_data_needs_no_cross_validation(model, site_rows, write_data):
    result = calibrate(model, write_data(site_rows), far=0.1)
    assert (result["split"], result["people"]) == ("test", 30)


def test_model_with_one_merged_record_is_rejected_with_advice(adapted_model, adapted_table):
    model = load_model(adapted_model)
    model.provenance = model.provenance.merge_adaptation()  # as format 3 stored it
    with pytest.raises(UserError, match=r"fitted on 30 .* `adapt` again on the original model"):
        calibrate(model, adapted_table)


def test_new_projection_replaces_the_record_of_the_old_one(
    adapted_model, adapted_table, site_rows, write_data, tmp_path
):
    adapt(adapted_model, write_data(site_rows[site_rows.identities > "0030"]), tmp_path / "model")
    assert evaluate(tmp_path / "model", adapted_table)["identities"] == 30


def test_descendants_cannot_drop_the_adaptation(model):
    inherited = model.provenance.get_inheritable().drop_adaptation()
    assert set(model.provenance.adaptation) < set(inherited.training)


def test_projection_inside_an_imported_graph_cannot_be_dropped(model, base_model, tmp_path):
    # Like an import of an adapted export, this model has no separate projection.
    stored = StoredModel.from_directory(base_model)
    save_model(tmp_path / "model", stored.load_embedder(), stored.load_weights(), model.provenance)
    provenance = load_model(tmp_path / "model").provenance.drop_adaptation()
    assert set(model.provenance.adaptation) < set(provenance.training)
