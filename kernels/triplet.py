"""Batch-hard triplet loss (Hermans et al. 2017; equations 3 and 4 of the GreyReID paper)."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from greyreid.kernels.dispatch import should_use_triton
from greyreid.kernels.l2_norm import l2_normalize, promote_to_float32
from greyreid.kernels.products import compute_inner_products

Metric = Literal["euclidean", "cosine"]

_ANCHOR_CHUNK_SIZE = 512


def batch_hard_triplet(
    embeddings: Tensor,
    labels: Tensor,
    margin: float = 0.3,
    *,
    metric: Metric = "euclidean",
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
) -> Tensor:
    """Compute the triplet loss of each anchor's farthest positive and nearest negative.

    An anchor's positives are the other samples with its label, and its negatives are the samples
    with a different label.

    Args:
        embeddings: [N, D], in fp32, fp16 or bf16.
        labels: Integer labels [N], on the same device.
        margin: The margin of the hinge.
        metric: The distance: `euclidean` or `cosine`.
        positives: A boolean mask [N, N], indexed by anchor and sample, that restricts positives.
        negatives: A mask that likewise restricts negatives.

    Returns:
        The scalar mean over the anchors that have a positive and a negative, or 0 if none has.

    Raises:
        ValueError: If the shapes or devices differ, or `metric` is unknown.
    """
    return branch_triplets(
        [embeddings], labels, [margin], metric=metric, positives=positives, negatives=negatives
    )[0]


def branch_triplets(
    branches: Sequence[Tensor],
    labels: Tensor,
    margins: Sequence[float],
    *,
    metric: Metric = "euclidean",
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
) -> Tensor:
    """Compute `batch_hard_triplet` for B embeddings of one batch, each mined independently.

    On Triton, one launch mines all branches, and no distance matrix is stored.

    Args:
        branches: B tensors [N, D_b], whose dimensions may differ.
        labels: Integer labels [N], on the same device.
        margins: One margin per branch.
        metric: The distance: `euclidean` or `cosine`.
        positives: A boolean mask [N, N] or [B, N, N], whose rows are anchors, that restricts
            positives.
        negatives: A mask that likewise restricts negatives.

    Returns:
        The losses [B].

    Raises:
        ValueError: If the shapes, lengths or devices differ, or `metric` is unknown.
    """
    _validate_inputs(branches, labels, margins, metric)
    mask_shape = (len(branches), len(labels), len(labels))
    positives = None if positives is None else positives.bool().expand(mask_shape)
    negatives = None if negatives is None else negatives.bool().expand(mask_shape)
    cosine = metric == "cosine"
    if cosine:
        branches = [l2_normalize(branch) for branch in branches]

    if should_use_triton(branches[0]):
        packed = branches[0] if len(branches) == 1 else torch.cat(list(branches), dim=1)
        bounds = [0, *accumulate(branch.shape[1] for branch in branches)]
        margins = [float(margin) for margin in margins]
        return _branch_triplets_op(packed, labels, positives, negatives, bounds, margins, cosine)[0]

    branches = [promote_to_float32(branch) for branch in branches]
    with torch.no_grad():
        pairs, has_triplet = _find_hardest_pairs(branches, labels, positives, negatives, cosine)
    hinges = torch.stack(
        [
            _DistanceGap.apply(branch, branch_pairs, cosine) + margin
            for branch, branch_pairs, margin in zip(branches, pairs, margins, strict=True)
        ]
    )
    return (hinges.relu() * has_triplet).sum(1) / has_triplet.sum(1).clamp_min(1)


def _validate_inputs(
    branches: Sequence[Tensor], labels: Tensor, margins: Sequence[float], metric: str
) -> None:
    if metric not in ("euclidean", "cosine"):
        raise ValueError(f"metric must be 'euclidean' or 'cosine', not {metric!r}")
    if not branches or len(margins) != len(branches):
        raise ValueError(
            "expected at least one branch, and one margin per branch; "
            f"got {len(branches)} branches and {len(margins)} margins"
        )
    for branch in branches:
        if branch.ndim != 2 or labels.shape != branch.shape[:1] or branch.numel() == 0:
            raise ValueError(
                "embeddings must be [N, D] and labels [N], with N and D at least 1; "
                f"got {list(branch.shape)} and {list(labels.shape)}"
            )
        if branch.device != labels.device:
            raise ValueError(f"embeddings are on {branch.device} but labels on {labels.device}")


def _find_hardest_pairs(
    branches: Sequence[Tensor],
    labels: Tensor,
    positives: Tensor | None,
    negatives: Tensor | None,
    cosine: bool,
) -> tuple[Tensor, Tensor]:
    """Return each anchor's hardest positive and negative [B, 2, N], and if it has both [B, N]."""
    indices = torch.arange(len(labels), device=labels.device)
    pairs = indices.new_empty(len(branches), 2, len(labels))
    has_triplet = torch.empty_like(pairs[:, 0], dtype=torch.bool)
    # The score a·c − |c|² / 2 orders candidates c by their proximity to a. Centring prevents
    # catastrophic cancellation in it when the features have a large common offset.
    centred = branches if cosine else [x - x.mean(0) for x in branches]
    half_squares = [0 if cosine else x.square().sum(1) / 2 for x in centred]

    for start in range(0, len(labels), _ANCHOR_CHUNK_SIZE):
        anchors = slice(start, start + _ANCHOR_CHUNK_SIZE)
        other_label = labels[anchors, None] != labels
        same_label = ~other_label & (indices[anchors, None] != indices)
        for b, x in enumerate(centred):
            scores = compute_inner_products(x[anchors], x).sub_(half_squares[b])
            is_positive = same_label if positives is None else same_label & positives[b, anchors]
            is_negative = other_label if negatives is None else other_label & negatives[b, anchors]
            positive_score, pairs[b, 0, anchors] = scores.where(is_positive, torch.inf).min(1)
            negative_score, pairs[b, 1, anchors] = scores.where(is_negative, -torch.inf).max(1)
            has_triplet[b, anchors] = (positive_score != torch.inf) & (negative_score != -torch.inf)
    return pairs, has_triplet


