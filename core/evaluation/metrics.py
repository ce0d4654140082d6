"""mAP, CMC and mINP, computed from blocks of similarities."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from greyreid.core.data.ground_truth import EXCLUSION_RULES
from greyreid.core.evaluation.protocol import TIE_TOLERANCE, EvaluationProtocol, concatenate_ranges
from greyreid.core.retrieval.similarity import SimilarityBlocks
from greyreid.core.runtime.errors import UserError


@dataclass(frozen=True)
class RetrievalMetrics:
    """The metrics [Q] of each query. They are NaN for a query with no true match."""

    average_precision: np.ndarray
    trapezoid_average_precision: np.ndarray  # as in Market-1501's original evaluation code
    first_match_rank: np.ndarray  # from 1
    inverse_negative_penalty: np.ndarray  # the precision at the last true match
    protocol: EvaluationProtocol

    def compute_cmc(self, rank: int) -> float:
        """Return the fraction of scored queries that have a true match within the top `rank`."""
        ranks = self.first_match_rank
        return float((ranks <= rank).sum() / np.isfinite(ranks).sum())

    def compute_summary(self) -> dict[str, float | int | str]:
        """Return the means over the scored queries and their counts, under the keys of `eval`."""
        is_scored = np.isfinite(self.first_match_rank)
        scored_count = int(is_scored.sum())
        return {
            "mAP": float(np.nanmean(self.average_precision)),
            **{f"rank{rank}": self.compute_cmc(rank) for rank in (1, 5, 10)},
            "mINP": float(np.nanmean(self.inverse_negative_penalty)),
            "mAP_trapezoid": float(np.nanmean(self.trapezoid_average_precision)),
            "queries": scored_count,
            "skipped_queries": len(is_scored) - scored_count,
            "identities": len(np.unique(self.protocol.query_labels[is_scored])),
            "gallery": self.protocol.gallery_size,
            "rule": self.protocol.rule,
        }


def compute_metrics(blocks: SimilarityBlocks, protocol: EvaluationProtocol) -> RetrievalMetrics:
    """Score the similarity `blocks` [n, gallery], which this overwrites, under `protocol`.

    Only the true matches are ranked: each by the number of impostors that are at least as similar.
    """
    block_metrics = []
    for queries, block in blocks:
        rows, similarities = protocol.extract_matches(queries, block)
        match_counts = np.bincount(rows, minlength=len(block))
        columns = concatenate_ranges(match_counts)
        matches = block.new_full((len(block), max(1, int(match_counts.max()))), -torch.inf)
        matches[torch.from_numpy(rows), torch.from_numpy(columns)] = similarities
        matches = matches.sort(descending=True).values
        lower_counts = torch.searchsorted(_sort_rows(block), matches - TIE_TOLERANCE)
        impostor_counts = (block.shape[1] - lower_counts).cpu().numpy()
        block_metrics.append(_compute_query_metrics(impostor_counts, match_counts))
    ap, trapezoid_ap, first_match_rank, inp = np.concatenate(block_metrics, axis=1)
    if np.isnan(first_match_rank).all():
        raise UserError(
            f"no query has a true match in the gallery ({EXCLUSION_RULES[protocol.rule]})"
        )
    return RetrievalMetrics(ap, trapezoid_ap, first_match_rank, inp, protocol)


def _sort_rows(block: Tensor) -> Tensor:
    if block.is_cuda:
        return block.sort().values
    # NumPy sorts values in place with SIMD, many times faster than torch, which also argsorts.
    thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(np.ndarray.sort, np.array_split(block.numpy(), thread_count)))
    return block


def _compute_query_metrics(impostor_counts: np.ndarray, match_counts: np.ndarray) -> np.ndarray:
    """Return the array fields of `RetrievalMetrics` [4, n].

    `impostor_counts` [n, M] has the number of impostors that rank above each true match. Row i
    has `match_counts[i]` valid entries.
    """
    hit_counts = np.arange(1, impostor_counts.shape[1] + 1)
    ranks, is_valid = impostor_counts + hit_counts, hit_counts <= match_counts[:, None]
    precision = hit_counts / ranks
    previous_precision = np.where(ranks == 1, 1, (hit_counts - 1) / np.maximum(ranks - 1, 1))
    metrics = np.stack(
        [
            precision.sum(1, where=is_valid) / match_counts.clip(1),
            ((precision + previous_precision) / 2).sum(1, where=is_valid) / match_counts.clip(1),
            ranks[:, 0],
            match_counts / ranks[np.arange(len(match_counts)), match_counts - 1],
        ]
    )
    return np.where(match_counts > 0, metrics, np.nan)


def merge_summaries(summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Merge the `summaries` of datasets, by name. A single summary is returned unchanged.

    Metrics are averaged, counts are summed, `rule` is the least strict, and `sources` holds
    `summaries`.
    """
    values = list(summaries.values())
    if len(values) == 1:
        return values[0]
    totals = {key: sum(summary[key] for summary in values) for key in values[0] if key != "rule"}
    means = {key: total / len(values) for key, total in totals.items() if isinstance(total, float)}
    rule = max((summary["rule"] for summary in values), key=list(EXCLUSION_RULES).index)
    return totals | means | {"rule": rule, "sources": summaries}
