"""A fitted projection improves retrieval at a shifted site, and is harmless elsewhere."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from greyreid.core.sites import features, fitting, similarity
from greyreid.core.sites.linking import link_tracks
from greyreid.core.sites.pairing import find_likely_pairs
from greyreid.core.sites.similarity import TrackSimilarity
from tests.core.sites.synthetic_site import make_site


def measure_map_gain(train_site, test_site):
    projection = fitting.fit_projection(train_site.features, train_site.tracks).projection
    return test_site.compute_map(projection) - test_site.compute_map()


@pytest.mark.parametrize(("shift", "pose"), [(1.5, 0), (1, 1)])
def test_projection_improves_map_of_unseen_identities(shift, pose):
    train_site, test_site = (make_site([3] * 150, seed, shift=shift, pose=pose) for seed in (0, 1))
    assert measure_map_gain(train_site, test_site) > 0.05


@pytest.mark.parametrize(
    ("track_counts", "camera_count", "track_length"),
    [
        ([1, 1], 4, 1),
        ([2] * 5, 4, 3),
        ([1] * 200, 1, 3),
        ([2] * 100, 50, 3),
        ([1] * 300, 4, 3),
        ([1] * 270 + [2] * 15, 4, 1),
    ],
    ids=["two images", "few tracks", "one camera", "50 cameras", "no matches", "few matches"],
)
def test_projection_is_harmless_without_domain_shift(track_counts, camera_count, track_length):
    train_site = make_site(track_counts, 0, camera_count, noise=0.9, track_length=track_length)
    assert measure_map_gain(train_site, make_site([3] * 300, 1, noise=0.9)) > -0.01


def test_projection_is_harmless_if_pairs_follow_pose():
    assert measure_map_gain(*(make_site([3] * 150, seed, pose=1.2) for seed in (0, 1))) > -0.01


def test_high_dimensional_features_are_projected_along_principal_axes(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_AXES", 16)
    train_site, test_site = (make_site([3] * 150, seed, shift=1.5) for seed in (0, 1))
    axes = fitting.fit_projection(train_site.features, train_site.tracks).projection.axes
    torch.testing.assert_close(axes @ axes.T, torch.eye(16), atol=1e-4, rtol=0)
    assert measure_map_gain(train_site, test_site) > 0.05


def test_cross_fitting_does_not_confirm_wrong_pairs():
    site = make_site([1] * 120, shift=1.5)
    fitter = fitting._ProjectionFitter(site.features, site.tracks)
    initial = F.normalize(fitter.means)
    _, cross_camera = TrackSimilarity.build_pair(initial, site.tracks.cameras)
    pairs = find_likely_pairs(cross_camera, site.tracks, threshold=-1)
    in_sample = F.normalize(fitter.means @ fitter.fit_matrix(pairs))
    initial_score, in_sample_score, cross_fitted_score = (
        pairs.multiply((x @ x.T).numpy()).sum() / pairs.sum()
        for x in (initial, in_sample, fitter.project_folds(pairs))
    )
    assert cross_fitted_score <= initial_score < in_sample_score - 0.04


@pytest.mark.parametrize("seed", range(3))
def test_adapted_impostors_stay_apart(seed):
    site = make_site([1] * 300, seed, shift=1, pose=0.5)
    links = link_tracks(fitting.project_out_of_sample(site.features, site.tracks), site.tracks)
    assert len(set(links.labels)) >= 0.97 * 300


def test_chunked_embedding_gives_the_same_track_features(monkeypatch):
    monkeypatch.setattr(features, "_CHUNK_SIZE", 4)
    site = make_site([2] * 5)
    actual = features.TrackFeatures.from_paths(
        lambda indices: site.image_features[indices].numpy(),
        np.arange(30),
        site.track_indices.numpy(),
    )
    torch.testing.assert_close(vars(actual), vars(site.features))


def test_residual_sample_covers_every_position_in_a_track(monkeypatch):
    monkeypatch.setattr(features, "_MAX_RESIDUALS", 400)  # a stride would equal the track length
    image_indices = np.arange(1600)
    one_hot_positions = np.eye(4, dtype=np.float32)[image_indices % 4]
    residuals = features.TrackFeatures.from_paths(
        one_hot_positions.__getitem__, image_indices, image_indices // 4
    ).residuals
    position_counts = residuals.argmax(1).bincount(minlength=4)
    assert position_counts.sum() == 400 and position_counts.min() > 70


def test_each_round_searches_for_neighbours_once(monkeypatch):
    search = Mock(wraps=similarity._search_neighbours)
    monkeypatch.setattr(similarity, "_search_neighbours", search)
    site = make_site([3] * 100, shift=1)
    fitting.fit_projection(site.features, site.tracks)
    assert search.call_count == fitting._ROUND_COUNT


def test_intraclass_correlation_is_the_fraction_of_variance_between_tracks():
    # Tracks vary by 1 + 0.5² per dimension, and their images by a further 0.5².
    correlation = make_site([1] * 400, noise=0.5).features.intraclass_correlation
    assert correlation == pytest.approx(1.25 / 1.5, abs=0.01)
