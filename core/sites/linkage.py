"""Average linkage on sparse lists of neighbours.

All groups that are each other's best merge at once, which gives the same dendrogram as merging one
pair at a time (Sumengen et al. 2021). Tracks that overlap in time in one camera never merge.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from greyreid.core.sites.similarity import TrackSimilarity
from greyreid.core.sites.tracks import Tracks

MAX_SCORE = 0.99999  # corrections can raise a score past 1, but a threshold of 1 links nothing


@dataclass(frozen=True)
class Dendrogram:
    """Merges, by descending score. Each row has a column for each of the two groups."""

    track_count: int
    scores: np.ndarray  # [M]: the mean over the pairs of tracks that a merge joins
    members: np.ndarray  # [M, 2]: a track of the group
    sizes: np.ndarray  # [M, 2]
    children: np.ndarray  # [M, 2]: the merge that made the group, or −1 for a single track

    def cut_at(self, threshold: float) -> np.ndarray:
        """Return each track's group label [T] after the merges that reach `threshold`."""
        left, right = self.members[self.scores >= threshold].T
        graph = coo_array((np.ones(len(left)), (left, right)), shape=(self.track_count,) * 2)
        return connected_components(graph, directed=False)[1].astype(np.int64)


def run_average_linkage(
    similarity: TrackSimilarity, bonus: csr_array, tracks: Tracks, min_score: float
) -> Dendrogram:
    """Merge groups of `tracks` while their mean score reaches `min_score`.

    A pair's score is its `similarity`, which this overwrites, plus its entry in the symmetric
    matrix `bonus` [T, T].
    """
    linkage, rounds = _SparseAverageLinkage(similarity, bonus, tracks, min_score), []
    while merges := linkage.merge_mutual_best():
        rounds.append(merges)
    empty = np.empty(0), *[np.empty((0, 2), int)] * 3
    scores, members, sizes, children = map(np.concatenate, zip(empty, *rounds, strict=True))
    order = np.argsort(-scores, kind="stable")
    sorted_children = np.append(np.argsort(order), -1)[children[order]]
    scores = scores[order].clip(max=MAX_SCORE)
    return Dendrogram(len(tracks), scores, members[order], sizes[order], sorted_children)


