"""The score of two tracks, as an inner product, so that it averages over groups of tracks.

A score is the tracks' cosine, with two corrections:

- Impostors in one camera are more similar, so a pair within a camera is penalised.
- A track in common clothes is near many others. It loses what its neighbourhood scores above the
  median neighbourhood, and a rare outfit gains (CSLS; Conneau et al. 2018).

The constants are relative scores, on which the mean cosine is 0 and identical features have 1.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from greyreid.core.retrieval.neighbours import build_knn_graph
from greyreid.kernels.products import compute_inner_products

NEIGHBOUR_COUNT = 32

_SAME_CAMERA_PENALTY = 0.2
_EXCLUDING_PENALTY = 4  # exceeds any difference in cosine
_CANDIDATE_COUNT = 48  # of `build_pair`, which selects the cross-camera neighbours among them
_MAX_CAMERA_COLUMNS = 256  # further cameras share columns
_FIRST_RANK = 3  # a neighbourhood is the ranks k to 2k, for k = 3, 6, 12, …
_RANK_PENALTY = 0.05  # per unit of log(k); see `_compute_hubness`
_MAX_RARITY_BONUS = 0.12  # where most tracks are frequent visitors', all others would seem rare
_MIN_TRACKS_FOR_HUBNESS = 24  # with fewer, the nearest ranks hold no hard negatives
_COHORT_SIZE = 512
_PAIR_CHUNK_VALUES = 2**18  # a larger chunk overflows the CPU cache
_TILE_SIZE = 1024


@dataclass(frozen=True)
class ScoreStatistics:
    """The distribution of a site's scores, which impostor pairs dominate."""

    mean_cosine: float
    std: float  # of the relative scores of all pairs
    track_count: int
    transit_evidence: float = 0  # the mean over tracks of their largest log-likelihood ratio

    @property
    def scale(self) -> float:
        return max(1 - self.mean_cosine, 1e-6)

    @property
    def score_per_nat(self) -> float:
        """The rise in score that makes a track's nearest impostor e times rarer."""
        return self.scale * self.std / max(1, float(get_expected_maximum(self.track_count)))

    def to_relative(self, scores: np.ndarray) -> np.ndarray:
        return (scores - self.mean_cosine) / self.scale

    def to_absolute(self, relative_score: float) -> float:
        return self.mean_cosine + self.scale * relative_score


