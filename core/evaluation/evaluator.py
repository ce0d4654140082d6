"""`evaluate`: retrieval metrics of models on a dataset, or of precomputed embeddings."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.confirmation import require_confirmed_identities
from greyreid.core.data.provenance import Provenance, format_identities
from greyreid.core.data.readers import Sources, read_data, to_source_list
from greyreid.core.data.splits import get_source_names
from greyreid.core.data.table import JUNK, ImageTable
from greyreid.core.evaluation.leakage import select_unseen_identities
from greyreid.core.evaluation.metrics import RetrievalMetrics, compute_metrics, merge_summaries
from greyreid.core.evaluation.protocol import EvaluationProtocol
from greyreid.core.gallery.embeddings import Embeddings, require_comparable_embeddings
from greyreid.core.gallery.store import is_store
from greyreid.core.retrieval.similarity import iter_cosine_blocks
from greyreid.core.runtime.devices import select_device
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath

if TYPE_CHECKING:  # scoring embeddings must not pay for importing timm
    from greyreid.core.inference.model import Device, Model, Precision


def evaluate(
    source: Model | StrPath | Sequence[Model | StrPath] | Embeddings,
    target: Sources | Embeddings,
    *,
    rerank: bool = False,
    expand: int = 0,
    branches: Sequence[str] | None = None,
    grey: bool = False,
    device: Device = None,
    trust_code: bool = False,
    precision: Precision = "auto",
    flip: bool = True,
) -> dict[str, Any]:
    """Compute retrieval metrics, as `evaluate(model, data)` or as `evaluate(query, gallery)`.

    A model is scored only on identities that it was not fitted on.

    Args:
        source: A model or its directory, or several, whose features are concatenated. Or the query
            embeddings, as `Embeddings`, an `.npz` file or a gallery directory.
        target: A dataset, or several, which are scored separately. Or the gallery embeddings.
        rerank: Whether to apply k-reciprocal re-ranking.
        expand: The number of nearest gallery images to average each query with.
        branches: The branches whose features are concatenated; by default all.
        grey: Whether to convert the images to greyscale before every stream.
        device: The device to embed and score on; by default a GPU, if there is one.
        trust_code: Whether to import a network class that greyreid does not ship.
        precision: `auto` for the fastest precision whose features agree with fp32, or `fp32`.
        flip: If false, disables the model's averaging over horizontal flips.

    Returns:
        The metrics `mAP`, `rank1`, `rank5`, `rank10`, `mINP` and `mAP_trapezoid`, from 0 to 1;
        the counts `queries`, `skipped_queries`, `identities` and `gallery`; and the exclusion
        `rule`. For several datasets, metrics are averaged, and `sources` has each one's result.

    Raises:
        UserError: The data has too few unseen, confirmed identities, or no true match.
    """
    if isinstance(source, Embeddings) or _is_gallery_path(source):
        if branches or grey or not flip:
            raise UserError("branches, grey and flip need a model; omit them for embeddings")
        query, gallery = _load_embeddings(source, target)
        return score_embeddings(query, gallery, rerank, expand, device).compute_summary()
    models = _load_models(source, device, branches, trust_code, precision, flip)
    return _evaluate_models(models, target, grey, rerank, expand, select_device(device))


def score_embeddings(
    query: Embeddings,
    gallery: Embeddings,
    rerank: bool = False,
    expand: int = 0,
    device: Device = None,
) -> RetrievalMetrics:
    """Return the metrics of each `query` row in `gallery`, computed on `device`."""
    require_comparable_embeddings(gallery, query)
    device = select_device(device)
    return score_features(
        torch.from_numpy(query.features).to(device),
        torch.from_numpy(gallery.features).to(device),
        query.align_labels(gallery),
        gallery.align_labels(query),
        rerank,
        expand,
    )


def score_features(
    query_features: Tensor,
    gallery_features: Tensor,
    query_rows: ImageTable,
    gallery_rows: ImageTable,
    rerank: bool = False,
    expand: int = 0,
) -> RetrievalMetrics:
    """Return the metrics of `query_features` [Q, D] in `gallery_features` [G, D], on their device.

    `query_rows` and `gallery_rows` hold the labels. `rerank` and `expand` are as for `evaluate`.
    """
    if expand < 0:
        raise UserError(f"expand is a number of neighbours and must be at least 0, not {expand}")
    if not (rerank or expand):
        protocol = EvaluationProtocol(query_rows, gallery_rows)
        return compute_metrics(iter_cosine_blocks(query_features, gallery_features), protocol)

    from greyreid.core.retrieval.rerank import expand_queries, iter_reranked_blocks

    keep_mask = gallery_rows.identities != JUNK  # junk must not act as a neighbour
    if not keep_mask.all():
        gallery_features = gallery_features[torch.from_numpy(keep_mask)]
        gallery_rows = gallery_rows[keep_mask]
    protocol = EvaluationProtocol(query_rows, gallery_rows)
    if expand:
        query_features = expand_queries(query_features, gallery_features, expand)
    compute_blocks = iter_reranked_blocks if rerank else iter_cosine_blocks
    return compute_metrics(compute_blocks(query_features, gallery_features), protocol)


def _load_embeddings(query_source: Any, gallery_source: Any) -> tuple[Embeddings, Embeddings]:
    """Return the confirmed query and gallery rows. Raise if their scores would be biased."""
    query, gallery = Embeddings.from_source(query_source), Embeddings.from_source(gallery_source)
    if unconfirmed := require_confirmed_identities("the embeddings", query.labels, gallery.labels):
        query = query.select_rows(~query.labels.get_identity_mask(unconfirmed))
        gallery = gallery.select_rows(~gallery.labels.get_identity_mask(unconfirmed))
    _validate_embeddings(query, "query")
    _validate_embeddings(gallery, "gallery")
    if not all(query.labels.paths) and _are_identical(query, gallery):
        # Leave-one-out evaluation: a distinct path for each row keeps it from matching itself.
        paths = np.arange(len(query)).astype(str).astype(object)
        query = gallery = replace(query, labels=replace(query.labels, paths=paths))
    return query, gallery


def _validate_embeddings(embeddings: Embeddings, role: str) -> None:
    if embeddings.unfinished:
        raise UserError(f"the {role} is unfinished; repeat its embed command first")
    if embeddings.seen_in_training is None:
        return
    if seen := set(embeddings.labels.identities[embeddings.seen_in_training]) - {"", JUNK}:
        raise UserError(
            f"the model was fitted on {format_identities(seen)} in the {role}, so its scores "
            "would be inflated; embed unseen identities, or evaluate the model on the data directly"
        )


def _are_identical(query: Embeddings, gallery: Embeddings) -> bool:
    return np.array_equal(query.features, gallery.features) and all(
        map(np.array_equal, query.labels.labels, gallery.labels.labels)
    )


def _load_models(
    source: Any,
    device: Device,
    branches: Sequence[str] | None,
    trust_code: bool,
    precision: Precision,
    flip: bool,
) -> list[Model]:
    from greyreid.core.inference.model import Model, load_model

    models = []
    for model in source if isinstance(source, Sequence) and not _is_path(source) else [source]:
        if not isinstance(model, Model):
            model = load_model(model, device, branches, trust_code, precision, flip)
        elif branches or not flip or precision != "auto":
            raise UserError(
                "branches, flip and precision cannot change for a loaded model; "
                "pass them to load_model"
            )
        models.append(model)
    return models


def _evaluate_models(
    models: list[Model], data: Any, grey: bool, rerank: bool, expand: int, device: torch.device
) -> dict[str, Any]:
    """Score each dataset of `data` on the identities that none of `models` was fitted on."""

    def embed_rows(rows: ImageTable) -> Tensor:
        return torch.cat([m.embed_on_device(rows.paths, grey).to(device) for m in models], dim=1)

    provenance = Provenance.union(model.provenance for model in models)
    datasets = [read_data(source) for source in to_source_list(data)]
    # All are selected first, so that a leak is reported before any time is spent on embedding.
    selections = [select_unseen_identities(dataset, provenance) for dataset in datasets]
    summaries = {}
    for name, selected in zip(get_source_names(datasets), selections, strict=True):
        query, gallery = selected.query, selected.gallery
        metrics = score_features(
            embed_rows(query), embed_rows(gallery), query, gallery, rerank, expand
        )
        summaries[name] = metrics.compute_summary()
    return merge_summaries(summaries)


def _is_gallery_path(value: Any) -> bool:
    return _is_path(value) and (os.path.isfile(value) or is_store(value))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
