"""The k-nearest-neighbour graph of one set of features. Each pair is computed once."""

import torch
from torch import Tensor

from greyreid.kernels.products import compute_inner_products

TILE_SIZES = {"cpu": 1024, "cuda": 8192}  # rows, by device type


def build_knn_graph(
    features: Tensor, count: int, signs: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find each row's `count` nearest rows by inner product.

    Args:
        features: L2-normalised features [N, D].
        count: The number of neighbours, including the row itself.
        signs: Optional weights [D] of the terms of each inner product.

    Returns:
        The neighbours' indices [N, count], the row itself first; and each row's minimum cosine [N].
    """
    tile_size = TILE_SIZES.get(features.device.type, 1024)
    tiles = [slice(start, start + tile_size) for start in range(0, len(features), tile_size)]
    best_values = features.new_full((len(features), count), -torch.inf)
    neighbours = torch.zeros_like(best_values, dtype=torch.int64)
    min_cosines = features.new_ones(len(features))

    def merge_candidates(rows: slice, values: Tensor, indices: Tensor) -> None:
        best_values[rows], top_indices = torch.cat([best_values[rows], values], dim=1).topk(count)
        neighbours[rows] = torch.cat([neighbours[rows], indices], dim=1).gather(1, top_indices)

    def apply_signs(rows: slice) -> Tensor:
        return features[rows] if signs is None else features[rows] * signs

    for rows in tiles:
        cosines = compute_inner_products(apply_signs(rows), features[rows])
        min_cosines[rows] = cosines.amin(1)
        values, local_indices = cosines.fill_diagonal_(torch.inf).topk(min(count, len(cosines)))
        merge_candidates(rows, values, local_indices + rows.start)
    # Each row's k-th best cosine is now a threshold. Only the few pairs above it are sorted.
    for i, rows in enumerate(tiles):
        left = apply_signs(rows)
        for columns in tiles[i + 1 :]:
            cosines = compute_inner_products(left, features[columns])
            min_cosines[rows] = min_cosines[rows].minimum(cosines.amin(1))
            min_cosines[columns] = min_cosines[columns].minimum(cosines.amin(0))
            thresholds = best_values[rows, -1:].minimum(best_values[columns, -1].contiguous())
            row_indices, column_indices = (cosines > thresholds).nonzero().T
            values = cosines[row_indices, column_indices]
            for tile, local_indices, indices in [
                (rows, row_indices, column_indices + columns.start),
                (columns, column_indices, row_indices + rows.start),
            ]:
                tables = _group_by_row(local_indices, values, indices, best_values[tile, -1])
                merge_candidates(tile, *tables)
    return neighbours, min_cosines


def _group_by_row(
    rows: Tensor, values: Tensor, indices: Tensor, thresholds: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the `values` above their row's threshold [R] and their `indices`, as [R, K]."""
    selected = (values > thresholds[rows]).nonzero()[:, 0]
    rows, order = rows[selected].sort()
    local_indices = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    value_table = values.new_full(
        (len(thresholds), int(local_indices.max()) + 1 if len(rows) else 0), -torch.inf
    )
    index_table = torch.zeros_like(value_table, dtype=torch.int64)
    value_table[rows, local_indices], index_table[rows, local_indices] = (
        values[selected[order]],
        indices[selected[order]],
    )
    return value_table, index_table
