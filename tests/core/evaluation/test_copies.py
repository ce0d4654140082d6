"""An identity counts as seen if a model was fitted on a lossy copy of one of its images."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from greyreid.cluster import train
from greyreid.core import Embeddings, UserError, build_gallery, evaluate, load_model
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.readers import read_data
from greyreid.core.data.table import ImageTable
from tests.support import TINY, make_train_arguments


def reencode_rows(rows, directory, size=(64, 128), suffix=".jpg", quality=75):
    paths = [str(directory / f"{Path(path).stem}{suffix}") for path in rows.paths]
    for original, copy in zip(rows.paths, paths, strict=True):
        Image.open(original).resize(size).save(copy, quality=quality)
    return replace(rows, paths=np.array(paths, object))


@pytest.mark.parametrize(
    "options",
    [{"quality": 95}, {"quality": 50}, {"size": (32, 64)}, {"size": (128, 256), "suffix": ".png"}],
    ids=str,
)
def test_copies_of_adaptation_images_are_rejected(
    adapted_model, adapted_rows, write_data, tmp_path, options
):
    with pytest.raises(UserError, match=r"fitted on 30 identities .* of the 30 .* data of `adapt`"):
        evaluate(adapted_model, write_data(reencode_rows(adapted_rows, tmp_path, **options)))


def test_only_unseen_identities_of_a_reencoded_table_count(
    adapted_model, site_rows, write_data, tmp_path
):
    table = write_data(reencode_rows(site_rows, tmp_path))
    assert evaluate(adapted_model, table)["identities"] == 30
    build_gallery(adapted_model, table, tmp_path / "gallery.npz")
    gallery = Embeddings.load(tmp_path / "gallery.npz")
    np.testing.assert_equal(gallery.seen_in_training, gallery.labels.identities <= "0030")


def test_fine_tuning_on_copies_holds_out_no_seen_identity(
    base_model, synthetic_dataset, write_data, tmp_path
):
    rows = ImageTable.concat_rows(read_data(synthetic_dataset).splits.values())
    overrides = [*TINY[2:], "train.steps=1", f"model.init={base_model}", "data.test_fraction=0.9"]
    scores = train(
        "finetune", write_data(reencode_rows(rows, tmp_path)), tmp_path / "run", overrides
    )
    test_identities = read_data(tmp_path / "run" / "data.csv").query.identities
    assert scores["identities"] == 8 and min(test_identities) == "0009"


def test_run_with_a_copy_across_its_splits_resumes_and_does_not_score_it(
    adapted_rows, write_data, tmp_path, cli, stop_after
):
    # The first 15 identities, and copies of the first 10 under other names.
    copies = reencode_rows(adapted_rows[adapted_rows.identities <= "0010"], tmp_path)
    copies = replace(copies, identities="copy " + copies.identities, tracks="c" + copies.tracks)
    table = write_data(
        ImageTable.concat_rows([adapted_rows[adapted_rows.identities <= "0015"], copies])
    )
    command = make_train_arguments(table, run := tmp_path / "run", "data.test_fraction=0.4")
    stop_after(2)
    cli(*command, code=75)
    cli(*command)
    data = read_data(run / "data.csv")
    trained_names = {name[-4:] for name in data.train.identities}
    unseen = {name for name in data.query.identities if name[-4:] not in trained_names}
    assert json.loads((run / "eval.json").read_text())["identities"] == len(unseen) < 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "newer greyreid"),
        ({"adaptation": ""}, "corrupt"),
        ({"format": ""}, "corrupt"),
    ],
)
def test_changed_provenance_is_rejected(adapted_model, change, message):
    with pytest.raises(UserError, match=message):
        Provenance.from_json(load_model(adapted_model).provenance.to_json() | change, Path("file"))
