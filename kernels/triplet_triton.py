"""Triton kernels of `branch_triplets`.

The branches are concatenated in one matrix, `packed` [N, ΣD]; branch b occupies the columns
BOUNDS[b]:BOUNDS[b + 1]. Each program processes one block of rows in one branch.
"""

from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from greyreid.kernels.dispatch import LAUNCH_OPTIONS

MAX_SMALL_BATCH_SIZE = 1024
BACKWARD_CONFIG = {"BLOCK_ROWS": 4, "BLOCK_COLUMNS": 512, "BLOCK_PAIRS": 512, "num_warps": 4}


@triton.jit
def _select_constant(values: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """Return `values[index]`, for a compile-time tuple and a run-time index."""
    selected = tl.where(index == 0, values[0], values[0])
    for i in tl.static_range(1, len(values)):
        selected = tl.where(index == i, values[i], selected)
    return selected


@triton.jit
def _load_rows(
    packed: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, TOTAL_DIM: tl.constexpr
) -> tl.tensor:
    offsets = rows[:, None].to(tl.int64) * TOTAL_DIM + columns[None, :]
    return tl.load(packed + offsets, mask=mask, other=0).to(tl.float32)


@triton.jit
def _apply_pair_mask(
    allowed: tl.tensor,
    mask: tl.tensor,
    strides: tl.tuple,
    branch: tl.tensor,
    anchors: tl.tensor,
    candidates: tl.tensor,
) -> tl.tensor:
    rows = branch.to(tl.int64) * strides[0] + anchors.to(tl.int64) * strides[1]
    offsets = rows[:, None] + candidates[None, :].to(tl.int64) * strides[2]
    return allowed & (tl.load(mask + offsets, mask=allowed, other=0) != 0)


@triton.jit
def _update_argmax(
    best_score: tl.tensor,
    best_index: tl.tensor,
    scores: tl.tensor,
    allowed: tl.tensor,
    block_start: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    value, index = tl.max(tl.where(allowed, scores, -float("inf")), axis=1, return_indices=True)
    return tl.maximum(best_score, value), tl.where(
        value > best_score, block_start + index, best_index
    )


@triton.jit
def branch_triplets_forward_kernel(
    packed: tl.tensor,  # [N, ΣD]
    centre: tl.tensor,  # [ΣD], or None for cosine distance
    labels: tl.tensor,  # [N]
    positives: tl.tensor,  # [B, N, N] or None
    positive_strides: tl.tuple,
    negatives: tl.tensor,  # [B, N, N] or None
    negative_strides: tl.tuple,
    anchor_losses: tl.tensor,  # out [B, 2, N]: the hinge loss, and 1 if the anchor has a triplet
    pairs: tl.tensor,  # out [B, 2, N]: indices of the hardest positive and negative
    pair_scales: tl.tensor,  # out [B, 2, N]: each pair's factor in the backward pass
    n: tl.int32,
    BOUNDS: tl.constexpr,
    TOTAL_DIM: tl.constexpr,
    MARGINS: tl.constexpr,
    COSINE: tl.constexpr,
    BLOCK_ANCHORS: tl.constexpr,
    BLOCK_CANDIDATES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    branch = tl.program_id(1)
    begin, end = _select_constant(BOUNDS, branch), _select_constant(BOUNDS, branch + 1)
    anchors = tl.program_id(0) * BLOCK_ANCHORS + tl.arange(0, BLOCK_ANCHORS)
    is_anchor = anchors < n
    anchor_labels = tl.load(labels + anchors, mask=is_anchor)

    positive_score = tl.full([BLOCK_ANCHORS], -float("inf"), tl.float32)
    negative_score = tl.full([BLOCK_ANCHORS], -float("inf"), tl.float32)
    positive = tl.full([BLOCK_ANCHORS], -1, tl.int32)
    negative = tl.full([BLOCK_ANCHORS], -1, tl.int32)
    for block_start in range(0, n, BLOCK_CANDIDATES):
        candidates = block_start + tl.arange(0, BLOCK_CANDIDATES)
        is_candidate = candidates < n
        products = tl.zeros([BLOCK_ANCHORS, BLOCK_CANDIDATES], tl.float32)
        squares = tl.zeros([BLOCK_CANDIDATES, BLOCK_COLUMNS], tl.float32)
        for column in range(begin, end, BLOCK_COLUMNS):
            columns = column + tl.arange(0, BLOCK_COLUMNS)
            in_bounds = (columns < end)[None, :]
            a = _load_rows(packed, anchors, columns, is_anchor[:, None] & in_bounds, TOTAL_DIM)
            c = _load_rows(
                packed, candidates, columns, is_candidate[:, None] & in_bounds, TOTAL_DIM
            )
            if not COSINE:
                shift = tl.load(centre + columns[None, :], mask=in_bounds, other=0)
                a -= shift
                c -= shift
                squares += c * c
            # Plain TF32 has a 10-bit mantissa, and would mine different pairs than float32.
            products = tl.dot(a, tl.trans(c), products, input_precision="tf32x3")
        distance_scores = tl.sum(squares, axis=1)[None, :] / 2 - products
        # A non-finite feature must still be mined, so that it propagates to the loss.
        distance_scores = tl.where(tl.abs(distance_scores) < float("inf"), distance_scores, 0)

        is_valid_pair = is_anchor[:, None] & is_candidate[None, :]
        same_label = (
            anchor_labels[:, None] == tl.load(labels + candidates, mask=is_candidate)[None, :]
        )
        is_positive = is_valid_pair & same_label & (anchors[:, None] != candidates[None, :])
        is_negative = is_valid_pair & ~same_label
        if positives is not None:
            is_positive = _apply_pair_mask(
                is_positive, positives, positive_strides, branch, anchors, candidates
            )
        if negatives is not None:
            is_negative = _apply_pair_mask(
                is_negative, negatives, negative_strides, branch, anchors, candidates
            )
        positive_score, positive = _update_argmax(
            positive_score, positive, distance_scores, is_positive, block_start
        )
        negative_score, negative = _update_argmax(
            negative_score, negative, -distance_scores, is_negative, block_start
        )

    # Recompute the mined pairs' distances from differences, which avoids cancellation.
    has_triplet = (positive >= 0) & (negative >= 0)
    positive_distance = tl.zeros([BLOCK_ANCHORS], tl.float32)
    negative_distance = tl.zeros([BLOCK_ANCHORS], tl.float32)
    for column in range(begin, end, BLOCK_COLUMNS):
        columns = column + tl.arange(0, BLOCK_COLUMNS)
        mask = has_triplet[:, None] & (columns < end)[None, :]
        a = _load_rows(packed, anchors, columns, mask, TOTAL_DIM)
        p = _load_rows(packed, positive, columns, mask, TOTAL_DIM)
        q = _load_rows(packed, negative, columns, mask, TOTAL_DIM)
        positive_distance += tl.sum(-a * p if COSINE else (a - p) * (a - p), axis=1)
        negative_distance += tl.sum(-a * q if COSINE else (a - q) * (a - q), axis=1)
    if not COSINE:
        positive_distance = tl.sqrt_rn(positive_distance)
        negative_distance = tl.sqrt_rn(negative_distance)

    hinge = positive_distance - negative_distance + _select_constant(MARGINS, branch)
    active = has_triplet & ~(hinge <= 0)  # true for NaN
    positive_scale = active.to(tl.float32)
    negative_scale = -positive_scale
    if not COSINE:
        # At distance 0 the scale multiplies a zero difference, so any finite value is valid.
        positive_scale /= tl.where(positive_distance == 0, 1, positive_distance)
        negative_scale /= tl.where(negative_distance == 0, 1, negative_distance)

    offsets = branch * 2 * n + anchors
    tl.store(anchor_losses + offsets, tl.where(active, hinge, 0), mask=is_anchor)
    tl.store(anchor_losses + offsets + n, has_triplet.to(tl.float32), mask=is_anchor)
    tl.store(pairs + offsets, positive, mask=is_anchor)
    tl.store(pairs + offsets + n, negative, mask=is_anchor)
    tl.store(pair_scales + offsets, positive_scale, mask=is_anchor)
    tl.store(pair_scales + offsets + n, negative_scale, mask=is_anchor)


@triton.jit
def branch_triplets_backward_kernel(
    grad_output: tl.tensor,  # [B]
    packed: tl.tensor,  # [N, ΣD]
    anchor_counts: tl.tensor,  # [B]
    pairs: tl.tensor,  # [B, 2, N]
    pair_scales: tl.tensor,  # [B, 2, N]
    grad_packed: tl.tensor,  # out [N, ΣD]
    n: tl.int32,
    BOUNDS: tl.constexpr,
    TOTAL_DIM: tl.constexpr,
    COSINE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """Each row gathers its gradient in a fixed order; atomic adds would be nondeterministic."""
    branch = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (
        _select_constant(BOUNDS, branch)
        + tl.program_id(2) * BLOCK_COLUMNS
        + tl.arange(0, BLOCK_COLUMNS)
    )
    in_bounds = (rows < n)[:, None] & (columns < _select_constant(BOUNDS, branch + 1))[None, :]
    if tl.min(columns) >= _select_constant(BOUNDS, branch + 1):
        return
    pairs += branch * 2 * n
    pair_scales += branch * 2 * n
    row_values = _load_rows(packed, rows, columns, in_bounds, TOTAL_DIM)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)

    for pair_type in tl.static_range(2):  # pairs in which the row is the anchor
        partners = tl.load(pairs + pair_type * n + rows, mask=rows < n, other=0)
        scale = tl.load(pair_scales + pair_type * n + rows, mask=rows < n, other=0)[:, None]
        partner_values = _load_rows(packed, partners, columns, in_bounds & (scale != 0), TOTAL_DIM)
        accumulator += scale * (-partner_values if COSINE else row_values - partner_values)

    for block_start in range(0, 2 * n, BLOCK_PAIRS):  # pairs in which the row was mined
        entries = block_start + tl.arange(0, BLOCK_PAIRS)
        targets = tl.load(pairs + entries, mask=entries < 2 * n, other=-1)
        pending = tl.where(targets[None, :] == rows[:, None], entries[None, :], 2 * n)
        entry = tl.min(pending, axis=1)
        while tl.min(entry) < 2 * n:
            scale = tl.load(pair_scales + entry, mask=entry < 2 * n, other=0)[:, None]
            partner_values = _load_rows(
                packed, entry % n, columns, in_bounds & (scale != 0), TOTAL_DIM
            )
            accumulator += scale * (-partner_values if COSINE else row_values - partner_values)
            pending = tl.where(pending > entry[:, None], pending, 2 * n)
            entry = tl.min(pending, axis=1)

    accumulator *= tl.load(grad_output + branch) / tl.load(anchor_counts + branch)
    tl.store(
        grad_packed + rows[:, None].to(tl.int64) * TOTAL_DIM + columns[None, :],
        accumulator,
        mask=in_bounds,
    )


def _get_forward_config(n: int, masked: bool) -> dict[str, Any]:
    """Small tiles give a small batch enough programs, and leave registers for the masks."""
    if n <= MAX_SMALL_BATCH_SIZE or masked:
        return {"BLOCK_ANCHORS": 16, "BLOCK_CANDIDATES": 32, "BLOCK_COLUMNS": 32, "num_warps": 4}
    return {"BLOCK_ANCHORS": 64, "BLOCK_CANDIDATES": 64, "BLOCK_COLUMNS": 16, "num_warps": 8}


def launch_branch_triplets_forward(
    packed: Tensor,
    labels: Tensor,
    positives: Tensor | None,
    negatives: Tensor | None,
    bounds: list[int],
    margins: list[float],
    cosine: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the losses [B], anchor counts [B], mined pairs [B, 2, N] and pair scales [B, 2, N]."""
    n = len(packed)
    config = _get_forward_config(n, masked=positives is not None or negatives is not None)
    anchor_losses = packed.new_empty(len(margins), 2, n, dtype=torch.float32)
    pairs, pair_scales = (
        torch.empty_like(anchor_losses, dtype=torch.int32),
        torch.empty_like(anchor_losses),
    )
    grid = triton.cdiv(n, config["BLOCK_ANCHORS"]), len(margins)
    with torch.cuda.device_of(packed):
        branch_triplets_forward_kernel[grid](
            packed.contiguous(),
            None if cosine else packed.mean(0, dtype=torch.float32),
            labels.contiguous(),
            positives,
            None if positives is None else positives.stride(),
            negatives,
            None if negatives is None else negatives.stride(),
            anchor_losses,
            pairs,
            pair_scales,
            n,
            BOUNDS=tuple(bounds),
            TOTAL_DIM=bounds[-1],
            MARGINS=tuple(margins),
            COSINE=cosine,
            **config,
            **LAUNCH_OPTIONS,
        )
    loss_sums, anchor_counts = anchor_losses.sum(2).unbind(1)
    anchor_counts = anchor_counts.clamp_min(1)
    return loss_sums / anchor_counts, anchor_counts, pairs, pair_scales


def launch_branch_triplets_backward(
    grad_output: Tensor,
    packed: Tensor,
    anchor_counts: Tensor,
    pairs: Tensor,
    pair_scales: Tensor,
    bounds: list[int],
    cosine: bool,
) -> Tensor:
    """Return the gradient [N, ΣD] of `packed`, from `grad_output` [B] and the forward results."""
    grad_packed = packed.new_empty(packed.shape)
    max_dim = max(b - a for a, b in pairwise(bounds))
    row_blocks = triton.cdiv(len(packed), BACKWARD_CONFIG["BLOCK_ROWS"])
    grid = row_blocks, len(anchor_counts), triton.cdiv(max_dim, BACKWARD_CONFIG["BLOCK_COLUMNS"])
    with torch.cuda.device_of(packed):
        branch_triplets_backward_kernel[grid](
            grad_output.contiguous(),
            packed.contiguous(),
            anchor_counts,
            pairs,
            pair_scales,
            grad_packed,
            len(packed),
            BOUNDS=tuple(bounds),
            TOTAL_DIM=bounds[-1],
            COSINE=cosine,
            **BACKWARD_CONFIG,
            **LAUNCH_OPTIONS,
        )
    return grad_packed
