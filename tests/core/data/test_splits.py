"""Generated splits are identity-disjoint, complete and reproducible."""

from pathlib import Path

import numpy as np
import pytest

from greyreid.core.config.schema import DataConfig
from greyreid.core.data.ground_truth import GroundTruth
from greyreid.core.data.splits import partition_data
from greyreid.core.data.table import DataSet, ImageTable

IMAGE_COUNT, IDENTITY_COUNT = 400, 30


def generate_data_set(seed, label_counts):
    """Return unsplit data. `label_counts` has the number of distinct values of further columns."""
    rng = np.random.default_rng(seed)
    columns = {
        name: rng.integers(count, size=IMAGE_COUNT).astype(str)
        for name, count in (label_counts | {"identities": IDENTITY_COUNT}).items()
    }
    rows = ImageTable.from_columns([f"{index:03}.jpg" for index in range(IMAGE_COUNT)], **columns)
    return DataSet(Path(), "table", rows, is_presplit=False)


def hash_nothing(paths):
    """Report a read error for each of `paths`, which do not exist, without starting workers."""
    return np.tile(np.array(["", "missing"], object), (len(paths), 1))


@pytest.mark.parametrize(
    "label_counts", [{}, {"cameras": 3}, {"tracks": 2}, {"cameras": 1, "tracks": 4}]
)
@pytest.mark.parametrize("seed", range(3))
def test_splits_are_identity_disjoint_complete_and_seeded(seed, label_counts):
    data = generate_data_set(seed, label_counts)
    config = DataConfig(val_fraction=0.25, split_seed=seed)
    result, repeated = (partition_data(data, config, None, hash_nothing) for _ in range(2))
    splits = result.data.train, result.validation, result.data.gallery
    identity_sets = [set(split.identities) for split in splits]
    assert list(map(len, identity_sets)) == [18, 6, 6]
    assert len(set.union(*identity_sets)) == IDENTITY_COUNT
    assert sorted(result.all_images.paths) == list(data.train.paths)
    assert GroundTruth(result.data.query, result.data.gallery).count_true_matches().all()
    assert list(result.all_images.paths) == list(repeated.all_images.paths)


def test_max_per_track_selects_evenly_spaced_images():
    rows = ImageTable.from_columns(
        list(map(str, range(12))), identities=["a"] * 12, tracks=["1"] * 9 + ["2"] * 3
    )
    train = partition_data(DataSet(Path(), "table", rows), DataConfig(max_per_track=3)).data.train
    assert list(train.paths) == ["0", "4", "8", "9", "10", "11"]
