"""Self-training: pseudo-labels from linking, and the classifier over them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from greyreid.cluster import train
from greyreid.cluster.runs.checkpoints import load_checkpoint
from greyreid.core import UserError, load_model
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.readers import read_data
from greyreid.core.data.splits import Partition, join_sources
from greyreid.core.data.table import DataSet, ImageTable
from greyreid.core.methods.self_train.classifier import PseudoIdentities, TrackClassifier
from greyreid.core.methods.self_train.method import SelfTrain
from tests.support import NO_TEST_SPLIT, TINY, TINY_NARROW, TINY_SELF_TRAIN, assert_same_weights

pytestmark = pytest.mark.usefixtures("without_openvino")


def test_negatives_are_pseudo_identities_with_a_common_camera():
    classifier = TrackClassifier(embedding_dim=5, track_count=5, label_smoothing=0.1)
    torch.nn.init.normal_(weight := classifier.weight)
    track_labels, cameras = np.array([0, 1, 0, 2, 3]), np.array([0, 0, 1, 1, 2])
    classifier.pseudo_identities = PseudoIdentities(track_labels, cameras, torch.device("cpu"))
    rows = torch.stack([(weight[0] + weight[2]) / 2, weight[1], weight[3], weight[4]])
    features, class_lists = torch.randn(4, 5), [[0, 1, 2], [1, 0], [2, 0], [3]]
    expected = [
        F.cross_entropy(rows[classes] @ x, torch.tensor(0), label_smoothing=0.1)
        for x, classes in zip(features, class_lists, strict=True)
    ]
    torch.testing.assert_close(classifier(features, torch.arange(4)), torch.stack(expected).mean())


@pytest.mark.parametrize(("source_count", "batch_identities"), [(1, 4), (1, 20), (2, 4)])
def test_round_clusters_each_data_set_by_appearance(
    trained_run, tracks_csv, source_count, batch_identities
):
    source = Partition(read_data(tracks_csv), ImageTable.from_columns(), ImageTable.from_columns())
    rows = join_sources([source] * source_count).data.train
    settings = [
        *TINY_SELF_TRAIN,
        f"model.init={trained_run}",
        f"batch.identities={batch_identities}",
    ]
    method = SelfTrain(load_recipe("self-train", settings), rows, torch.device("cpu"), fresh=True)
    appearances = dict(
        zip(rows.paths, np.unique(rows.identities, return_inverse=True)[1] % 8, strict=True)
    )
    features = np.eye(64, dtype=np.float32)
    method.enter_round(
        method.start_round(0, lambda paths: features[[appearances[p] for p in paths]])
    )
    spec = method.plan(0)
    assert method.round["people"].max() + 1 == 8 * source_count
    assert len(spec.paths) == 2 * batch_identities
    pairs = set(zip(spec.labels["identity"], map(appearances.get, spec.paths), strict=True))
    assert len(pairs) == len(dict(pairs))


def test_model_init_of_another_network_class_is_named(synthetic_dataset, tracks_csv, tmp_path):
    train(
        "color-sensitive",
        synthetic_dataset,
        tmp_path / "color",
        [*TINY, "color.stage=baseline", "train.steps=1", NO_TEST_SPLIT],
    )
    with pytest.raises(UserError, match="its network is stripes"):
        train("self-train", tracks_csv, tmp_path / "run", [f"model.init={tmp_path / 'color'}"])


def test_reused_track_numbers_are_renamed_except_in_a_run_table(tmp_path):
    times = ["0", "1", "90000", "90001"]
    rows = ImageTable.from_columns(
        list("abcd"), cameras=["door"] * 4, tracks=["7"] * 4, times=times
    )
    data = DataSet(tmp_path / "data.csv", "table", rows)
    assert list(SelfTrain.add_labels(None, [data])[0][0].tracks) == ["7", "7", "7 (2)", "7 (2)"]
    (tmp_path / "run.json").touch()
    assert list(SelfTrain.add_labels(None, [data])[0][0].tracks) == ["7"] * 4


@pytest.mark.slow
def test_resume_within_a_round_is_exact(synthetic_dataset, tracks_csv, tmp_path, cli, stop_after):
    train("greyreid-small", synthetic_dataset, initial_run := tmp_path / "initial", TINY_NARROW)
    settings = [*TINY_SELF_TRAIN, f"model.init={initial_run}", "data.test_fraction=0"]
    train("self-train", tracks_csv, tmp_path / "reference", settings)
    command = [
        "train",
        "self-train",
        "--data",
        tracks_csv,
        "--out",
        tmp_path / "resumed",
        *settings,
    ]
    stop_after(1)
    cli(*command, code=75)
    assert len(load_checkpoint(tmp_path / "resumed", 1).round_state["people"]) == 24
    cli(*command)
    assert_same_weights(tmp_path / "reference", tmp_path / "resumed")
    assert load_model(tmp_path / "reference").fingerprint != load_model(initial_run).fingerprint
