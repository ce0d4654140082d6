"""The stated false-accept rate is that of real searches, or the request is rejected."""

from itertools import combinations

import numpy as np
import pytest

from greyreid.core import Embeddings, UserError
from greyreid.core.evaluation.open_set import calibrate_search
from greyreid.core.gallery.vectors import l2_normalize_rows
from tests.support import write_random_identities


def make_embeddings(identity_count, seed=0):
    """Two tracks of two images each. Some identities resemble many others."""
    rng, rows = np.random.default_rng(seed), np.arange(4 * identity_count)
    centres = rng.standard_normal((identity_count, 16)) + 2 * rng.random((identity_count, 1))
    features = l2_normalize_rows(centres[rows // 4] + 0.3 * rng.standard_normal((len(rows), 16)))
    return Embeddings.of(features, identities=rows // 4, cameras=rows // 2 % 2, tracks=rows // 2)


def get_features(images, by):
    tracks = l2_normalize_rows(images.features.reshape(-1, 2, images.embedding_dim).sum(1))
    return tracks if by == "track" else images.features


@pytest.mark.parametrize(("by", "rows_per_identity"), [("track", 2), ("image", 4)])
def test_far_is_the_mean_over_every_possible_gallery(by, rows_per_identity):
    images, gallery_size = make_embeddings(8), 3 * rows_per_identity
    result = calibrate_search(images, gallery_size, by, far=0.3)
    for rates, query_type in [(result, "image"), (result["track_queries"], "track")]:
        similarities = get_features(images, query_type) @ get_features(images, by).T
        best = similarities.reshape(8, -1, 8, rows_per_identity).max(3)
        is_accepted = [
            best[impostor][:, list(gallery)].max(1) >= rates["threshold"]
            for impostor in range(8)
            for gallery in combinations(set(range(8)) - {impostor}, 3)
        ]
        assert 0.2 < rates["far"] == pytest.approx(np.mean(is_accepted)) and rates["far"] <= 0.3


@pytest.mark.parametrize("enrolled_count", [20, 200])
def test_far_interval_covers_new_identities(enrolled_count):
    is_covered = []
    for seed in range(30):
        rates = calibrate_search(make_embeddings(80, seed), 2 * enrolled_count, "track", far=0.2)
        gallery = get_features(make_embeddings(enrolled_count, 200 + seed), "track")
        best = (make_embeddings(300, 100 + seed).features @ gallery.T).max(1)
        low, high = rates["far_interval"]
        is_covered.append(low <= np.mean(best >= rates["threshold"]) <= high)
    assert np.mean(is_covered) >= 0.75


@pytest.mark.parametrize("options", [[], ["--far", 0.5], ["--threshold", 1], ["--threshold", -1]])
def test_gallery_of_200_is_rejected_with_10_identities(base_model, tmp_path, cli, options):
    data = write_random_identities(tmp_path, 10)
    message = cli("calibrate", base_model, "--data", data, "--gallery-size", 200, *options, code=2)
    assert "cannot be estimated from 10 identities at gallery_size=200; it needs" in message


def test_identity_count_and_rate_in_the_error_are_accepted():
    # 50 enrolled identities need 50 ln(0.05) / ln(0.95) = 2,920 pairs, and 77 give 2,926.
    with pytest.raises(UserError, match=r"needs 77 identities, .* minimum is far=0\.054$"):
        calibrate_search(make_embeddings(76), 100)
    assert 0.04 < calibrate_search(make_embeddings(76), 100, far=0.054)["far"] <= 0.054
    result = calibrate_search(make_embeddings(77), 100)
    assert 0.04 < result["far"] <= 0.05 and 0.04 < result["track_queries"]["far"] <= 0.05
    measured = calibrate_search(make_embeddings(77), 100, threshold=result["threshold"])
    assert measured["far"] == result["far"]


def test_more_images_do_not_replace_identities():
    features = np.random.default_rng(0).normal(size=(2000, 8))
    images = Embeddings.of(features, identities=np.arange(2000) % 10)
    with pytest.raises(UserError, match="it needs 12 identities"):
        calibrate_search(images, 200)


def test_identical_features_are_rejected():
    with pytest.raises(UserError, match="identical features"):
        calibrate_search(Embeddings.of(np.ones((40, 4)), identities=np.arange(40) // 2), 2)
