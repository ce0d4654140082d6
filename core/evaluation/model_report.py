"""`write_report`: an HTML report of a model's metrics, rankings and response maps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from greyreid.core.data.ground_truth import EXCLUSION_RULES
from greyreid.core.data.loading.pillow import load_pixels
from greyreid.core.data.loading.source import to_device
from greyreid.core.data.readers import read_data
from greyreid.core.data.table import ImageTable
from greyreid.core.evaluation.camera_pairs import score_camera_pairs
from greyreid.core.evaluation.evaluator import score_embeddings
from greyreid.core.evaluation.leakage import select_unseen_identities
from greyreid.core.evaluation.metrics import RetrievalMetrics
from greyreid.core.evaluation.protocol import TIE_TOLERANCE
from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.inference.model import Model, resolve_model
from greyreid.core.report.pages import HTML_OUTPUT, Tile, write_page
from greyreid.core.report.thumbnails import render_heatmap
from greyreid.core.retrieval.similarity import iter_cosine_blocks
from greyreid.core.runtime.files import StrPath
from greyreid.kernels import make_views

_ALL_BRANCHES = "all branches"
_MAX_CMC_RANK = 20
_RANKING_LENGTH = 10
_EXAMPLE_COUNT = 4
_RESPONSE_MAP_COUNT = 8


@dataclass(frozen=True)
class _BranchResult:
    """The embeddings and metrics of one branch, or of all branches concatenated."""

    query: Embeddings
    gallery: Embeddings
    metrics: RetrievalMetrics

    def rank_gallery(self, query_index: int) -> list[Tile]:
        """Return a query's top results, in the order that the metrics use."""
        queries = slice(query_index, query_index + 1)
        features = self.query.features[queries], self.gallery.features
        ((_, block),) = iter_cosine_blocks(*map(torch.from_numpy, features))
        similarities, sort_keys = block[0].clone(), block[0]
        _, columns, is_match = self.metrics.protocol.find_same_identity_pairs(queries)
        # A true match loses a tie, and an ignored image is removed.
        sort_keys[columns] -= torch.from_numpy(np.where(is_match, TIE_TOLERANCE, np.inf))
        result_count = min(_RANKING_LENGTH, int(sort_keys.isfinite().sum()))
        return [
            Tile(self.gallery.labels.paths[i], f"{similarities[i]:.2f}", is_match=i in columns)
            for i in sort_keys.topk(result_count).indices.tolist()
        ]


def write_report(model: Model | StrPath, data: StrPath, out: StrPath) -> dict[str, Any]:
    """Write a self-contained HTML report on a model's unseen identities.

    It has the metrics of each branch and camera pair, example rankings, and activation maps.

    Args:
        model: A model, or its directory.
        data: A labelled dataset.
        out: The HTML file to write.

    Returns:
        The metrics of all branches concatenated, as from `evaluate`.
    """
    HTML_OUTPUT.validate_target(out)
    model, dataset = resolve_model(model), read_data(data)
    selected = select_unseen_identities(dataset, model.provenance)
    query, gallery = selected.query, selected.gallery
    results = _score_branches(model, query, gallery)
    overall = results[_ALL_BRANCHES]
    rule, camera_pairs = overall.metrics.protocol.rule, {}
    if rule == "camera":
        camera_pairs = score_camera_pairs(overall.query, overall.gallery, model.device)
    write_page(
        out,
        "report.html",
        title=f"Re-identification report: {dataset.root.name}",
        model=model,
        embedding_dim=model.embedding_dim,
        data=dataset.root,
        role=selected.role,
        has_provenance=model.provenance.is_complete,
        cameras=sorted({*query.cameras, *gallery.cameras} - {""}, key=_get_natural_sort_key),
        camera_pairs=camera_pairs,
        rule=EXCLUSION_RULES[rule],
        summaries={name: result.metrics.compute_summary() for name, result in results.items()},
        cmc_curves=[
            [result.metrics.compute_cmc(rank) for rank in range(1, _MAX_CMC_RANK + 1)]
            for result in results.values()
        ],
        typical_examples=_build_examples(results, _select_typical_queries(overall), list(results)),
        grey_effects=_compare_with_rgb_branch(results),
        streams=model.network.palette.streams,
        response_maps=_render_response_maps(model, query),
    )
    return overall.metrics.compute_summary()


