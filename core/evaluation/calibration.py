"""`calibrate`: the similarity threshold for a false-accept rate, with confidence intervals."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.hashes import add_content_hashes
from greyreid.core.data.readers import read_data
from greyreid.core.data.table import DISTRACTOR, DataSet, ImageTable
from greyreid.core.evaluation.cross_validation import CrossValidation, needs_cross_validation
from greyreid.core.evaluation.intervals import ThresholdBootstrap, compute_wilson_interval
from greyreid.core.evaluation.leakage import EvaluationSet, select_unseen_identities
from greyreid.core.evaluation.open_set import (
    IDENTICAL_FEATURES_MESSAGE,
    MAX_FAR,
    calibrate_search,
    separate_distractors,
)
from greyreid.core.evaluation.protocol import TIE_TOLERANCE, EvaluationProtocol
from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.inference.model import Model, resolve_model
from greyreid.core.models.adapted import AdaptedEmbedder
from greyreid.core.retrieval.similarity import iter_cosine_blocks
from greyreid.core.retrieval.validation import validate_threshold
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_DEFAULT_PAIR_FAR = 1e-3
_MAX_GALLERY_SIZE = 10**12

_READAPT_ADVICE = (
    "An older greyreid adapted this model, and did not record which of those images were only "
    "adapted to, as cross-validation needs. Run `adapt` again on the original model, and calibrate "
    "the result"
)
_COVERAGE_ADVICE = (
    "To cross-validate, the data must hold at least half of the {:,} images that `adapt` used. "
    "Pass the complete table of `link`; unconfirmed identities are excluded from the scores"
)


def calibrate(
    model: Model | StrPath,
    data: StrPath,
    far: float | None = None,
    *,
    gallery_size: int | None = None,
    by: Literal["image", "track"] | None = None,
    threshold: float | None = None,
) -> dict[str, Any]:
    """Find the cosine threshold for a false-accept rate, or measure the rates at a threshold.

    Only identities that the model was not fitted on are used, or else cross-validation if it was
    adapted to them.

    Args:
        model: A model, or its directory.
        data: A labelled dataset.
        far: The target false-accept rate: a fraction of impostor pairs, by default 0.001; or with
            `gallery_size`, a fraction of impostor searches, by default 0.05.
        gallery_size: The number of images or tracks in the gallery that will be searched.
        by: Whether that gallery is searched by `image` or by `track`; by default by track, if
            `data` has tracks. It requires `gallery_size`.
        threshold: A threshold to measure, instead of `far`. It requires `gallery_size`.

    Returns:
        The `threshold`; the measured false-accept and true-accept rates `far` and `tar`; 95%
        intervals under keys that end in `_interval`; the identity count `people`; the exclusion
        `rule`; and the `split` that was used. With `gallery_size`, `track_queries` holds the result
        for queries that are tracks.

    Raises:
        UserError: The data has too few unseen identities to estimate the rate.
    """
    _validate_options(far, gallery_size, by, threshold)
    model = resolve_model(model)
    selected, embed_rows = _select_calibration_set(model, read_data(data))
    rows = ImageTable.concat_rows([selected.query, selected.gallery])
    if by == "track" and not any(rows.tracks):
        raise UserError(f"{data} has no tracks; pass data with tracks, or --by image")
    features = embed_rows(rows)
    if gallery_size is None:
        query, gallery = selected.query, selected.gallery
        query_features, gallery_features = features.to(model.device).split(
            [len(query), len(gallery)]
        )
        far = far or _DEFAULT_PAIR_FAR
        result = find_pair_threshold(query_features, gallery_features, query, gallery, far)
    else:
        images = Embeddings(features.cpu().numpy(), rows)
        images = separate_distractors(images, selected.query.identities)
        result = calibrate_search(images, gallery_size, by, far, threshold, model.device)
    return result | {"split": selected.role}


def _validate_options(
    far: float | None, gallery_size: int | None, by: str | None, threshold: float | None
) -> None:
    if far is not None and not 0 < far <= MAX_FAR:
        raise UserError(f"--far must be above 0 and at most {MAX_FAR}, not {far}")
    if gallery_size is None and (by or threshold is not None):
        raise UserError("--by and --threshold apply to a search, so they require --gallery-size")
    if gallery_size is not None and not 1 <= gallery_size <= _MAX_GALLERY_SIZE:
        raise UserError(
            f"--gallery-size must be from 1 to {_MAX_GALLERY_SIZE:,}, not {gallery_size}"
        )
    if far is not None and threshold is not None:
        raise UserError("pass --far to find a threshold, or --threshold to measure one; not both")
    if by not in (None, "image", "track"):
        raise UserError(f"--by must be image or track, not {by!r}")
    validate_threshold(threshold)


def _select_calibration_set(
    model: Model, data: DataSet
) -> tuple[EvaluationSet, Callable[[ImageTable], Tensor]]:
    """Return the rows to calibrate on, and a function that embeds rows out of sample."""
    provenance, advice = model.provenance, None
    if len(provenance.adaptation):
        data = replace(data.map_splits(add_content_hashes), junk=add_content_hashes(data.junk))
        if needs_cross_validation(data, provenance):
            if cross_validation := CrossValidation.from_data(model, data):
                base_provenance = provenance.drop_adaptation()
                selected = select_unseen_identities(data, base_provenance, "validation")
                return replace(selected, role="cross-validation"), cross_validation.embed_rows
            advice = _COVERAGE_ADVICE.format(len(provenance.adaptation))
    elif isinstance(model.network, AdaptedEmbedder):
        advice = _READAPT_ADVICE
    selected = select_unseen_identities(data, provenance, "validation", advice)
    if selected.role == "test":
        logger.info(
            "The model has no validation identities in this data, so the test split is used, and "
            "can no longer validate this threshold. To avoid that, set data.val_fraction=0.1."
        )
    return selected, lambda rows: model.embed_on_device(rows.paths)


def find_pair_threshold(
    query_features: Tensor,
    gallery_features: Tensor,
    query_rows: ImageTable,
    gallery_rows: ImageTable,
    far: float,
) -> dict[str, Any]:
    """Return the lowest threshold that accepts at most the fraction `far` of impostor pairs, with
    its rates and intervals. The features are [Q, D] and [G, D], and the rows hold their labels."""
    protocol = EvaluationProtocol(query_rows, gallery_rows)
    same_identity_count = len(protocol.find_same_identity_pairs(slice(None))[0])
    impostor_count = len(query_rows) * protocol.gallery_size - same_identity_count
    max_false_accepts = int(far * impostor_count)
    if max_false_accepts < 1:
        raise UserError(
            f"far={far:g} cannot be estimated from {impostor_count:,} impostor pairs; set it to "
            f"at least {1.05 / max(impostor_count, 2):.2g}, or pass more identities"
        )
    is_distractor = gallery_rows.identities == DISTRACTOR
    bootstrap = ThresholdBootstrap(protocol, is_distractor, far, impostor_count)
    # The `max_false_accepts + 1` highest impostor scores so far. The lowest must be rejected.
    top_impostor_scores, cutoff = query_features.new_empty(0), -torch.inf
    genuine_scores, matched_labels = [], set()
    for queries, block in iter_cosine_blocks(query_features, gallery_features):
        query_indices, similarities = protocol.extract_matches(queries, block)
        genuine_scores.append(similarities.cpu().numpy())
        matched_labels.update(protocol.query_labels[queries][query_indices].tolist())
        bootstrap.add_block(queries, block)
        top_impostor_scores = torch.cat([top_impostor_scores, block[block > cutoff]])
        if len(top_impostor_scores) > max_false_accepts:
            top = top_impostor_scores.topk(max_false_accepts + 1, sorted=False)
            top_impostor_scores, cutoff = top.values, float(top.values.min())
    # Rounded up to six decimals, so that the printed threshold is the measured one.
    threshold = min(1.0, float(np.ceil((cutoff + TIE_TOLERANCE) * 1e6) / 1e6))
    false_accepts = int((top_impostor_scores >= threshold).sum())
    if false_accepts > max_false_accepts:
        raise UserError(IDENTICAL_FEATURES_MESSAGE)
    is_accepted = np.concatenate(genuine_scores) >= threshold
    tar = float(is_accepted.mean())
    return {
        "threshold": threshold,
        "threshold_interval": bootstrap.compute_interval(threshold),
        "far": false_accepts / impostor_count,
        "tar": tar,
        "tar_interval": compute_wilson_interval(tar, len(matched_labels)),
        "people": bootstrap.identity_count,
        "false_accepts": false_accepts,
        "impostor_pairs": impostor_count,
        "true_accepts": int(is_accepted.sum()),
        "genuine_pairs": len(is_accepted),
        "rule": protocol.rule,
    }
