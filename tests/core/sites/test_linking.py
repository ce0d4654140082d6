"""Linking of synthetic tracks reaches its target precision and respects their times."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import linkage
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.spatial.distance import squareform

from greyreid.core.sites.linkage import run_average_linkage
from greyreid.core.sites.linking import link_tracks
from greyreid.core.sites.metrics import compute_link_metrics
from greyreid.core.sites.similarity import TrackSimilarity
from greyreid.core.sites.tracks import Tracks
from greyreid.core.sites.transit import estimate_transit_evidence
from tests.core.sites.synthetic_site import make_site


def measure_links(site, tracks=None, **options):
    links = link_tracks(site.compute_means(), tracks or site.tracks, **options)
    return compute_link_metrics(links.labels, site.identities) | {"links": links}


def add_transit_times(site):
    """Each identity passes its cameras within a minute, at some time in a day."""
    rng = np.random.default_rng(0)
    starts = rng.uniform(0, 86_400, site.identities.max() + 1)[site.identities]
    starts += rng.uniform(0, 60, len(starts))
    return replace(site.tracks, spans=np.stack([starts, starts + 1], axis=1))


@pytest.mark.parametrize(
    "options",
    [
        {"track_counts": [3] * 100},
        {"track_counts": [3] * 5},
        {"track_counts": [2] * 100, "camera_count": 1},
        {"track_counts": [2] * 100, "camera_count": 2, "shift": 0.35},
        {"track_counts": [2] * 100, "camera_count": 2, "shift": 0.8},
    ],
    ids=["typical", "few tracks", "one camera", "partial second search", "full second search"],
)
def test_shared_neighbour_search_equals_two_searches(options):
    site = make_site(**options)
    features, cameras = site.compute_means(), site.tracks.cameras
    default, cross_camera = TrackSimilarity.build_pair(features, cameras)
    for actual, penalty in [(default, 0.2), (cross_camera, 4)]:
        expected = TrackSimilarity.from_features(features, cameras, same_camera_penalty=penalty)
        # Tied neighbours may be in either order.
        np.testing.assert_array_equal(np.sort(actual.neighbours), np.sort(expected.neighbours))
        np.testing.assert_array_equal(
            np.sort(actual.neighbour_scores), np.sort(expected.neighbour_scores)
        )
        assert actual.statistics == expected.statistics


@pytest.mark.parametrize("bonus_scale", [0, 0.1])
@pytest.mark.parametrize("track_counts", [[3] * 5, [1, 2, 4] * 30, [60, 25, 2, 1]])
def test_dendrogram_equals_dense_average_linkage(track_counts, bonus_scale):
    site = make_site(track_counts)
    similarity = TrackSimilarity.from_features(site.compute_means(), site.tracks.cameras)
    bonus = np.zeros((len(site.identities),) * 2, np.float32)
    bonus[np.arange(len(bonus)), similarity.neighbours[:, 1]] = bonus_scale
    bonus = np.maximum(bonus, bonus.T)
    dense = (similarity.vectors * similarity.signs @ similarity.vectors.T).double().numpy() + bonus
    expected = (2 - linkage(squareform(2 - dense, checks=False), "average")[:, 2]).clip(max=1)
    dendrogram = run_average_linkage(similarity, csr_array(bonus), site.tracks, min_score=0.35)
    np.testing.assert_allclose(dendrogram.scores, expected[expected >= 0.35], atol=1e-4)


@pytest.mark.parametrize("noise", [0.3, 0.6])
@pytest.mark.parametrize("track_counts", [[2] * 8, [1, 2, 3] * 100, [30] * 10, [2] * 99 + [25] * 2])
def test_default_threshold_is_precise_and_finds_most_links(track_counts, noise):
    metrics = measure_links(make_site(track_counts, noise=noise))
    assert metrics["precision"] >= 0.9 and metrics["recall"] >= 0.8


@pytest.mark.parametrize("track_count", [12, 120, 1200])
@pytest.mark.parametrize("seed", range(3))
def test_impostors_stay_apart(track_count, seed):
    links = measure_links(make_site([1] * track_count, seed, shift=0.5, pose=0.5))["links"]
    assert len(set(links.labels)) >= 0.97 * track_count


@pytest.mark.parametrize("unmatched_count", [0, 300, 900])
@pytest.mark.parametrize("noise", [0.6, 0.8, 1.0])
def test_precision_holds_however_few_tracks_have_a_match(unmatched_count, noise):
    site = make_site([1] * unmatched_count + [2] * 50, noise=noise)
    metrics = measure_links(site)
    unlinked = compute_link_metrics(np.arange(len(site.identities)), site.identities)
    assert metrics["precision"] >= 0.8 and metrics["idf1"] >= unlinked["idf1"] - 0.01


def test_precision_is_the_same_for_one_day_and_for_two():
    days = [measure_links(make_site([1, 2, 3] * count, noise=0.7)) for count in (50, 100)]
    assert abs(days[0]["precision"] - days[1]["precision"]) < 0.05
    assert min(day["recall"] for day in days) > 0.5


def test_lower_target_links_more_and_each_threshold_reproduces_its_links():
    site, linked_counts = make_site([1, 2, 3] * 100, noise=0.8), []
    for precision in (0.97, 0.9, 0.7):
        links = link_tracks(site.compute_means(), site.tracks, precision=precision)
        repeated = link_tracks(site.compute_means(), site.tracks, links.threshold)
        np.testing.assert_array_equal(repeated.labels, links.labels)
        assert repeated.estimated_precision == links.estimated_precision >= precision
        linked_counts.append(links.is_linked.sum())
    assert linked_counts == sorted(set(linked_counts))


@pytest.mark.parametrize("uniform_count", [5, 20])
def test_identities_in_one_uniform_stay_apart(uniform_count):
    assert measure_links(make_site([3] * 100, noise=0.4, uniform_count=uniform_count))["f1"] > 0.9


def test_transit_times_raise_recall_at_the_same_precision():
    site = make_site([3] * 200, noise=0.9)
    untimed, timed = measure_links(site), measure_links(site, add_transit_times(site))
    assert timed["precision"] >= 0.9 and timed["recall"] > untimed["recall"] + 0.3


@pytest.mark.parametrize("case", ["shuffled", "missing", "equal", "lighting"])
def test_times_unrelated_to_identity_give_no_evidence(case):
    site = make_site([3] * 200, noise=0.9)
    spans = add_transit_times(site).spans
    if case == "lighting":  # impostors look alike within each of 6 periods
        site = make_site([1] * 600, uniform_count=6)
        spans = spans / 24 + 14_400 * (site.identities % 6)[:, None]
    elif case == "shuffled":
        spans = np.random.default_rng(0).permutation(spans)
    else:
        spans = np.full_like(spans, np.nan if case == "missing" else 0)
    similarity = TrackSimilarity.from_features(site.compute_means(), site.tracks.cameras)
    tracks = replace(site.tracks, spans=spans)
    evidence = estimate_transit_evidence(similarity.neighbour_scores, similarity.neighbours, tracks)
    assert evidence.nnz == 0


@pytest.mark.parametrize("seed", range(4))
def test_linked_tracks_never_overlap_in_one_camera(seed):
    site = make_site([12] * 10, seed, camera_count=2)
    starts = np.random.default_rng(seed).uniform(0, 100, len(site.identities))
    tracks = replace(site.tracks, spans=np.stack([starts, starts + 8], axis=1))
    labels = link_tracks(site.compute_means(), tracks, threshold=-1).labels
    pairs = [(a, b) for a, b in combinations(range(len(labels)), 2) if labels[a] == labels[b]]
    gaps = [abs(starts[a] - starts[b]) for a, b in pairs if tracks.cameras[a] == tracks.cameras[b]]
    assert min(gaps) > 8


@pytest.mark.parametrize(
    ("cameras", "second_span", "identity_count"),
    [([0, 0], [4, 9], 2), ([0, 0], [5, 5], 2), ([0, 0], [6, 9], 1), ([0, 1], [4, 9], 1)],
)
def test_identity_may_return_or_be_in_two_cameras(cameras, second_span, identity_count):
    tracks = Tracks(np.array(cameras), np.array([[0.0, 5], second_span]))
    links = link_tracks(torch.eye(4)[[0, 0]], tracks, threshold=0.5)
    assert len(set(links.labels)) == identity_count


@pytest.mark.parametrize("count", [1, 2, 40])
def test_linking_terminates_on_identical_tracks(count):
    tracks = Tracks(np.arange(count) % 3, np.full((count, 2), np.nan))
    links = link_tracks(torch.eye(4)[[0] * count], tracks)
    assert len(links.labels) == count and np.isfinite(links.threshold)


def test_link_metrics_equal_a_worked_example():
    metrics = compute_link_metrics(np.array([0, 0, 0, 1, 2]), np.array([0, 0, 1, 1, 2]))
    assert metrics == pytest.approx({"precision": 1 / 3, "recall": 1 / 2, "f1": 0.4, "idf1": 0.8})


@pytest.mark.parametrize("seed", range(5))
def test_idf1_equals_the_dense_assignment(seed):
    predicted, expected = np.random.default_rng(seed).integers([[12], [7]], size=(2, 40))
    overlaps = np.zeros((12, 7))
    np.add.at(overlaps, (predicted, expected), 1)
    best = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
    assert compute_link_metrics(predicted, expected)["idf1"] == best / 40
