"""k-reciprocal re-ranking (Zhong et al. 2017) on sparse neighbour lists, and query expansion."""

import warnings

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from greyreid.core.retrieval.neighbours import build_knn_graph
from greyreid.core.retrieval.similarity import (
    SimilarityBlocks,
    compute_inverse_norms,
    find_top_k,
    iter_cosine_blocks,
)
from greyreid.kernels.l2_norm import l2_normalize

JACCARD_CHUNK_SIZE = 2**20  # terms of the Jaccard intersection that are in memory at once


def iter_reranked_blocks(
    query: Tensor, gallery: Tensor, k1: int = 20, k2: int = 6, weight: float = 0.3
) -> SimilarityBlocks:
    """Yield 1 − the re-ranked distance, in blocks as `iter_cosine_blocks` does.

    Args:
        query: Features [Q, D].
        gallery: Features [G, D].
        k1: The size of the neighbourhood in which reciprocity is tested.
        k2: The number of neighbours whose encodings are averaged.
        weight: λ, the weight of the original distance against the Jaccard distance.
    """
    encodings, max_distances = _compute_encodings(query, gallery, k1, k2)
    query_encodings, inverted_index = encodings[: len(query)], encodings[len(query) :].T.tocsr()
    term_counts = csr_array(query_encodings, dtype=bool) @ np.diff(inverted_index.indptr)
    chunk_size = max(1, JACCARD_CHUNK_SIZE // max(len(gallery), int(term_counts.max())))
    for rows, block in iter_cosine_blocks(query, gallery):
        block.sub_(1).mul_(weight / max_distances[rows, None]).add_(weight)
        for start in range(0, len(block), chunk_size):
            chunk = block[start : start + chunk_size]
            intersection = _compute_intersection(
                query_encodings[rows.start + start : rows.start + start + len(chunk)],
                inverted_index,
            )
            overlap = torch.from_numpy(intersection).to(block.device)
            chunk.addcdiv_(overlap, 2 - overlap, value=1 - weight)  # 1 − the Jaccard distance
        yield rows, block


def expand_queries(query: Tensor, gallery: Tensor, count: int) -> Tensor:
    """Return the sum [Q, D] of each normalised query and its `count` nearest gallery features."""
    expanded = l2_normalize(query)
    for column in find_top_k(query, gallery, count)[1].T:
        expanded += l2_normalize(gallery[column])
    return expanded


def _compute_encodings(
    query: Tensor, gallery: Tensor, k1: int, k2: int
) -> tuple[csr_array, Tensor]:
    """Return each image's k-reciprocal feature (equations 7, 11) and maximum cosine distance."""
    # Files are often sorted by identity. Shuffling keeps ties from favouring the true match.
    row_count = len(query) + len(gallery)
    generator = torch.Generator().manual_seed(0)
    permutation = torch.randperm(row_count, generator=generator).to(query.device)
    features, scales = query.new_empty(row_count, query.shape[1]), query.new_empty(row_count)
    for role, rows, indices in zip(
        ("query", "gallery"),
        (query, gallery),
        permutation.split([len(query), len(gallery)]),
        strict=True,
    ):
        features[indices], scales[indices] = rows, compute_inverse_norms(rows, role)
    features *= scales[:, None]

    neighbour_indices, min_cosines = build_knn_graph(features, min(row_count, max(k1 + 1, k2)))
    neighbours, max_distances = neighbour_indices.cpu().numpy(), (1 - min_cosines).clamp_min(1e-6)
    weights = _expand_reciprocal_sets(neighbours, k1)
    distances = (
        1 - _compute_sparse_cosines(weights, features)
    ) / max_distances.cpu().numpy().repeat(np.diff(weights.indptr))
    weights.data = np.exp(-distances.clip(0, 1))
    weights.data /= weights.sum(1).repeat(np.diff(weights.indptr))
    expansion_neighbours = neighbours[permutation.cpu().numpy(), :k2]
    return _build_adjacency(
        expansion_neighbours, 1 / expansion_neighbours.shape[1]
    ) @ weights, max_distances[permutation]


def _expand_reciprocal_sets(neighbours: np.ndarray, k1: int) -> csr_array:
    """Add to each reciprocal set its members' sets that it overlaps by over 2/3 (equation 4)."""
    k1_graph, half_k1_graph = (
        _build_adjacency(neighbours[:, : k + 1]) for k in (k1, round(k1 / 2))
    )
    reciprocal, half_reciprocal = k1_graph * k1_graph.T, half_k1_graph * half_k1_graph.T
    candidates = (reciprocal @ half_reciprocal.T) * reciprocal
    candidates.data = (3 * candidates.data > 2 * half_reciprocal.sum(1)[candidates.indices]).astype(
        np.float32
    )
    candidates.eliminate_zeros()
    return (reciprocal + candidates @ half_reciprocal).sorted_indices()


def _build_adjacency(neighbours: np.ndarray, value: float = 1) -> csr_array:
    """Return a sparse matrix [n, n] with `value` at each row's `neighbours` [n, k]."""
    n, k = neighbours.shape
    starts, values = np.arange(n + 1, dtype=np.int32) * k, np.full(n * k, value, np.float32)
    return csr_array((values, neighbours.astype(np.int32).ravel(), starts), shape=(n, n))


def _compute_sparse_cosines(pairs: csr_array, features: Tensor) -> np.ndarray:
    """Return the inner products of the normalised `features` at the stored entries of `pairs`."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # sparse is "in beta"
        starts, columns, values = map(torch.from_numpy, (pairs.indptr, pairs.indices, pairs.data))
        pattern = torch.sparse_csr_tensor(starts, columns, values, pairs.shape).to(features.device)
        return (
            torch.sparse.sampled_addmm(pattern, features, features.T, beta=0).values().cpu().numpy()
        )


def _compute_intersection(query_encodings: csr_array, inverted_index: csr_array) -> np.ndarray:
    """Return Σₖ min(query[k], gallery[k]) for all pairs, through the gallery's inverted index."""
    postings = inverted_index[query_encodings.indices]
    minima = np.minimum(postings.data, query_encodings.data.repeat(np.diff(postings.indptr)))
    shape = (query_encodings.shape[0], inverted_index.shape[1])
    # Joining each query's rows into one leaves repeated columns, which `toarray` adds up.
    return csr_array(
        (minima, postings.indices, postings.indptr[query_encodings.indptr]), shape=shape
    ).toarray()