def _score_branches(
    model: Model, query: ImageTable, gallery: ImageTable
) -> dict[str, _BranchResult]:
    query_features, gallery_features = model.embed(query.paths), model.embed(gallery.paths)
    slices = {_ALL_BRANCHES: slice(None)}
    if len(model.branch_dims) > 1:
        slices |= {name: model.get_branch_slice(name) for name in model.branch_dims}
    results = {}
    for name, columns in slices.items():
        branch_query = Embeddings(query_features[:, columns], query)
        branch_gallery = Embeddings(gallery_features[:, columns], gallery)
        metrics = score_embeddings(branch_query, branch_gallery, device=model.device)
        results[name] = _BranchResult(branch_query, branch_gallery, metrics)
    return results


def _select_typical_queries(result: _BranchResult) -> np.ndarray:
    """Return queries at evenly spaced quantiles of AP, so that the examples are representative."""
    precisions = result.metrics.average_precision
    order = np.argsort(-precisions)[: np.isfinite(precisions).sum()]
    return order[_space_indices(len(order), _EXAMPLE_COUNT)]


def _compare_with_rgb_branch(
    results: dict[str, _BranchResult],
) -> dict[str, tuple[int, list[dict[str, Any]]]]:
    """Return the count and examples of the queries whose top result the grey stream `corrects`,
    and of those whose top result it `breaks`."""
    if not {"rgb", "grey"} <= results.keys():
        return {}
    rgb, overall = results["rgb"].metrics, results[_ALL_BRANCHES].metrics
    ap_changes = abs(overall.average_precision - rgb.average_precision)
    was_correct, is_correct = rgb.first_match_rank == 1, overall.first_match_rank == 1
    masks = {"corrects": is_correct & ~was_correct, "breaks": was_correct & ~is_correct}
    effects = {}
    for effect, mask in masks.items():
        indices = np.flatnonzero(mask)
        largest = indices[np.argsort(-ap_changes[indices])[:_EXAMPLE_COUNT]]
        examples = _build_examples(results, largest, ["rgb", "grey", _ALL_BRANCHES])
        effects[effect] = len(indices), examples
    return effects


def _build_examples(
    results: dict[str, _BranchResult], query_indices: np.ndarray, branches: Sequence[str]
) -> list[dict[str, Any]]:
    """Return each query's tile, and its (name, AP, top results) in each of `branches`."""
    examples = []
    for i in query_indices.tolist():
        rankings = [
            (name, results[name].metrics.average_precision[i], results[name].rank_gallery(i))
            for name in branches
        ]
        query_tile = _make_query_tile(results[_ALL_BRANCHES].query.labels, i)
        examples.append({"query": query_tile, "rankings": rankings})
    return examples


@torch.inference_mode()
def _render_response_maps(model: Model, query: ImageTable) -> list[tuple[Tile, list[str]]]:
    """Return a sample of queries, each with a heatmap per stream of its last layer's channel mean.

    An imported graph exposes no feature maps, so its result is empty.
    """
    if not (network := model.network.torch_network):
        return []
    examples = []
    for i in _space_indices(len(query), _RESPONSE_MAP_COUNT).tolist():
        path = query.paths[i]
        images = to_device(np.stack([load_pixels(path, network.size)]), model.device)
        feature_maps = network.maps(make_views(images, network.palette))
        heatmaps = [render_heatmap(path, feature_map[0].mean(0)) for feature_map in feature_maps]
        examples.append((_make_query_tile(query, i), heatmaps))
    return examples


def _space_indices(length: int, count: int) -> np.ndarray:
    """Return up to `count` distinct, evenly spaced indices below `length`."""
    return np.unique(np.linspace(0, length - 1, count).astype(int))


def _get_natural_sort_key(name: str) -> str:
    """Return a key that sorts cam2 before cam10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _make_query_tile(query: ImageTable, index: int) -> Tile:
    return Tile(query.paths[index], query.identities[index])
