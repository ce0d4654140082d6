"""Segments the garments in a crop, without training.

Each body or background region has a spatial prior and, in each crop, a distribution over that
crop's colour clusters. As in pLSA (Hofmann 1999), the distributions and the pixels' posteriors are
estimated in alternation. A network can refine the prior for each crop.

Shapes: R regions, K colour clusters, P pixels.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class _PriorBox(NamedTuple):
    """A horizontally centred box, in fractions of the crop's height and width."""

    top: float
    bottom: float
    half_width: float
    weight: float


# The two garments must come first.
_PRIOR_BOXES = {
    "upper": [_PriorBox(0.2, 0.48, 0.15, 5), _PriorBox(0.19, 0.51, 0.3, 1.5)],
    "lower": [_PriorBox(0.54, 0.7, 0.14, 5), _PriorBox(0.52, 0.91, 0.22, 1.5)],
    "head": [_PriorBox(0.04, 0.16, 0.11, 6)],
    "skin": [
        _PriorBox(0.09, 0.18, 0.08, 6),
        _PriorBox(0.3, 0.56, 0.32, 0.4),
        _PriorBox(0.72, 0.92, 0.2, 0.6),
    ],
    "shoes": [_PriorBox(0.92, 0.98, 0.2, 1)],
    "wall": [_PriorBox(-1, 0.55, 1, 1)],
    "ground": [_PriorBox(0.45, 2, 1, 1)],
}
REGION_COUNT = len(_PRIOR_BOXES)
_BOX_EDGE_SCALE = 0.02  # of the sigmoid at a box's edge

_LIGHTNESS_WEIGHT, _CHROMATICITY_WEIGHT = 0.5, 0.8  # in the distance between two colours
_CHROMATICITY_OFFSET = 0.1  # stabilises the chromaticity of dark pixels
_CLUSTER_GRID = (8, 3)  # the clusters are initialised from this grid of pixels
_CLUSTER_STD = 0.08
_KMEANS_ITERATIONS, _EM_ITERATIONS = 2, 3

# A cluster with a smaller fraction of a garment is a strap, or the ground between the legs.
_MIN_CLUSTER_FRACTION = 0.02
_SKIN_FRACTION_MARGIN = 0.12  # added for a skin-coloured cluster, which may be an arm or a leg
_SKIN_CHROMATICITY, _SKIN_STD = (1.18, 0.96, 0.86), 0.065

_MASK_MIDPOINT, _MASK_SLOPE = 0.45, 2  # the posterior that maps to 0.5, and the slope there
_GUIDED_FILTER_EPSILON = 0.003  # edges with a smaller variance are smoothed
_MASK_GAIN = 1.1  # compensates for the guided filter's erosion of thin sleeves


class GarmentMasks:
    """Clusters the colours of `images` [N, 3, H, W] in [−1, 1], for one or more segmentations."""

    def __init__(self, images: Tensor) -> None:
        self._images = images = images.detach().float().contiguous()
        lightness = images.mean(1, keepdim=True)
        features = torch.add(
            _LIGHTNESS_WEIGHT * lightness, compute_chromaticity(images), alpha=_CHROMATICITY_WEIGHT
        )
        centres = _flatten_pixels(F.interpolate(features, _CLUSTER_GRID, mode="nearest-exact"))
        coarse_features = F.avg_pool2d(features, 2)
        for _ in range(_KMEANS_ITERATIONS):
            assignments = _assign_clusters(coarse_features, centres)
            centres = F.normalize(assignments, p=1, dim=1).mT @ _flatten_pixels(coarse_features)
        self._coarse_assignments = _assign_clusters(coarse_features, centres)
        self._fine_assignments = _assign_clusters(features, centres)

        chromaticity = 1 + (centres - centres.mean(2, keepdim=True)) / _CHROMATICITY_WEIGHT
        differences = torch.stack([chromaticity[..., c] - _SKIN_CHROMATICITY[c] for c in range(3)])
        skin_similarity = (differences.square().sum(0) / (-2 * _SKIN_STD**2)).exp()
        min_fractions = _MIN_CLUSTER_FRACTION + _SKIN_FRACTION_MARGIN * skin_similarity
        self._min_fractions = min_fractions[:, None]
        _, _, height, width = coarse_features.shape
        self._prior_logits = _make_prior_logits(height, width, images.device)

    def compute_masks(self, logit_offsets: Tensor | None = None) -> Tensor:
        """Return masks [N, 2, H, W] in [0, 1], of the upper and the lower garment.

        `logit_offsets` [N, R, H / 2, W / 2] are added to the logits of the spatial prior.
        """
        logits = self._prior_logits if logit_offsets is None else self._prior_logits + logit_offsets
        prior_map = logits.softmax(1)
        prior = prior_map.flatten(2)
        distributions = self._estimate_distributions(prior * prior)
        for _ in range(_EM_ITERATIONS):
            posterior = _compute_posterior(prior, distributions, self._coarse_assignments)
            distributions = self._estimate_distributions(posterior * prior)
        prior_map = F.interpolate(prior_map, scale_factor=2)
        posterior = _compute_posterior(prior_map.flatten(2), distributions, self._fine_assignments)
        garment_posterior = posterior[:, :2].unflatten(2, prior_map.shape[2:])
        masks = _MASK_SLOPE * (garment_posterior - _MASK_MIDPOINT) + 0.5
        return _apply_guided_filter(masks.clamp(0, 1), self._images)

    def _estimate_distributions(self, pixel_weights: Tensor) -> Tensor:
        """Map `pixel_weights` [N, R, P] to each region's distribution over clusters, [N, R, K]."""
        fractions = F.normalize(pixel_weights @ self._coarse_assignments, p=1, dim=2)
        garments = F.normalize((fractions[:, :2] - self._min_fractions).relu(), p=1, dim=2)
        return torch.cat([garments, fractions[:, 2:]], dim=1)


