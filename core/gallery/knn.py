"""Exact nearest-neighbour search that reads few of the float32 features.

The cosine of two int8 codes differs from the exact cosine by at most the norms of their
quantisation residuals. That gives each row an upper bound, and only the rows whose bound reaches a
lower bound of the k-th best similarity need their exact cosine.
"""

import numpy as np
import torch

from greyreid.core.gallery.vectors import Vectors, quantize_int8
from greyreid.core.retrieval.similarity import find_top_k
from greyreid.core.runtime.workers import map_in_threads

# With more queries, one pass over the features is faster than one pass each over the codes.
MAX_QUERIES_FOR_INT8 = 8
MIN_VALUES_FOR_INT8 = 2**22
TILE_VALUES = 2**24
_FLOAT32_TOLERANCE = 1e-5


def find_nearest_slots(
    vectors: Vectors, mask: np.ndarray, queries: torch.Tensor, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` highest similarities of each of `queries` [Q, D], and their slots.

    Only the slots where `mask` is true are ranked. Both results are [Q, min(count, mask.sum())].
    """
    row_count = np.count_nonzero(mask)
    is_large = row_count * queries.shape[1] >= MIN_VALUES_FOR_INT8
    is_dense = row_count > max(len(mask) / 16, count)
    if vectors.codes is None or len(queries) > MAX_QUERIES_FOR_INT8 or not (is_large and is_dense):
        return _search_exact(vectors, np.flatnonzero(mask), queries, count)
    results = [_search_pruned(vectors, mask, query, count) for query in queries.cpu().split(1)]
    similarities, slots = zip(*results, strict=True)
    return np.concatenate(similarities), np.concatenate(slots)


def _search_pruned(
    vectors: Vectors, mask: np.ndarray, query: torch.Tensor, count: int
) -> tuple[np.ndarray, np.ndarray]:
    upper_bounds = _compute_upper_bounds(vectors, mask, query.numpy())
    # The maxima of strided groups select likely candidates without sorting all bounds.
    group_count = min(len(upper_bounds), max(2048, 16 * count))
    grouped_length = len(upper_bounds) // group_count * group_count
    group_maxima = upper_bounds[:grouped_length].reshape(-1, group_count).max(0)
    cutoff = np.sort(group_maxima)[-min(group_count, 4 * count)]
    candidates = np.flatnonzero((upper_bounds >= cutoff) & mask)
    lower_bound = _search_exact(vectors, candidates, query, count)[0].min()
    slots = np.flatnonzero(upper_bounds >= lower_bound - _FLOAT32_TOLERANCE)
    return _search_exact(vectors, slots, query, count)


def _compute_upper_bounds(vectors: Vectors, mask: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return an upper bound of each slot's cosine with `query` [1, D], or -inf outside `mask`."""
    import numkong  # neither PyTorch nor NumPy has a fast int8 product on every CPU

    codes, statistics = vectors.codes, vectors.code_statistics
    assert codes is not None and statistics is not None
    query_codes, ((query_scale, query_residual),) = quantize_int8(query)
    upper_bounds = np.empty(len(codes), np.float32)
    thread_count = torch.get_num_threads()
    tile_size = max(1, min(TILE_VALUES // codes.shape[1], -(-len(codes) // thread_count)))

    def fill_tile(start: int) -> None:
        rows = slice(start, start + tile_size)
        tile = upper_bounds[rows]
        numkong.cdist(query_codes, codes[rows], metric="dot", out=tile[None])
        tile *= query_scale * statistics[rows, 0]
        tile += (1 + query_residual) * statistics[rows, 1] + query_residual
        tile[~mask[rows]] = -np.inf

    starts = range(0, len(codes), tile_size)
    list(map_in_threads(fill_tile, starts, thread_count, prefetch_depth=len(codes)))
    return upper_bounds


def _search_exact(
    vectors: Vectors, slots: np.ndarray, queries: torch.Tensor, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rank the ascending `slots` by their float32 features, one tile at a time."""
    best_values = queries.new_empty(len(queries), 0)
    best_slots, tile_size = best_values.long(), max(1, TILE_VALUES // queries.shape[1])
    for start in range(0, len(slots), tile_size):
        tile = slots[start : start + tile_size]
        is_contiguous = tile[-1] - tile[0] == len(tile) - 1
        features = vectors.features[slice(tile[0], tile[-1] + 1) if is_contiguous else tile]
        gallery_features = torch.from_dlpack(features).to(queries.device)
        values, indices = find_top_k(queries, gallery_features, count)
        best_values = torch.cat([best_values, values], dim=1)
        tile_slots = torch.from_numpy(tile).to(queries.device)[indices]
        best_slots = torch.cat([best_slots, tile_slots], dim=1)
        best_values, top_indices = best_values.topk(min(count, best_values.shape[1]))
        best_slots = best_slots.gather(1, top_indices)
    return best_values.clamp(-1, 1).cpu().numpy(), best_slots.cpu().numpy()