class _SparseAverageLinkage:
    """The groups so far, each under the index of one of its tracks, and the edges between them."""

    def __init__(
        self, similarity: TrackSimilarity, bonus: csr_array, tracks: Tracks, min_score: float
    ) -> None:
        self.similarity, self.tracks, self.min_score = similarity, tracks, min_score
        self.bonus_sums = bonus  # between groups, over their pairs of tracks
        count = len(tracks)
        self.group_indices, self.sizes = np.arange(count), np.ones(count, int)
        self.last_scores, self.last_merges = np.full(count, np.inf), np.full(count, -1)
        self.merge_count = 0
        scores = similarity.neighbour_scores
        # About the best score that a group may have with one to which it has no edge.
        self.upper_bounds, self.has_grown = scores.min(1), np.zeros(count, bool)
        self.edges, self.edge_scores = np.empty((2, 0), int), np.empty(0, np.float32)
        self._add_edges(np.arange(count), similarity.neighbours, scores)

    def merge_mutual_best(self) -> tuple[np.ndarray, ...]:
        """Run one round. Return the columns of `Dendrogram` for its merges, or () at the end."""
        self._refresh_neighbours()
        if not len(self.edge_scores):
            return ()
        selected = self._find_mutual_best()
        allowed = selected[~self._find_overlaps(self.edges[:, selected])]
        targets, sources = pairs = self.edges[:, allowed]
        scores = np.minimum(self.edge_scores[allowed], self.last_scores[pairs].min(0))
        merges = scores, pairs.T, self.sizes[pairs].T, self.last_merges[pairs].T

        weights = self.sizes[sources] / self.sizes[pairs].sum(0)
        self.similarity.average_rows(targets, sources, weights)
        bounds = self.upper_bounds
        bounds[targets] += weights * (bounds[sources] - bounds[targets])
        self.sizes[targets] += self.sizes[sources]
        self.last_scores[targets] = scores
        self.last_merges[targets] = self.merge_count + np.arange(len(targets))
        self.has_grown[targets], self.has_grown[sources] = True, False
        self.merge_count += len(targets)
        self.edge_scores[selected] = -np.inf
        self._move_edges(targets, sources)
        return merges

    def _get_best_scores(self) -> np.ndarray:
        best = np.full(len(self.sizes), self.min_score, np.float32)
        for side in self.edges:
            np.maximum.at(best, side, self.edge_scores)
        return best

    def _find_mutual_best(self) -> np.ndarray:
        """Return the edges that are the best at both ends. Of equal edges, the first counts."""
        is_best = self.edge_scores == self._get_best_scores()[self.edges]
        first = np.full(len(self.sizes), len(self.edge_scores))
        for side, indices in zip(self.edges, map(np.flatnonzero, is_best), strict=True):
            np.minimum.at(first, side[indices], indices)
        mutual = np.flatnonzero(is_best.all(0))
        return mutual[(first[self.edges[:, mutual]] == mutual).all(0)]

    def _find_overlaps(self, pairs: np.ndarray) -> np.ndarray:
        """Return which pairs of groups [2, P] would put one identity in a camera twice at once."""
        pair_indices = np.full(len(self.sizes), -1)
        pair_indices[pairs] = np.arange(pairs.shape[1])
        pair_indices, (starts, ends) = pair_indices[self.group_indices], self.tracks.spans.T
        timed = np.flatnonzero((pair_indices >= 0) & ~np.isnan(starts))
        cameras = self.tracks.cameras
        timed = timed[np.lexsort((starts[timed], cameras[timed], pair_indices[timed]))]
        a, b = timed[:-1], timed[1:]  # where any two overlap, two neighbours in time do
        overlaps = (
            (pair_indices[a] == pair_indices[b])
            & (cameras[a] == cameras[b])
            & (starts[b] <= ends[a])
        )
        return np.bincount(pair_indices[a[overlaps]], minlength=pairs.shape[1]) > 0

    def _move_edges(self, targets: np.ndarray, sources: np.ndarray) -> None:
        """Move the edges of `sources` to `targets`, and score the merged groups' edges again."""
        new_indices, has_merged = np.arange(len(self.sizes)), np.zeros(len(self.sizes), bool)
        new_indices[sources], has_merged[targets] = targets, True
        self.group_indices, edges = new_indices[self.group_indices], new_indices[self.edges]
        sums = self.bonus_sums.tocoo()
        self.bonus_sums = csr_array(
            (sums.data, (new_indices[sums.row], new_indices[sums.col])), sums.shape
        )
        is_moved = has_merged[edges].any(0)
        moved = edges[:, is_moved][:, self._find_distinct(edges[:, is_moved])]
        moved_scores = self.similarity.score_pairs(*moved) + self._get_mean_bonus(moved)
        self._set_edges(
            np.hstack([edges[:, ~is_moved], moved]),
            np.hstack([self.edge_scores[~is_moved], moved_scores]),
        )

    def _refresh_neighbours(self) -> None:
        """Search again for groups whose lists are exhausted; otherwise large identities split."""
        rows = np.flatnonzero(self.has_grown & (self.upper_bounds > self._get_best_scores()))
        if len(rows):
            groups = np.flatnonzero(self.group_indices == np.arange(len(self.sizes)))
            scores, neighbours = self.similarity.find_nearest(rows, groups)
            self.upper_bounds[rows], self.has_grown[rows] = scores.min(1), False
            self._add_edges(rows, neighbours, scores)

    def _add_edges(self, rows: np.ndarray, neighbours: np.ndarray, scores: np.ndarray) -> None:
        added = np.stack([np.repeat(rows, neighbours.shape[1]), neighbours.ravel()])
        edges = np.hstack([self.edges, added])
        edge_scores = np.hstack([self.edge_scores, scores.ravel() + self._get_mean_bonus(added)])
        distinct = self._find_distinct(edges)
        self._set_edges(edges[:, distinct], edge_scores[distinct])

    def _set_edges(self, edges: np.ndarray, scores: np.ndarray) -> None:
        keep_mask = scores >= np.float32(self.min_score)
        self.edges, self.edge_scores = edges[:, keep_mask], scores[keep_mask]

    def _get_mean_bonus(self, edges: np.ndarray) -> np.ndarray:
        if not edges.size:  # SciPy would return a sparse array
            return np.empty(0, np.float32)
        return (self.bonus_sums[edges[0], edges[1]] / self.sizes[edges].prod(0)).astype(np.float32)

    def _find_distinct(self, edges: np.ndarray) -> np.ndarray:
        """Return the index of the first edge between each two different groups."""
        keys = edges.min(0) * len(self.sizes) + edges.max(0)
        first_indices = np.unique(keys, return_index=True)[1]
        return first_indices[edges[0, first_indices] != edges[1, first_indices]]
