"""No identity that a model was fitted on is scored, or calibrated on, as if it were unseen."""

import csv
import hashlib
import shutil

import pytest
from PIL import Image

from greyreid.cluster import train
from greyreid.core import UserError, calibrate, evaluate
from tests.support import (
    TINY,
    TINY_CTGAN,
    make_train_arguments,
    read_metric,
    write_random_identities,
    write_random_image,
)

ONE_STEP = [*TINY, "train.steps=1", "data.size=[32,16]", "data.decoder=pillow"]
FINETUNE = ONE_STEP[2:]  # the backbone comes from model.init


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    """20 identities, p0 to p19, with no splits."""
    return write_random_identities(tmp_path_factory.mktemp("crops"))


@pytest.fixture(scope="module")
def full_run(crops, tmp_path_factory):
    """A run that trained on every identity of `crops`."""
    run_directory = tmp_path_factory.mktemp("full")
    train("greyreid", crops, run_directory, [*ONE_STEP, "data.test_fraction=0"])
    return run_directory


@pytest.fixture(scope="module")
def holdout_run(crops, tmp_path_factory):
    """A run that held out 4 identities of `crops` for testing."""
    run_directory = tmp_path_factory.mktemp("holdout")
    train("greyreid", crops, run_directory, ONE_STEP)
    return run_directory


def read_identities(run_directory, split):
    with (run_directory / "data.csv").open() as file:
        return {
            row["identity"]
            for row in csv.DictReader(file)
            if ("validation" if row["validation"] else row["split"]) == split
        }


@pytest.mark.parametrize("command", ["eval", "calibrate", "report"])
def test_data_with_no_unseen_identity_is_rejected(crops, full_run, tmp_path, cli, command):
    options = ["--out", tmp_path / "r.html"] if command == "report" else []
    for data in (crops, full_run / "data.csv"):
        message = cli(command, full_run, "--data", data, *options, code=2)
        assert "fitted on 20 identities (p0, p1, p10, …)" in message


