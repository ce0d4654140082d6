"""Retrieval metrics equal those of reference implementations."""

import json

import numpy as np
import pytest
import torch

from greyreid.core import Embeddings, evaluate
from greyreid.core.retrieval import rerank
from tests.support import ROOT

ORACLE = ROOT / "tests" / "fixtures" / "oracle"


def normalize_rows(features):
    return features / np.linalg.norm(features.astype(float), axis=1, keepdims=True)


def compute_naive_metrics(query, gallery, exclusion_column):
    """Sort each query's gallery, without the matches that share its `exclusion_column`."""
    query_metrics = []
    query_keys, gallery_keys = (
        list(zip(labels.identities, getattr(labels, exclusion_column), strict=True))
        for labels in (query.labels, gallery.labels)
    )
    similarities = normalize_rows(query.features) @ normalize_rows(gallery.features).T
    for query_key, cosines in zip(query_keys, similarities, strict=True):
        ranking = sorted(
            (-round(cosine, 9), key[0] == query_key[0])
            for cosine, key in zip(cosines, gallery_keys, strict=True)
            if key[0] != "-1" and key != query_key
        )
        ranks = [rank for rank, (_, is_match) in enumerate(ranking, 1) if is_match]
        if ranks:
            precisions = [n / rank for n, rank in enumerate(ranks, 1)]
            previous = [n / (rank - 1) if rank > 1 else 1 for n, rank in enumerate(ranks)]
            ap, trapezoid_ap = np.mean(precisions), np.mean(precisions + previous)
            query_metrics.append([ap, trapezoid_ap, ranks[0] <= 1, ranks[0] <= 5, precisions[-1]])
    names = ["mAP", "mAP_trapezoid", "rank1", "rank5", "mINP"]
    metrics = dict(zip(names, np.mean(query_metrics, 0), strict=True))
    return metrics | {"skipped_queries": len(query) - len(query_metrics)}


def rerank_densely(query, gallery, k1=20, k2=6, weight=0.3):
    """Return the k-reciprocal distances [Q, G] of Zhong et al. 2017."""
    features = normalize_rows(np.concatenate([query, gallery]))
    distance = 1 - features @ features.T
    distance /= distance.max(1, keepdims=True)
    order = distance.argsort(1)

    def find_reciprocal(i, k):
        return {j for j in order[i, : k + 1] if i in order[j, : k + 1]}

    vectors = np.zeros_like(distance)
    for i in range(len(features)):
        reciprocal = find_reciprocal(i, k1)
        candidates = [find_reciprocal(j, k1 // 2) for j in reciprocal]
        expansions = [c for c in candidates if len(c & reciprocal) > 2 / 3 * len(c)]
        members = list(reciprocal.union(*expansions))
        vectors[i, members] = np.exp(-distance[i, members]) / np.exp(-distance[i, members]).sum()
    a, b = np.split(vectors[order[:, :k2]].mean(1), [len(query)])
    jaccard = 1 - np.minimum(a[:, None], b).sum(2) / np.maximum(a[:, None], b).sum(2)
    return (1 - weight) * jaccard + weight * distance[: len(query), len(query) :]


@pytest.mark.parametrize(("mode", "flags"), [("plain", []), ("rerank", ["--rerank"])])
def test_metrics_equal_fast_reid_and_torchreid(cli, mode, flags):
    files = ["--query", ORACLE / "query.npz", "--gallery", ORACLE / "gallery.npz"]
    metrics = cli("eval", *files, "--json", *flags)
    expected = json.loads((ORACLE / "expected.json").read_text())[mode]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("column", "rule"), [("cameras", "camera"), ("tracks", "track"), ("paths", "file")]
)
@pytest.mark.parametrize("seed", range(8))
def test_metrics_equal_a_naive_ranking_with_ties(small_blocks, seed, column, rule):
    rng = np.random.default_rng(seed)
    pool = rng.normal(size=(rng.choice([3, 20, 500]), 16))  # few distinct rows cause many ties

    def sample_embeddings(count):
        labels = {"identities": rng.integers(-1, 12, count), column: rng.integers(3, size=count)}
        return Embeddings.of(
            rng.choice(pool, count) * rng.choice([0.5, 1, 4], (count, 1)), **labels
        )

    query, gallery = sample_embeddings(30), sample_embeddings(rng.integers(20, 90))
    metrics, expected = evaluate(query, gallery), compute_naive_metrics(query, gallery, column)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert metrics["rule"] == rule


@pytest.mark.parametrize("counts", [(2, 3), (9, 10), (30, 140)])
def test_reranking_equals_the_dense_definition(small_blocks, counts):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(12, 24))
    query, gallery = (
        (rng.choice(centres, n) + rng.normal(size=(n, 24))).astype(np.float32) for n in counts
    )
    blocks = rerank.iter_reranked_blocks(torch.from_numpy(query), torch.from_numpy(gallery))
    actual = 1 - torch.cat([block.clone() for _, block in blocks]).numpy()
    np.testing.assert_allclose(actual, rerank_densely(query, gallery), atol=1e-5)


