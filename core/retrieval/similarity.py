"""Cosine similarities between queries and a gallery, a block of queries at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from greyreid.core.retrieval.validation import make_invalid_norm_error
from greyreid.kernels.products import compute_inner_products

# Each block is a slice of n queries, and their similarities [n, G].
SimilarityBlocks = Iterator[tuple[slice, Tensor]]

MAX_BLOCK_VALUES = 2**26
MAX_BLOCK_QUERIES = 1024
CPU_TILE_COLUMNS = 2048


def compute_inverse_norms(features: Tensor, role: str) -> Tensor:
    """Return 1 / L2 norm [N] of `features` [N, D]. A zero or non-finite row raises `UserError`."""
    norms = torch.linalg.vector_norm(features, dim=1)
    (invalid_indices,) = torch.nonzero(~norms.isfinite() | (norms == 0), as_tuple=True)
    if len(invalid_indices):
        raise make_invalid_norm_error(len(invalid_indices), int(invalid_indices[0]), role)
    return 1 / norms


def _split_queries(query_count: int, gallery_size: int) -> list[slice]:
    block_size = max(1, min(MAX_BLOCK_QUERIES, MAX_BLOCK_VALUES // gallery_size))
    return [
        slice(start, min(start + block_size, query_count))
        for start in range(0, query_count, block_size)
    ]


def iter_cosine_blocks(query: Tensor, gallery: Tensor) -> SimilarityBlocks:
    """Yield the cosines of `query` [Q, D] with `gallery` [G, D], a block of queries at a time.

    Each block overwrites the previous one, and `gallery` is never copied.
    """
    query_scale = compute_inverse_norms(query, "query")
    gallery_scale = compute_inverse_norms(gallery, "gallery")
    blocks = _split_queries(len(query), len(gallery))
    buffer = query.new_empty(blocks[0].stop, len(gallery))
    tile_size = len(gallery) if query.is_cuda else CPU_TILE_COLUMNS
    for rows in blocks:
        normalized_queries = query[rows] * query_scale[rows, None]
        block = buffer[: len(normalized_queries)]
        for start in range(0, len(gallery), tile_size):
            columns = slice(start, start + tile_size)
            products = compute_inner_products(normalized_queries, gallery[columns])
            torch.mul(products, gallery_scale[columns], out=block[:, columns])
        yield rows, block


def find_top_k(query: Tensor, gallery: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's highest cosines [Q, min(count, G)], and their indices in `gallery`."""
    results = [
        block.topk(min(count, len(gallery))) for _, block in iter_cosine_blocks(query, gallery)
    ]
    return torch.cat([top.values for top in results]), torch.cat([top.indices for top in results])
