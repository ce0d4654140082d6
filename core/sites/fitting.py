"""Fits a site's linear projection to the features of its tracks, in four steps.

1. Centre the features, and attenuate the directions in which the cameras' means differ.
2. Whiten by the within-track covariance.
3. Pair tracks across cameras, and whiten by the covariance of the pairs' differences.
4. Amplify the directions with the largest between-identity variance.

Each step is shrunk by the amount of its evidence, so that few tracks or few pairs change little.
Training has done steps 2 to 4 for the source domain, where step 1 finds little to remove, so
they are also shrunk by the domain shift that step 1 measures.

Steps 3 and 4 pull the fitted pairs together, whether they are right or wrong. Pairs are therefore
scored by cross-fitting: each track is projected by a fit to the pairs that lie outside its fold.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from greyreid.core.models.adapted import DomainProjection
from greyreid.core.sites.features import TrackFeatures, compute_group_means
from greyreid.core.sites.linking import link_by_similarity
from greyreid.core.sites.pairing import find_likely_pairs
from greyreid.core.sites.similarity import TrackSimilarity
from greyreid.core.sites.tracks import Tracks
from greyreid.kernels.l2_norm import l2_normalize

_MAX_AXES = 1024
_ROUND_COUNT, _FOLD_COUNT = 3, 8
_PAIRING_PRECISION = 0.5  # a fit gains more from recall than it loses to wrong pairs
_CAMERA_NOISE_MARGIN = 1.2  # a variance between cameras counts from this multiple of its noise
_HALVING_VARIANCE = 2.5  # whitening halves it; variances are scaled to a mean of 1
_WITHIN_TRACK_WEIGHT = 0.3  # against pairs; a track shows little of what differs between cameras
_SATURATION_VARIANCE, _MIN_GAIN_SQUARED = 3, 0.05  # of step 4
# The evidence at which a step has half of its strength:
_HALF_TRACK_COUNT, _HALF_PAIR_COUNT, _HALF_IDENTITY_COUNT = 100, 50, 100
_HALF_SHIFT = 0.05  # the squared length that step 1 removes from a unit feature


@dataclass(frozen=True)
class ProjectionFit:
    """A fitted projection, and the amount of evidence behind each of its steps."""

    projection: DomainProjection
    camera_axis_count: int  # the directions in which cameras differ by more than noise
    multi_image_track_count: int
    linked_track_count: int  # at the precision that pairs are fitted to
    # Each from 0 to 1:
    novelty: float  # the domain shift, saturated; it scales steps 2 to 4
    track_strength: float  # of step 2
    pair_strength: float  # of step 3


def fit_projection(features: TrackFeatures, tracks: Tracks) -> ProjectionFit:
    """Fit the projection to `features`, for use on images that it was not fitted to."""
    fitter = _ProjectionFitter(features, tracks)
    pairs, linked_track_count = fitter.find_pairs()
    # The right singular vectors are a rotation, which changes no cosine.
    axes, gains, _ = torch.linalg.svd(fitter.camera_matrix @ fitter.fit_matrix(pairs))
    return ProjectionFit(
        DomainProjection(fitter.centre, (fitter.basis @ axes).T, gains),
        fitter.camera_axis_count,
        fitter.multi_image_track_count,
        linked_track_count,
        fitter.novelty,
        fitter.track_strength,
        _get_pair_strength(pairs),
    )


def project_out_of_sample(features: TrackFeatures, tracks: Tracks) -> Tensor:
    """Return the tracks' adapted unit features [T, R], each fitted to no pair that includes it."""
    fitter = _ProjectionFitter(features, tracks)
    return fitter.project_folds(fitter.find_pairs()[0])