def test_query_expansion_averages_with_neighbours():
    query, gallery = torch.tensor([[2.0, 0]]), torch.tensor([[0, 5.0], [3, 4], [-1, 0]])
    torch.testing.assert_close(rerank.expand_queries(query, gallery, 2), torch.tensor([[1.6, 1.8]]))
    assert evaluate(ORACLE / "query.npz", ORACLE / "gallery.npz", expand=2)["queries"] == 195


@pytest.mark.parametrize("options", [{"rerank": True}, {"expand": 3}])
def test_junk_is_not_used_as_a_neighbour(options):
    rng = np.random.default_rng(0)
    query, gallery = (
        Embeddings.of(rng.normal(size=(n, 8)), identities=np.arange(n) % 6 - 1, cameras=[n] * n)
        for n in (12, 60)
    )
    without_junk = gallery.select_rows(gallery.labels.identities != "-1")
    assert evaluate(query, gallery, **options) == evaluate(query, without_junk, **options)


@pytest.mark.parametrize("options", [{}, {"rerank": True}, {"expand": 3}])
def test_constant_features_have_low_map(options):
    query, gallery = (
        Embeddings.of(
            np.full((50 * n, 64), 0.3), identities=np.arange(50).repeat(n), cameras=[n] * 50 * n
        )
        for n in (1, 4)
    )
    assert evaluate(query, gallery, **options)["mAP"] < 0.04


def test_set_evaluated_against_itself_excludes_self_matches():
    features = np.random.default_rng(0).normal(size=(60, 16))
    embeddings = Embeddings.of(features, identities=np.arange(60) // 2)
    assert evaluate(embeddings, embeddings)["rank1"] < 0.2


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
@pytest.mark.parametrize("use_rerank", [False, True])
def test_zero_or_non_finite_features_are_rejected(value, use_rerank):
    query, gallery = (Embeddings.load(ORACLE / f"{name}.npz") for name in ("query", "gallery"))
    gallery.features[5] = value
    with pytest.raises(ValueError, match="gallery features are zero, NaN or infinite"):
        evaluate(query, gallery, rerank=use_rerank)


def test_npz_files_of_other_tools_are_scored_or_rejected(tmp_path, cli):
    np.savez(tmp_path / "q.npz", features=np.eye(2, dtype=np.float16), identities=["0007", "0008"])
    np.savez(tmp_path / "g.npz", features=np.eye(2), identities=[7.0, 8.0])
    np.savez(tmp_path / "pickled.npz", features=np.eye(2), identities=np.array([7, "a"], object))
    np.savez(tmp_path / "unlabelled.npz", features=np.eye(2))
    (tmp_path / "text.npz").write_text("not an archive")
    command = ["eval", "--query", tmp_path / "q.npz", "--gallery"]
    assert cli(*command, tmp_path / "g.npz", "--json")["mAP"] == 1
    messages = {"pickled": "dtype=str", "unlabelled": "no identities", "text": "cannot read"}
    for name, message in messages.items():
        assert message in cli(*command, tmp_path / f"{name}.npz", code=2)