def test_model_files_alone_detect_renamed_and_converted_images(crops, full_run, tmp_path):
    for path in crops.glob("*/0.jpg"):  # each renamed identity also gets a new image
        new_path = write_random_image(tmp_path / "data" / f"new {path.parent.name}" / "new.jpg")
        Image.open(path).save(new_path.with_name("old.png"))
    (tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(full_run / "model" / name, tmp_path / "model")
    with pytest.raises(UserError, match="fitted on 20 identities"):
        evaluate(tmp_path / "model", tmp_path / "data")


def test_test_split_with_training_identities_is_rejected(crops, full_run, tmp_path):
    shutil.copytree(crops, tmp_path / "train")
    for split in ("query", "gallery"):
        write_random_identities(tmp_path / split, 2, 1)  # new images of p0 and p1
    with pytest.raises(UserError, match=r"fitted on 2 identities \(p0, p1\) in the test split"):
        evaluate(full_run, tmp_path)


def test_embeddings_of_training_identities_are_rejected(crops, full_run, tmp_path, cli):
    cli("embed", full_run, crops, "--out", file := tmp_path / "g.npz")
    assert "fitted on 20 identities" in cli("eval", "--query", file, "--gallery", file, code=2)


def test_images_dropped_by_max_per_track_count_as_seen(tmp_path):
    for identity in range(6):
        for index in range(4):
            write_random_image(tmp_path / "data" / f"p{identity}" / "t" / f"{index}.jpg")
    overrides = [*ONE_STEP, "data.test_fraction=0", "data.max_per_track=2"]
    train("greyreid", tmp_path / "data", tmp_path / "run", overrides)
    for path in tmp_path.glob("data/*/t/[12].jpg"):
        (directory := tmp_path / "dropped" / path.parts[-3]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    with pytest.raises(UserError, match="fitted on 6 identities"):
        evaluate(tmp_path / "run", tmp_path / "dropped")


def test_finetuning_holds_out_only_identities_unseen_by_init(crops, holdout_run, tmp_path):
    overrides = [f"model.init={holdout_run}", "data.split_seed=5", "data.test_fraction=0.1"]
    train("finetune", crops, tmp_path, [*FINETUNE, *overrides])
    held_out = read_identities(tmp_path, "validation") | read_identities(tmp_path, "query")
    assert held_out == read_identities(holdout_run, "query")
    assert len(read_metric(tmp_path, "val/mAP")) == 1


def test_finetuning_with_no_unseen_identity_is_not_scored(crops, full_run, tmp_path, caplog):
    caplog.set_level("INFO", "greyreid")
    assert train("finetune", crops, tmp_path, [*FINETUNE, f"model.init={full_run}"]) is None
    assert "unseen identities for the validation split" in caplog.text


def test_finetuned_model_inherits_provenance(crops, full_run, tmp_path):
    other_data = write_random_identities(tmp_path / "other")
    train("finetune", other_data, tmp_path / "run", [*FINETUNE, f"model.init={full_run}"])
    with pytest.raises(UserError, match="fitted on 20 identities"):
        evaluate(tmp_path / "run", crops)


def test_explicit_test_split_seen_by_init_is_not_scored(synthetic_dataset, tmp_path, caplog):
    caplog.set_level("INFO", "greyreid")
    init = tmp_path / "init"
    train(
        "greyreid",
        synthetic_dataset / "bounding_box_test",
        init,
        [*ONE_STEP, "data.test_fraction=0"],
    )
    assert (
        train("finetune", synthetic_dataset, tmp_path / "run", [*FINETUNE, f"model.init={init}"])
        is None
    )
    assert "8 identities (0009, 0010, 0011, …)" in caplog.text


def test_provenance_passes_through_translator_and_generated_images(
    crops, full_run, synthetic_dataset, tmp_path, cli
):
    generated = tmp_path / "generated"
    train(
        "ctgan", synthetic_dataset, tmp_path / "gan", [*TINY_CTGAN, f"ctgan.reid_model={full_run}"]
    )
    cli(
        "recolor",
        tmp_path / "gan",
        "--data",
        synthetic_dataset / "query",
        "--out",
        generated,
        "--colors",
        2,
    )
    train("greyreid", generated, tmp_path / "run", ONE_STEP)
    # The data of ctgan.reid_model, the data of the translator, and the recoloured images.
    for data in (crops, synthetic_dataset / "bounding_box_train", synthetic_dataset):
        with pytest.raises(UserError, match="fitted on"):
            evaluate(tmp_path / "run", data)


def test_sweep_trial_is_scored_on_test_and_calibrated_on_validation(crops, holdout_run, tmp_path):
    train("greyreid", crops, tmp_path, [*ONE_STEP, "data.use_test=false", "data.val_fraction=0.2"])
    test_count = len(read_identities(holdout_run, "query"))
    assert evaluate(tmp_path, crops)["identities"] == test_count == 4
    validation_count = len(read_identities(tmp_path, "validation"))
    assert calibrate(tmp_path, crops, far=0.2)["people"] == validation_count == 3


def test_ensemble_is_scored_on_identities_unseen_by_all_models(crops, tmp_path):
    runs = [tmp_path / "a", tmp_path / "b"]
    for seed, run_directory in enumerate(runs):
        overrides = [*ONE_STEP, "data.test_fraction=0.5", f"data.split_seed={seed}"]
        train("greyreid", crops, run_directory, overrides)
    unseen = read_identities(runs[0], "query") & read_identities(runs[1], "query")
    assert evaluate(runs, crops)["identities"] == len(unseen) < 10


def test_new_identities_with_reused_names_are_scored(holdout_run, tmp_path):
    assert evaluate(holdout_run, write_random_identities(tmp_path))["identities"] == 20


def test_model_stores_no_hash_of_an_identity_name(holdout_run):
    config = (holdout_run / "model" / "config.json").read_text()
    hashes = (hashlib.blake2b(f"p{n}".encode(), digest_size=8).hexdigest() for n in range(20))
    assert "held_out" not in config and not any(digest in config for digest in hashes)


def test_query_does_not_match_a_copy_of_itself(full_run, tmp_path, cli):
    (tmp_path / "query").mkdir()
    for identity in range(10):
        paths = [
            write_random_image(tmp_path / f"bounding_box_test/{identity:04}_c1s1_{n}.jpg")
            for n in range(3)
        ]
        Image.open(paths[0]).save(tmp_path / "query" / f"{paths[0].stem}.png")
    metrics = evaluate(full_run, tmp_path)
    assert metrics["rank1"] < 0.5
    for split in ("query", "bounding_box_test"):
        cli("embed", full_run, tmp_path / split, "--out", tmp_path / f"{split}.npz")
    stored_metrics = evaluate(tmp_path / "query.npz", tmp_path / "bounding_box_test.npz")
    assert stored_metrics == pytest.approx(metrics)


def test_score_line_states_identity_count_and_rule(
    crops, holdout_run, synthetic_dataset, base_model, cli
):
    def get_score_suffix(model, data):
        return " ".join(cli("eval", model, "--data", data).splitlines()[1].split()[6:])

    assert get_score_suffix(holdout_run, crops) == "4 not across cameras"
    assert get_score_suffix(base_model, synthetic_dataset) == "8 across cameras"
    assert "not across cameras" in cli("table", holdout_run).splitlines()[1]
    line = cli("calibrate", holdout_run, "--data", crops, "--far", 0.1).splitlines()[0]
    assert "interval" in line and "on 4 test " in line and line.endswith(", not across cameras")


def test_error_does_not_advise_removing_the_camera_column(tmp_path, cli):
    for identity in range(8):
        for index in range(2):
            write_random_image(tmp_path / f"{identity:04}_c{identity % 2}_{index}.jpg")
    message = cli("data", "check", tmp_path, code=2)
    assert "more than one camera" in message and "column" not in message


def test_training_split_with_no_positive_pair_is_rejected(tmp_path, cli):
    for identity in range(3):
        for index in range(4):
            write_random_image(tmp_path / "data" / f"frequent{identity}" / f"{index}.jpg")
    write_random_identities(tmp_path / "data", 12, 1)
    message = cli(*make_train_arguments(tmp_path / "data", tmp_path / "run"), code=2)
    assert "0 of the 12 training identities have two different images" in message


def test_data_table_of_a_run_carries_no_provenance(full_run, tmp_path):
    train("greyreid", full_run / "data.csv", tmp_path, [*ONE_STEP, "data.val_fraction=0.2"])
    assert len(read_identities(tmp_path, "validation")) == 4