def compute_masked_mean(masks: Tensor, images: Tensor) -> Tensor:
    """Average `images` [N, C, H, W] within `masks` [N, 1, H, W], to [N, C, 1, 1]; 0 if empty."""
    return (masks * images).sum((2, 3), keepdim=True) / (masks.sum((2, 3), keepdim=True) + 1)


def compute_chromaticity(colors: Tensor) -> Tensor:
    """Divide the channels of `colors` [N, 3, H, W] by their mean, which cancels shadows."""
    intensities = colors + 1 + 2 * _CHROMATICITY_OFFSET
    return intensities / intensities.mean(1, keepdim=True)


def _apply_guided_filter(masks: Tensor, images: Tensor) -> Tensor:
    """Align the edges of `masks` with those of `images` (He et al. 2010).

    Each garment's guide is the distance of every pixel from the garment's mean colour.
    """
    mean_colors = [compute_masked_mean(mask, images) for mask in masks.detach().split(1, dim=1)]
    guide = torch.stack([(images - color).square().sum(1).sqrt() for color in mean_colors], dim=1)
    guide_mean, mask_mean = _compute_local_mean(guide), _compute_local_mean(masks)
    covariance = _compute_local_mean(guide * masks) - guide_mean * mask_mean
    slope = covariance / (_compute_local_mean(guide**2) - guide_mean**2 + _GUIDED_FILTER_EPSILON)
    intercept = mask_mean - slope * guide_mean
    slope, intercept = (
        F.interpolate(x, scale_factor=2, mode="bilinear") for x in (slope, intercept)
    )
    return torch.addcmul(intercept, slope, guide).mul(_MASK_GAIN).clamp(0, 1)


def _compute_local_mean(x: Tensor) -> Tensor:
    """Apply a 3×3 box filter at half resolution."""
    return F.avg_pool2d(F.avg_pool2d(x, 2), 3, 1, 1, count_include_pad=False)


def _make_prior_logits(height: int, width: int, device: torch.device) -> Tensor:
    """Return the logits of the spatial prior, [1, R, height, width]."""
    y = (torch.arange(height, device=device)[:, None] + 0.5) / height
    x = ((torch.arange(width, device=device) + 0.5) / width - 0.5).abs()

    def render_box(box: _PriorBox) -> Tensor:
        vertical = (torch.minimum(y - box.top, box.bottom - y) / _BOX_EDGE_SCALE).sigmoid()
        return box.weight * vertical * ((box.half_width - x) / (2 * _BOX_EDGE_SCALE)).sigmoid()

    weights = [sum(map(render_box, boxes), torch.zeros_like(y)) for boxes in _PRIOR_BOXES.values()]
    return (torch.stack(weights)[None] + 1e-6).log()


def _assign_clusters(features: Tensor, centres: Tensor) -> Tensor:
    """Return soft assignments [N, P, K] of `features` [N, 3, H, W] to `centres` [N, K, 3]."""
    bias = centres.square().sum(2)[:, None] / -2
    logits = torch.baddbmm(bias, _flatten_pixels(features), centres.mT)
    logits -= logits.amax(2, keepdim=True)
    return logits.div_(_CLUSTER_STD**2).clamp_(min=-20).softmax(2)  # avoids slow denormals


def _compute_posterior(prior: Tensor, distributions: Tensor, assignments: Tensor) -> Tensor:
    """Return each pixel's posterior [N, R, P]. The exponent 1.5 favours colour over position."""
    likelihood = distributions @ assignments.mT + 1e-4
    joint = prior * likelihood * likelihood.sqrt()
    return joint / joint.sum(1, keepdim=True)


def _flatten_pixels(images: Tensor) -> Tensor:
    """View [N, C, H, W] as [N, P, C]."""
    return images.flatten(2).mT
