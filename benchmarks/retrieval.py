"""Evaluation against fast-reid's Cython evaluator, and re-ranking against torchreid's."""

import resource
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from benchmarks.timing import (
    GREYREID,
    ON_GPU,
    PeakMemory,
    Result,
    build_result,
    compare_implementations,
    measure_seconds,
    run_in_subprocess,
    summarize_samples,
)
from greyreid.core import Embeddings, evaluate

Shape = tuple[int, int, int]  # query count, gallery size, embedding dimension

_SMALL, _ODD, _MARKET = (200, 1000, 256), (1013, 5333, 777), (3368, 15_913, 1280)
_MSMT, _MARKET_WITH_DISTRACTORS = (11_659, 82_161, 1280), (3368, 515_913, 1280)
_QUERIES_PER_IDENTITY, _MAX_IMAGES_PER_IDENTITY = 4, 25


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    if quick:
        shapes = [_SMALL]
    elif ON_GPU:
        shapes = [_MARKET]
    else:
        shapes = [_SMALL, _ODD, _MARKET]
    for shape in shapes:
        for rerank in (False, True):
            yield run_in_subprocess(_benchmark_with_baseline, shape, rerank)
    if not quick:
        for shape, rerank in [(_MSMT, False), (_MSMT, True), (_MARKET_WITH_DISTRACTORS, False)]:
            yield run_in_subprocess(_benchmark_without_baseline, shape, rerank)


def _generate_embeddings(shape: Shape) -> list[Embeddings]:
    """Return a query set and a gallery of Gaussian clusters. The gallery ends in distractors."""
    query_count, gallery_size, dim = shape
    rng, identity_count = np.random.default_rng(0), query_count // _QUERIES_PER_IDENTITY
    max_labelled_count = _MAX_IMAGES_PER_IDENTITY * identity_count
    centres = rng.standard_normal((identity_count, dim), np.float32) * (6 / dim) ** 0.5 * 1.2
    centres = centres * (dim / 256) ** 0.25
    embeddings = []
    for row_count in (query_count, gallery_size):
        features = rng.standard_normal((row_count, dim), np.float32)
        rows = np.arange(row_count)
        identities = np.where(rows < max_labelled_count, rows % identity_count, identity_count)
        for start in range(0, min(row_count, max_labelled_count), identity_count):
            chunk = features[start : start + identity_count]
            chunk += 2 * centres[: len(chunk)]
        cameras = rng.integers(6, size=row_count)
        embeddings.append(Embeddings.of(features, identities=identities, cameras=cameras))
    return embeddings


def _benchmark_with_baseline(shape: Shape, rerank: bool) -> Result:
    if not (find_spec("fastreid") and find_spec("torchreid")):
        return _benchmark_without_baseline(shape, rerank)
    query, gallery = _generate_embeddings(shape)
    labels = [
        getattr(embeddings.labels, column).astype(np.int64)
        for column in ("identities", "cameras")
        for embeddings in (query, gallery)
    ]
    evaluator, reranking = peers.load_fastreid_evaluator(), peers.load_torchreid_reranking()

    def compute_baseline_map() -> float:
        query_features, gallery_features = (
            torch.nn.functional.normalize(torch.from_numpy(embeddings.features))
            for embeddings in (query, gallery)
        )
        if rerank:
            distances = reranking(
                torch.cdist(query_features, gallery_features).numpy(),
                torch.cdist(query_features, query_features).numpy(),
                torch.cdist(gallery_features, gallery_features).numpy(),
            )
        else:
            distances = (1 - query_features @ gallery_features.T).numpy()
        return float(np.mean(evaluator(distances, *labels, 50)[1]))

    evaluate(*_generate_embeddings(_SMALL), rerank=rerank)  # Keeps lazy imports out of the timing.
    implementations = {
        GREYREID: lambda: evaluate(query, gallery, rerank=rerank)["mAP"],
        "torchreid" if rerank else "fast-reid": compute_baseline_map,
    }
    rounds = 3 if rerank else 5
    if rerank and shape == _MARKET:
        rounds = 0 if ON_GPU else 1
    return compare_implementations(
        _format_case(shape, rerank),
        implementations,
        lambda actual, expected: abs(actual - expected) < 1e-4,
        rounds,
        _count_flops(shape, rerank),
    )


def _benchmark_without_baseline(shape: Shape, rerank: bool) -> Result:
    """For sizes too large for the baselines. `process_bytes` includes features and libraries."""
    query, gallery = _generate_embeddings(shape)
    with PeakMemory() as memory:
        duration = measure_seconds(lambda: evaluate(query, gallery, rerank=rerank))
    process_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return build_result(
        _format_case(shape, rerank),
        {GREYREID: summarize_samples([duration]) | {"peak_bytes": memory.bytes}},
        _count_flops(shape, rerank),
        process_bytes=process_bytes,
        feature_bytes=query.features.nbytes + gallery.features.nbytes,
    )


def _count_flops(shape: Shape, rerank: bool) -> int:
    query_count, gallery_size, dim = shape
    flops = 2 * query_count * gallery_size * dim
    if rerank:
        flops += (query_count + gallery_size) ** 2 * dim
    return flops


def _format_case(shape: Shape, rerank: bool) -> str:
    dimensions = " × ".join(f"{size:,}" for size in shape)
    return f"{'re-ranking' if rerank else 'scoring'}, {dimensions}"
