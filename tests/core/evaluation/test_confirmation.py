"""Model-labelled identities are trained on, and are scored only once a user confirms them."""

from dataclasses import replace

import numpy as np
import pytest

from greyreid.cluster import train
from greyreid.core import UserError, build_gallery, calibrate, evaluate
from greyreid.core.data.readers import read_data
from greyreid.core.data.readers.csv_files import write_table
from tests.support import TINY

ADVICE = "change `labelled_by` from `model` to your name"


def mark_model_labelled(rows, mask=True):
    labellers = np.where(np.broadcast_to(mask, len(rows)), "model", "Ana").astype(object)
    return replace(rows, labelled_by=labellers)


@pytest.fixture
def partly_confirmed_rows(adapted_rows):
    """Identities 1 to 10 are confirmed, and 11 in all rows but one."""
    mask = adapted_rows.identities > "0011"
    mask[np.flatnonzero(adapted_rows.identities == "0011")[0]] = True
    return mark_model_labelled(adapted_rows, mask)


@pytest.mark.parametrize("command", ["eval", "calibrate", "report"])
def test_model_labelled_table_is_rejected(
    base_model, adapted_rows, write_data, tmp_path, cli, command
):
    options = ["--out", tmp_path / "report.html"] if command == "report" else []
    table = write_data(mark_model_labelled(adapted_rows))
    message = cli(command, base_model, "--data", table, *options, code=2)
    assert "30 identities" in message and ADVICE in message


def test_model_labelled_embeddings_are_rejected(base_model, adapted_rows, write_data, tmp_path):
    build_gallery(
        base_model, write_data(mark_model_labelled(adapted_rows)), file := tmp_path / "g.npz"
    )
    with pytest.raises(UserError, match=ADVICE):
        evaluate(file, file)


def test_only_fully_confirmed_identities_are_scored(
    base_model, partly_confirmed_rows, adapted_rows, write_data, tmp_path, caplog
):
    caplog.set_level("INFO", "greyreid")
    table = write_data(partly_confirmed_rows)
    confirmed = write_data(adapted_rows[adapted_rows.identities <= "0010"], "confirmed.csv")
    scores = evaluate(base_model, table)
    assert "Only the 10 confirmed identities" in caplog.text
    assert scores == evaluate(base_model, confirmed) and scores["identities"] == 10
    assert calibrate(base_model, table, 0.1) == calibrate(base_model, confirmed, 0.1)
    build_gallery(base_model, table, file := tmp_path / "gallery.npz")
    assert [evaluate(file, file)[key] for key in ("identities", "gallery")] == [10, 60]


def test_training_scores_no_model_labelled_identity(adapted_rows, write_data, tmp_path, caplog):
    caplog.set_level("INFO", "greyreid")
    table, run = write_data(mark_model_labelled(adapted_rows)), tmp_path / "run"
    assert train("greyreid", table, run, [*TINY, "train.steps=1", "data.val_fraction=0.2"]) is None
    assert ADVICE in caplog.text
    assert "mAP" not in (run / "metrics.jsonl").read_text()
    assert read_data(run / "data.csv").train.is_model_labelled.sum() == 180


def test_training_holds_out_confirmed_identities(partly_confirmed_rows, write_data, tmp_path):
    overrides = [*TINY, "train.steps=1", "data.test_fraction=0.5"]
    scores = train("greyreid", write_data(partly_confirmed_rows), tmp_path / "run", overrides)
    test_identities = read_data(tmp_path / "run" / "data.csv").query.identities
    assert (scores["identities"], max(test_identities)) == (10, "0010")


def test_model_labelled_test_split_is_not_scored(base_model, adapted_rows, tmp_path):
    rows, table = adapted_rows, tmp_path / "split.csv"
    test_splits = np.where(np.arange(len(rows)) % 2, "query", "gallery")
    splits = np.where(rows.identities <= "0020", "train", test_splits)
    columns = [rows.paths, rows.identities, rows.cameras, splits, ["model"] * len(rows)]
    header = ["path", "identity", "camera", "split", "labelled_by"]
    write_table(table, header, zip(*columns, strict=True))
    with pytest.raises(UserError, match="10 identities"):
        evaluate(base_model, table)
    assert train("greyreid", table, tmp_path / "run", [*TINY, "train.steps=1"]) is None


def test_sweep_on_model_labelled_identities_is_rejected(adapted_rows, write_data, tmp_path, cli):
    options = ["--data", write_data(mark_model_labelled(adapted_rows)), "--out", tmp_path / "sweep"]
    assert ADVICE in cli("sweep", "greyreid", "--space", "lambda-margin", *options, *TINY, code=2)
