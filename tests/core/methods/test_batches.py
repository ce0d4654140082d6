"""Batch specifications that hold indices or paths, and the batches that are loaded from them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from greyreid.core.config.loading import load_recipe
from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.data.loading.source import ImageSource
from greyreid.core.data.readers import read_data
from greyreid.core.data.sampler import BatchSpec
from greyreid.core.methods import batches
from greyreid.core.methods.batches import BatchLoader, load_batches
from greyreid.core.methods.greyreid import GreyReID
from greyreid.core.runtime import ranks
from tests.support import TINY


@pytest.fixture
def method(synthetic_dataset):
    settings = ["data.decoder=pillow", "data.early_size=[32,16]", "data.early_share=0.5"]
    config = load_recipe("greyreid", [*TINY, *settings, "model.streams=[rgb]", "model.widths=[8]"])
    return GreyReID(config, read_data(synthetic_dataset).train, torch.device("cpu"), fresh=False)


@pytest.fixture
def caches(monkeypatch):
    """The sources that the loader opens, each replaced by an in-memory cache."""
    opened_sources = []

    class CachedSource(ImageSource):
        def __init__(self, paths, size, device, decoder):
            super().__init__(size, device)
            self.images = torch.from_numpy(np.stack([load_pixels(path, size) for path in paths]))
            self.request_count = 0
            opened_sources.append(self)

        def get_batch(self, indices):
            self.request_count += 1
            return self.images[indices]

    monkeypatch.setattr(batches, "open_image_source", CachedSource)
    return opened_sources


def assert_batch_matches_paths(batch, paths, method):
    """The camera of a Market-1501 file is in its name."""
    expected = np.stack([load_pixels(path, batch.images.shape[1:3]) for path in paths])
    assert np.array_equal(batch.images, expected)
    for path, index in zip(paths, batch.cameras.tolist(), strict=True):
        if path in method.image_table.paths:
            assert f"_c{method.camera_names[index].removeprefix('c')}s" in path
        else:
            assert index == -1


def test_source_is_reused_across_rounds_until_the_size_changes(method, caches):
    loader = BatchLoader(method)
    for steps in (range(1), range(1, 3), range(3, 4)):
        for step, batch in zip(steps, loader.iter_batches(steps), strict=True):
            assert batch.step == step
            assert_batch_matches_paths(batch, method.plan(step).paths, method)
    assert [(c.size, c.request_count) for c in caches] == [((32, 16), 2), ((64, 32), 2)]


def test_images_and_cameras_are_sharded_but_labels_are_global(method, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    (batch,) = load_batches(method, range(1))
    assert (len(batch.images), len(batch.labels["identity"])) == (4, 8)
    assert_batch_matches_paths(batch, ranks.share(method.plan(0).paths), method)


@pytest.mark.parametrize("edit", ["construct", "replace", "assign", "odd steps"])
def test_specification_with_paths_loads_those_paths(synthetic_dataset, method, edit):
    query_path, make_default_spec = str(min(synthetic_dataset.glob("query/*"))), method.plan

    def make_spec(step):
        spec = make_default_spec(step)
        paths = np.array([query_path, *spec.paths[:0:-1]], object)
        if edit == "construct":
            return BatchSpec(paths, spec.augmentation, spec.labels)
        if edit == "assign":
            spec.paths[:] = paths
        elif edit == "replace" or step % 2:
            return replace(spec, paths=paths)
        return spec

    method.plan = make_spec
    for step, batch in zip(range(4), load_batches(method, range(4)), strict=True):
        assert_batch_matches_paths(batch, make_spec(step).paths, method)


def test_indices_reach_extra_images_and_survive_relabelling(synthetic_dataset, method, caches):
    method.extra_images["options.extra"] = read_data(synthetic_dataset).query
    indices, augmentation = np.array([len(method.train) + 1, 0]), np.zeros((2, 11), np.int32)
    spec = replace(BatchSpec.from_indices(method.image_table, indices, augmentation, {}), labels={})
    method.plan = lambda step: spec
    (batch,) = load_batches(method, range(1))
    assert "/query/" in spec.paths[0] and caches[0].request_count == 1
    assert_batch_matches_paths(batch, spec.paths, method)
    assert spec.get_indices(method.train) is None