@dataclass
class TrackSimilarity:
    """The score of rows a and b is the sum of `signs` × `vectors[a]` × `vectors[b]`."""

    vectors: Tensor
    signs: Tensor
    neighbours: np.ndarray  # [T, up to NEIGHBOUR_COUNT]: each track's nearest other tracks
    statistics: ScoreStatistics
    neighbour_scores: np.ndarray = field(init=False)  # with `neighbours`, before any averaging

    def __post_init__(self) -> None:
        rows = np.repeat(np.arange(len(self.neighbours)), self.neighbours.shape[1])
        scores = self.score_pairs(rows, self.neighbours.ravel())
        self.neighbour_scores = scores.reshape(self.neighbours.shape)

    @classmethod
    def from_features(
        cls,
        features: Tensor,
        cameras: np.ndarray,
        device: torch.device | str = "cpu",
        same_camera_penalty: float = _SAME_CAMERA_PENALTY,
    ) -> Self:
        """Index the unit `features` [T, D] of at least two tracks, with camera indices [T]."""
        vectors, signs, statistics = _build_vectors(features, cameras, device, same_camera_penalty)
        neighbours = _search_neighbours(vectors, signs, NEIGHBOUR_COUNT)
        return cls._from_neighbours(vectors, signs, neighbours, statistics)

    @classmethod
    def build_pair(cls, features: Tensor, cameras: np.ndarray) -> tuple[Self, Self]:
        """Return `from_features` at the default same-camera penalty, and at one that excludes
        same-camera pairs. The two share one neighbour search, which dominates their cost."""
        vectors, signs, statistics = _build_vectors(features, cameras, "cpu", _SAME_CAMERA_PENALTY)
        candidates = _search_neighbours(vectors, signs, _CANDIDATE_COUNT)
        default = cls._from_neighbours(vectors, signs, candidates[:, :NEIGHBOUR_COUNT], statistics)

        vectors, signs, statistics = _build_vectors(features, cameras, "cpu", _EXCLUDING_PENALTY)
        neighbours = _select_cross_camera_neighbours(vectors, signs, candidates, cameras)
        return default, cls._from_neighbours(vectors, signs, neighbours, statistics)

    @classmethod
    def _from_neighbours(
        cls, vectors: Tensor, signs: Tensor, neighbours: Tensor, statistics: ScoreStatistics
    ) -> Self:
        """Measure the scores' spread, and write the hubness correction into `vectors`."""
        similarity = cls(vectors, signs, neighbours.cpu().numpy(), statistics)
        ranks, levels, std = similarity._measure_neighbourhoods()
        similarity.statistics = replace(statistics, std=max(std / statistics.scale, 1e-6))
        if len(vectors) >= _MIN_TRACKS_FOR_HUBNESS:
            half = _compute_hubness(levels, ranks, statistics.scale) / 2
            # (1 − a)(1 − b) / 2 − (1 + a)(1 + b) / 2 = −a − b
            vectors[:, -2:] = torch.stack([1 + half, 1 - half], dim=1) / 2**0.5
            similarity.neighbour_scores -= (half[:, None] + half[neighbours]).cpu().numpy()
        return similarity

    def score_pairs(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the scores [P] of the rows `left` [P] with the rows `right` [P]."""
        scores, step = np.empty(len(left), np.float32), _PAIR_CHUNK_VALUES // len(self.signs)
        for start in range(0, len(left), step):
            a, b = (self._get_rows(side[start : start + step]) for side in (left, right))
            scores[start : start + step] = (a.mul_(b) @ self.signs).cpu().numpy()
        return scores

    def find_nearest(
        self, rows: np.ndarray, candidates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the top scores of each of `rows`, and their rows among `candidates`."""
        chunks = np.array_split(rows, len(rows) // _TILE_SIZE + 1)
        results = [self._find_nearest(chunk, candidates) for chunk in chunks]
        scores, indices = (torch.cat(part).cpu().numpy() for part in zip(*results, strict=True))
        return scores, candidates[indices]

    def average_rows(self, targets: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> None:
        """Interpolate the rows `targets` towards the rows `sources` by `weights`, in place."""
        column = self.vectors.new_tensor(weights)[:, None]
        self.vectors[targets] = self._get_rows(targets).lerp_(self._get_rows(sources), column)

    def _measure_neighbourhoods(self) -> tuple[Tensor, Tensor, float]:
        """Return ranks k [K], each track's mean score at the ranks k to 2k [T, K], and the
        standard deviation of all scores.

        Ranks past `neighbours` are estimated from a random cohort of tracks.
        """
        count = len(self.vectors)
        cohort = np.random.default_rng(0).permutation(count)[:_COHORT_SIZE]
        cohort_vectors, rank_scale = self._get_rows(cohort) * self.signs, count / len(cohort)
        all_ranks = [_FIRST_RANK * 2**power for power in range(6)]
        near_ranks = [k for k in all_ranks[:2] if 4 * k <= count] or [1 + count // 8]
        far_ranks = [k for k in all_ranks if k * rank_scale >= 12 and 4 * k <= len(cohort)]
        far_levels, moments = [], torch.zeros(3, dtype=torch.float64)
        for start in range(0, count, _TILE_SIZE):
            scores = compute_inner_products(
                self.vectors[start : start + _TILE_SIZE], cohort_vectors
            )
            rows = np.arange(start, start + len(scores))
            is_self = torch.as_tensor(rows[:, None] == cohort, device=scores.device)
            others = scores[~is_self].sub_(self.statistics.mean_cosine)
            moments += torch.tensor([len(others), others.sum(), others.square().sum()])
            best = scores.masked_fill_(is_self, -torch.inf).topk(2 * max(far_ranks, default=0))
            far_levels.append(_average_ranks(best.values, far_ranks))
        near_levels = _average_ranks(self.vectors.new_tensor(self.neighbour_scores), near_ranks)
        ranks = self.vectors.new_tensor([*near_ranks, *(k * rank_scale for k in far_ranks)])
        variance = moments[2] / moments[0] - (moments[1] / moments[0]) ** 2
        levels = torch.cat([near_levels, torch.cat(far_levels)], dim=1)
        return ranks, levels, float(variance.relu().sqrt())

    def _find_nearest(self, rows: np.ndarray, candidates: np.ndarray) -> tuple[Tensor, Tensor]:
        queries, values, indices = self._get_rows(rows) * self.signs, [], []
        for start in range(0, len(candidates), _TILE_SIZE):
            scores = compute_inner_products(
                queries, self._get_rows(candidates[start : start + _TILE_SIZE])
            )
            best = scores.topk(min(NEIGHBOUR_COUNT + 1, scores.shape[1]))
            values.append(best.values)
            indices.append(best.indices + start)
        best = torch.cat(values, dim=1).topk(min(NEIGHBOUR_COUNT + 1, len(candidates)))
        return best.values, torch.cat(indices, dim=1).gather(1, best.indices)

    def _get_rows(self, rows: np.ndarray) -> Tensor:
        return self.vectors.index_select(0, torch.as_tensor(rows, device=self.vectors.device))


def get_expected_maximum(counts: np.ndarray | int) -> np.ndarray:
    """Return about the largest of `counts` standard normal values."""
    return -ndtri(1 / (counts + 1))


def _build_vectors(
    features: Tensor, cameras: np.ndarray, device: torch.device | str, same_camera_penalty: float
) -> tuple[Tensor, Tensor, ScoreStatistics]:
    """Return the `vectors`, `signs` and initial `statistics` of a `TrackSimilarity`.

    The columns are the features, one for each camera, and two that are reserved for hubness.
    """
    count, dim = features.shape
    mean = float((features.sum(0).double().square().sum() - count) / (count * (count - 1)))
    statistics = ScoreStatistics(mean, 0, count)
    column_count = min(int(cameras.max()) + 1, _MAX_CAMERA_COLUMNS)
    vectors = torch.zeros(count, dim + column_count + 2, device=device)
    signs = torch.tensor([1.0] * dim + [-1.0] * column_count + [-1.0, 1.0], device=device)
    vectors[:, :dim] = features
    if len(np.unique(cameras)) > 1:
        penalty = same_camera_penalty * statistics.scale
        vectors[np.arange(count), dim + cameras % column_count] = penalty**0.5
    return vectors, signs, statistics


def _search_neighbours(vectors: Tensor, signs: Tensor, count: int) -> Tensor:
    """Return each row's nearest other rows [T, up to `count`], the nearest first."""
    return build_knn_graph(vectors, min(len(vectors), count + 1), signs)[0][:, 1:]


def _select_cross_camera_neighbours(
    vectors: Tensor, signs: Tensor, candidates: Tensor, cameras: np.ndarray
) -> Tensor:
    """Return the neighbours under `vectors`, whose same-camera penalty is the excluding one.

    `candidates` [T, K] are the neighbours at a lower penalty. A penalty does not reorder the tracks
    of other cameras, so only rows with too few of those among their candidates are searched again.
    """
    if len(np.unique(cameras)) == 1:  # there is no penalty
        return candidates[:, :NEIGHBOUR_COUNT]
    columns = torch.from_numpy(cameras % _MAX_CAMERA_COLUMNS)
    is_penalized = columns[candidates] == columns[:, None]
    order = is_penalized.byte().argsort(dim=1, stable=True)
    neighbours = candidates.gather(1, order[:, :NEIGHBOUR_COUNT])
    if candidates.shape[1] == len(vectors) - 1:  # every track is a candidate
        return neighbours
    (incomplete_rows,) = torch.where((~is_penalized).sum(1) < NEIGHBOUR_COUNT)
    if 2 * len(incomplete_rows) > len(vectors):  # a symmetric search computes half of the products
        return _search_neighbours(vectors, signs, NEIGHBOUR_COUNT)
    for start in range(0, len(incomplete_rows), _TILE_SIZE):
        rows = incomplete_rows[start : start + _TILE_SIZE]
        scores = compute_inner_products(vectors[rows] * signs, vectors)
        scores[torch.arange(len(rows)), rows] = -torch.inf
        neighbours[rows] = scores.topk(NEIGHBOUR_COUNT).indices
    return neighbours


def _average_ranks(sorted_scores: Tensor, ranks: list[int]) -> Tensor:
    """Return [T, len(ranks)]: for each k, the mean of `sorted_scores` [T, N] at ranks k to 2k."""
    levels = sorted_scores.new_empty(len(sorted_scores), len(ranks))
    for column, rank in enumerate(ranks):
        levels[:, column] = sorted_scores[:, rank - 1 : 2 * rank].mean(1)
    return levels


def _compute_hubness(levels: Tensor, ranks: Tensor, scale: float) -> Tensor:
    """Return how far each track's neighbourhood scores above the median track's [T].

    A frequent visitor's nearest ranks hold tracks of the same identity, not hard negatives.
    The excess is therefore the least over all `ranks`, with a penalty on the distant ones.
    """
    excess = levels - levels.median(0).values + _RANK_PENALTY * scale * (ranks / ranks[0]).log()
    hubness = excess.amin(1)
    return (hubness - hubness.median()).clamp_min(-_MAX_RARITY_BONUS * scale)