class _ProjectionFitter:
    """Holds the result of steps 1 and 2, and fits steps 3 and 4 to any set of pairs."""

    def __init__(self, features: TrackFeatures, tracks: Tracks) -> None:
        self.tracks = tracks
        self.centre = _compute_shrunk_mean(features.means)
        centred = features.means - self.centre
        self.basis = _find_principal_axes([centred, features.residuals])
        centred = centred @ self.basis
        self.camera_matrix, self.camera_axis_count = _fit_camera_matrix(centred, tracks)
        self.means = centred @ self.camera_matrix
        removed = (centred.square().sum() - self.means.square().sum()) / len(centred)
        shift = float(self.centre.square().sum() + removed)
        self.novelty = shift**2 / (shift**2 + _HALF_SHIFT**2)

        self.multi_image_track_count = count = int((features.image_counts > 1).sum())
        self.track_strength = count / (count + _HALF_TRACK_COUNT)
        residuals = features.residuals @ (self.basis @ self.camera_matrix)
        weight = _WITHIN_TRACK_WEIGHT * self.novelty * self.track_strength
        self.within_track = weight * _normalize_trace(residuals.T @ residuals)

    def find_pairs(self) -> tuple[csr_array, int]:
        """Return pair weights [T, T] from out-of-sample scores, and the linked track count."""
        if len(self.tracks) < 2:
            return csr_array((len(self.tracks), len(self.tracks)), dtype=np.float32), 0
        projected = l2_normalize(self.means @ _compute_whitening(self.within_track))
        for round_index in range(_ROUND_COUNT):
            similarity, cross_camera = TrackSimilarity.build_pair(projected, self.tracks.cameras)
            links = link_by_similarity(similarity, self.tracks, precision=_PAIRING_PRECISION)
            pairs = find_likely_pairs(cross_camera, self.tracks, links.threshold)
            if round_index + 1 < _ROUND_COUNT:
                projected = self.project_folds(pairs)
        return pairs, int(links.is_linked.sum())

    def project_folds(self, pairs: csr_array) -> Tensor:
        """Return unit features [T, R], each whitened by a fit to the `pairs` outside its fold.

        Step 4 is left out. It widens the impostor scores only at sites with many pairs, which
        would then seem to have fewer matches.
        """
        folds = np.random.default_rng(0).permutation(len(self.means)) % _FOLD_COUNT
        projected = torch.empty_like(self.means)
        for fold in np.unique(folds):
            is_fitted = folds != fold
            whitening = self.fit_whitening(csr_array(pairs * is_fitted * is_fitted[:, None]))
            projected[~is_fitted] = l2_normalize(self.means[~is_fitted] @ whitening)
        return projected

    def fit_whitening(self, pairs: csr_array) -> Tensor:
        """Return the matrix [R, R] of steps 2 and 3 for the pair weights `pairs` [T, T]."""
        within_pair = _get_pair_strength(pairs) * self._compute_pair_moments(pairs, sign=-1)
        return _compute_whitening(self.within_track + self.novelty * within_pair)

    def fit_matrix(self, pairs: csr_array) -> Tensor:
        """Return the matrix [R, R] of steps 2 to 4."""
        whitening, pair_count = self.fit_whitening(pairs), float(pairs.sum()) / 2
        strength = self.novelty * pair_count**2 / (pair_count**2 + _HALF_IDENTITY_COUNT**2)
        between = whitening @ self._compute_pair_moments(pairs, sign=1) @ whitening
        return whitening @ _compute_weighting(strength * _normalize_trace(between), strength)

    def _compute_pair_moments(self, pairs: csr_array, sign: int) -> Tensor:
        """Return the trace-normalised second moments of a + `sign` × b over the pairs (a, b)."""
        weighted = torch.from_numpy(pairs.sum(1))[:, None] * self.means
        weighted += sign * torch.from_numpy(pairs @ self.means.numpy())
        return _normalize_trace(self.means.T @ weighted)


def _get_pair_strength(pairs: csr_array) -> float:
    pair_count = float(pairs.sum()) / 2
    return pair_count / (pair_count + _HALF_PAIR_COUNT)


def _compute_shrunk_mean(rows: Tensor) -> Tensor:
    """Return the mean of `rows` [N, D], shrunk by its fraction of noise (James and Stein)."""
    mean = rows.mean(0)
    noise = rows.var(0).sum() / len(rows) if len(rows) > 1 else torch.inf
    return mean * (1 - noise / mean.square().sum().clamp_min(1e-12)).clamp_min(0)


def _find_principal_axes(blocks: list[Tensor]) -> Tensor:
    """Return [D, R]: all directions, or the `_MAX_AXES` in which the rows of `blocks` vary most."""
    dim = blocks[0].shape[1]
    if dim <= _MAX_AXES:
        return torch.eye(dim)
    axes = torch.randn(dim, _MAX_AXES, generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        axes = torch.linalg.qr(sum(rows.T @ (rows @ axes) for rows in blocks)).Q
    return axes


def _fit_camera_matrix(means: Tensor, tracks: Tracks) -> tuple[Tensor, int]:
    """Return the matrix of step 1, and the number of directions that it attenuates."""
    cameras = torch.from_numpy(tracks.cameras).unique(return_inverse=True)[1]
    centres, counts = compute_group_means(means, cameras), cameras.bincount()
    if len(means) == len(centres):
        return torch.eye(means.shape[1]), 0
    residuals = means - centres[cameras]
    noises = torch.linalg.eigvalsh(residuals.T @ residuals / (len(means) - len(centres))).relu()
    # Gordon's bound on the variance of identical cameras' means, along any direction.
    noise_bound = (noises.sum().sqrt() + ((len(centres) - 1) * noises[-1]).sqrt()).square()
    offsets = (centres - means.mean(0)) * counts.sqrt()[:, None]
    variances, axes = torch.linalg.eigh(offsets.T @ offsets)
    gains = (_CAMERA_NOISE_MARGIN * noise_bound / variances.clamp_min(1e-12)).clamp(1e-3, 1)
    gains[variances < 1e-6] = 1
    return axes * gains @ axes.T, int((gains < 1).sum())


def _normalize_trace(moments: Tensor) -> Tensor:
    """Scale `moments` [R, R] to a mean variance of 1, unless they are zero."""
    return moments / moments.diagonal().mean().clamp_min(1e-9)


def _compute_whitening(covariance: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(covariance)
    return axes * (1 + variances.clamp_min(0) / _HALVING_VARIANCE).rsqrt() @ axes.T


def _compute_weighting(covariance: Tensor, strength: float) -> Tensor:
    """Weigh directions as a Wiener filter does. Those with no variance keep their length."""
    variances, axes = torch.linalg.eigh(covariance)
    variances = torch.cat([torch.zeros(1), variances.clamp_min(0)]) + 1 - strength
    floor = _MIN_GAIN_SQUARED * _SATURATION_VARIANCE
    gains = ((variances + floor) / (variances + _SATURATION_VARIANCE)).sqrt()
    return axes * (gains[1:] / gains[0]) @ axes.T
