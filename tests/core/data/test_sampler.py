"""Batch composition and augmentation parameters."""

import numpy as np
import pytest

from greyreid.core.config.schema import AugmentConfig, BatchConfig
from greyreid.core.data.sampler import PKSampler, assign_default_labels, sample_augmentation
from greyreid.core.data.table import ImageTable
from greyreid.kernels.transform import GAIN_STEP


def test_pk_batches_depend_only_on_seed_and_step():
    identities = np.repeat(np.arange(12), np.arange(1, 13))
    table = ImageTable.from_columns(identities.astype(str), identities=identities.astype(str))
    sampler, same_seed_sampler, other_seed_sampler = (
        PKSampler(table, BatchConfig(identities=4, instances=3), seed) for seed in (0, 0, 1)
    )
    batches = [sampler(step) for step in range(12)]
    assert np.array_equal(same_seed_sampler(7), batches[7])
    assert not np.array_equal(other_seed_sampler(7), batches[7])
    for rows in batches:
        assert len(set(identities[rows[:, 0]])) == 4
        for instance_rows in rows:
            assert len(set(identities[instance_rows])) == 1
            assert len(set(instance_rows)) == min(3, identities[instance_rows[0]] + 1)
    assert len(np.unique(batches)) == len(table)


@pytest.mark.parametrize(("column", "camera"), [("cameras", ""), ("tracks", ""), ("tracks", "one")])
@pytest.mark.parametrize("instances", [2, 4])
def test_instances_come_from_different_cameras_or_tracks(column, camera, instances):
    group_sizes = [[3, 3, 3, 3], [2, 2, 1, 2, 2], [1, 1, 1, 1, 1, 1], [9, 1], [1]]
    identities = np.repeat(list("abcde"), list(map(sum, group_sizes)))
    groups = np.concatenate([np.repeat(range(len(s)), s) for s in group_sizes]).astype(str)
    columns = {"cameras": [camera] * len(groups), column: groups}
    table = ImageTable.from_columns(identities, identities=identities, **columns)
    batch = BatchConfig(identities=5, instances=instances, across_cameras=True)
    batches = list(map(PKSampler(table, batch, 0), range(6)))
    for instance_rows in np.concatenate(batches):
        (identity,) = set(identities[instance_rows])
        assert len(set(instance_rows)) == (1 if identity == "e" else instances)
        assert identity in "de" or len(set(groups[instance_rows])) == instances
    assert len(np.unique(batches)) == len(table)


def test_rows_without_identity_are_labelled_by_track():
    table = ImageTable.from_columns(
        list("abcdef"), cameras=list("112222"), tracks=[*"7777", "", ""]
    )
    labels = assign_default_labels(table)
    assert labels[0] == labels[1] and labels[2] == labels[3] and len(set(labels)) == 4


def test_data_sets_get_equal_parts_of_a_batch():
    sources = np.repeat(["large", "tiny", "small"], [200, 4, 20])
    table = ImageTable.from_columns(
        sources, identities=(np.arange(224) // 2).astype(str), sources=sources
    )
    sampler = PKSampler(table, BatchConfig(identities=12, instances=2), seed=0)
    for step in range(20):
        assert sorted(sources[sampler(step)[:, 0]]) == ["large"] * 5 + ["small"] * 5 + ["tiny"] * 2
    assert len(np.unique([sampler(step) for step in range(20)])) == 224


def test_erased_boxes_fit_and_have_the_published_areas():
    parameters = sample_augmentation(np.random.default_rng(0), 4000, (384, 128), AugmentConfig())
    flip, _, _, top, bottom, left, right, *_ = parameters.T
    areas = ((bottom - top) * (right - left) / (384 * 128))[bottom > top]
    assert [flip.mean(), len(areas) / 4000] == pytest.approx([0.5, 0.5], abs=0.03)
    assert areas.min() > 0.019 and areas.max() < 0.41
    assert bottom.max() <= 384 and right.max() <= 128


def test_jitter_changes_brightness_more_than_tint():
    config = AugmentConfig(jitter=0.3)
    parameters = sample_augmentation(np.random.default_rng(0), 4000, (64, 32), config)
    gains = 1 + parameters[:, 8:] * GAIN_STEP
    assert [gains.min(), gains.max()] == pytest.approx([0.7 * 0.9, 1.3 * 1.1], abs=0.01)
    assert (gains.max(1) / gains.min(1)).max() == pytest.approx(1.1 / 0.9, abs=0.01)