class _DistanceGap(torch.autograd.Function):
    """D(a, p) − D(a, n) for each row a of `x` [N, D], with the indices p and n in `pairs` [2, N].

    The backward pass that autograd derives would make three times as many passes over memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, pairs: Tensor, cosine: bool) -> Tensor:
        partners = x.index_select(0, pairs.flatten()).unflatten(0, (2, -1))
        if cosine:
            distances = 1 - (partners * x).sum(-1)
        else:  # `partners` becomes the differences from the anchors
            distances = torch.linalg.vector_norm(partners.sub_(x), dim=-1)
        ctx.cosine = cosine
        ctx.save_for_backward(x, pairs, partners, distances)
        return distances[0] - distances[1]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        x, pairs, partners, distances = ctx.saved_tensors
        scales = torch.stack([-grad_output, grad_output])
        if not ctx.cosine:  # the subgradient at distance 0 is taken as 0
            scales = (scales / distances).where(distances != 0, 0)
        grad_x = (partners[0] * scales[0, :, None]).addcmul_(partners[1], scales[1, :, None])
        for indices, difference, scale in zip(pairs, partners, scales[..., None], strict=True):
            grad_x.index_add_(0, indices, x * scale if ctx.cosine else difference * -scale)
        return grad_x, None, None


# Registering the Triton launches as custom operators lets `torch.compile` trace through them.
@torch.library.custom_op("greyreid::branch_triplets", mutates_args=())
def _branch_triplets_op(
    packed: Tensor,
    labels: Tensor,
    positives: Tensor | None,
    negatives: Tensor | None,
    bounds: list[int],
    margins: list[float],
    cosine: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from greyreid.kernels.triplet_triton import launch_branch_triplets_forward

    return launch_branch_triplets_forward(
        packed, labels, positives, negatives, bounds, margins, cosine
    )


@_branch_triplets_op.register_fake
def _allocate_outputs(
    packed: Tensor, labels: Tensor, positives: Any, negatives: Any, bounds: list[int], *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    pairs = packed.new_empty(len(bounds) - 1, 2, packed.shape[0], dtype=torch.int32)
    losses = packed.new_empty(len(bounds) - 1, dtype=torch.float32)
    return losses, torch.empty_like(losses), pairs, torch.empty_like(pairs, dtype=torch.float32)


@torch.library.custom_op("greyreid::branch_triplets_backward", mutates_args=())
def _branch_triplets_backward_op(
    grad_output: Tensor,
    packed: Tensor,
    anchor_counts: Tensor,
    pairs: Tensor,
    pair_scales: Tensor,
    bounds: list[int],
    cosine: bool,
) -> Tensor:
    from greyreid.kernels.triplet_triton import launch_branch_triplets_backward

    return launch_branch_triplets_backward(
        grad_output, packed, anchor_counts, pairs, pair_scales, bounds, cosine
    )


@_branch_triplets_backward_op.register_fake
def _allocate_gradient(grad_output: Tensor, packed: Tensor, *_: Any) -> Tensor:
    return packed.new_empty(packed.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    packed, _, _, _, ctx.bounds, _, ctx.cosine = inputs
    ctx.save_for_backward(packed, *output[1:])
    ctx.mark_non_differentiable(*output[1:])


def _compute_gradients(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    gradient = _branch_triplets_backward_op(grad_output, *ctx.saved_tensors, ctx.bounds, ctx.cosine)
    return gradient, *[None] * 6


_branch_triplets_op.register_autograd(_compute_gradients, setup_context=_setup_context)
