"""Determines an imported graph's preprocessing: from its operations, or by retrieval on data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from greyreid.core.data.readers import read_data
from greyreid.core.data.sampler import assign_default_labels
from greyreid.core.data.table import DISTRACTOR, ImageTable, group_rows_by_code
from greyreid.core.inference.imported.graphs import Operation, SourceGraph
from greyreid.core.inference.input_formats import INPUT_FORMATS, InputFormat
from greyreid.core.runtime.errors import UserError
from greyreid.core.runtime.files import StrPath

_FORMAT_DESCRIPTIONS = {
    "normalized": "normalised by ImageNet's mean and standard deviation",
    "raw": "in 0…255",
    "unit": "in 0…1",
    "signed": "in −1…1",
}
_RANGE_PRESERVING_OPERATORS = ("Identity", "Cast", "Transpose", "Resize", "Interpolate")
_MIN_GROUPS, _MAX_GROUPS, _IMAGES_PER_GROUP = 8, 100, 4
_MIN_MAP_GAIN = 0.01


@dataclass(frozen=True)
class Preprocessing:
    """The pixel scaling and the channel order of a graph's input."""

    input_format: InputFormat
    bgr: bool = False

    def __str__(self) -> str:
        return f"{'BGR' if self.bgr else 'RGB'} {_FORMAT_DESCRIPTIONS[self.input_format]}"


def list_candidates(
    graph: SourceGraph, input_format: InputFormat | None, bgr: bool | None
) -> list[Preprocessing]:
    """Return each preprocessing that is consistent with `graph`, the most likely first.

    `input_format` and `bgr` are the user's options. Unless None, they override what is inferred.
    """
    inferred_format: InputFormat | None
    inferred_bgr: bool | None
    if "fingerprint" in graph.metadata and graph.metadata.get("input") in INPUT_FORMATS:
        inferred_format, inferred_bgr = graph.metadata["input"], False  # a greyreid export
    else:
        inferred_format, inferred_bgr = _infer_preprocessing(graph.iterate_input_operations())
    if graph.inputs[0].dtype == "uint8":
        if input_format not in (None, "raw"):
            raise UserError(f"the graph takes uint8, so --input must be raw, not {input_format}")
        inferred_format = "raw"
    if bgr is None:
        bgr = inferred_bgr
    if bgr is None and input_format is not None:
        bgr = False
    input_format = input_format or inferred_format
    formats = [input_format] if input_format else list(INPUT_FORMATS)
    channel_orders = [False, True] if bgr is None else [bgr]
    candidates = [Preprocessing(name, is_bgr) for is_bgr in channel_orders for name in formats]
    if graph.runtime == "openvino":  # Open Model Zoo's convention comes first
        candidates.sort(key=lambda candidate: candidate != Preprocessing("raw", bgr=True))
    return candidates


def _infer_preprocessing(operations: Iterable[Operation]) -> tuple[InputFormat | None, bool | None]:
    """Return the input format and whether it is BGR, from a graph's initial scaling and centring.

    Either is None if `operations` do not determine it.
    """
    scale, is_reversed = 1.0, False
    for operator, operand in operations:
        if operator in ("Mul", "Div") and operand.size in (1, 3) and operand.min() > 0:
            scale *= float(operand.mean()) ** (1 if operator == "Mul" else -1)
        elif operator == "Gather" and operand.tolist() == [2, 1, 0]:
            is_reversed = not is_reversed
        elif operator in ("Sub", "Add") and operand.size in (1, 3):
            means = operand.astype(float) / (scale if operator == "Sub" else -scale)
            if not (64 < means.mean() < 192 or 0.25 < means.mean() < 0.75):
                break
            # In photographs, the mean of red exceeds that of blue.
            bgr = None if means[0] == means[-1] else bool(means[0] < means[-1]) != is_reversed
            return "raw" if means.mean() > 1 else "unit", bgr
        elif operator not in _RANGE_PRESERVING_OPERATORS:
            break
    return "raw" if scale < 0.02 else None, None


def sample_labelled_images(source: StrPath) -> tuple[np.ndarray, np.ndarray]:
    """Return the paths [N] and labels [N] of a few images per identity of `source`, or per track
    if it has no identities."""
    data = read_data(source)
    rows = data.train if len(data.train) else ImageTable.concat_rows(data.splits.values())
    rows = rows[rows.identities != DISTRACTOR]
    labels, rng = assign_default_labels(rows), np.random.default_rng(0)
    groups = [group for group in group_rows_by_code(labels) if len(group) > 1]
    if len(groups) < _MIN_GROUPS:
        raise UserError(
            f"selecting the preprocessing needs {_MIN_GROUPS} tracks or identities with at least "
            f"two images, and {source} has {len(groups)}; pass --input instead of --data"
        )
    selected_groups = rng.permutation(len(groups))[:_MAX_GROUPS]
    indices = np.concatenate(
        [rng.permutation(groups[i])[:_IMAGES_PER_GROUP] for i in selected_groups]
    )
    return rows.paths[indices], labels[indices]


def select_preprocessing(
    candidates: list[Preprocessing],
    embed_images: Callable[[Preprocessing], np.ndarray],
    labels: np.ndarray,
) -> tuple[Preprocessing, dict[Preprocessing, float]]:
    """Return the best of `candidates`, and the leave-one-out mAP of each.

    `embed_images` returns the features [N, D] of the images that have `labels` [N]. A candidate
    displaces a more likely one, which precedes it, only by a gain of two standard errors.
    """
    scores = {c: _compute_ap_by_label(embed_images(c), labels) for c in candidates}
    best = candidates[0]
    for candidate in candidates[1:]:
        gains = scores[candidate] - scores[best]
        if gains.mean() > max(_MIN_MAP_GAIN, 2 * gains.std() / np.sqrt(len(gains))):
            best = candidate
    return best, {candidate: float(score.mean()) for candidate, score in scores.items()}


def _compute_ap_by_label(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each label's mean average precision, with each image as a query among the others."""
    similarities = features @ features.T
    np.fill_diagonal(similarities, -np.inf)
    is_match = labels[:, None] == labels
    order = np.lexsort((is_match, -similarities))[:, :-1]  # in a tie, the false match ranks first
    hits = np.take_along_axis(is_match, order, 1)
    precisions = (hits * hits.cumsum(1) / np.arange(1, len(labels))).sum(1) / hits.sum(1)
    groups = np.unique(labels, return_inverse=True)[1]
    return np.bincount(groups, precisions) / np.bincount(groups)
