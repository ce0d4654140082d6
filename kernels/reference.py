"""Direct float64 implementations of the operations, for the tests and for `greyreid doctor`."""

import colorsys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from greyreid.kernels.normalize import GREY_WEIGHTS, Palette
from greyreid.kernels.transform import GAIN_STEP


def batch_hard_triplet(
    embeddings: Tensor,
    labels: Tensor,
    margin: float = 0.3,
    metric: str = "euclidean",
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
) -> Tensor:
    """Return the mean over anchors a of [margin + max_p D(a, p) − min_n D(a, n)]₊."""
    x = embeddings.double()
    anchor_losses = []
    for a in range(len(x)):
        if metric == "cosine":
            distances = 1 - torch.cosine_similarity(x[a], x)
        else:
            distances = (x[a] - x).norm(dim=1)
        is_positive, is_negative = labels == labels[a], labels != labels[a]
        is_positive[a] = False
        if positives is not None:
            is_positive &= positives[a]
        if negatives is not None:
            is_negative &= negatives[a]
        if is_positive.any() and is_negative.any():
            gap = distances[is_positive].max(0).values - distances[is_negative].min(0).values
            anchor_losses.append((margin + gap).relu())
    return torch.stack(anchor_losses).mean() if anchor_losses else x.sum() * 0


def branch_triplets(
    branches: Sequence[Tensor],
    labels: Tensor,
    margins: Sequence[float],
    metric: str = "euclidean",
    positives: Tensor | None = None,
    negatives: Tensor | None = None,
) -> Tensor:
    """Return `batch_hard_triplet` of each branch, [B]. The masks are [N, N] or [B, N, N]."""
    shape = (len(branches), len(labels), len(labels))
    losses = []
    for b, (embeddings, margin) in enumerate(zip(branches, margins, strict=True)):
        masks = [None if mask is None else mask.expand(shape)[b] for mask in (positives, negatives)]
        losses.append(batch_hard_triplet(embeddings, labels, margin, metric, *masks))
    return torch.stack(losses)


def rgb_to_grey(images: Tensor, weights: Sequence[float] = GREY_WEIGHTS) -> Tensor:
    """Return the weighted channel sum [N, 1, H, W] of `images` [N, 3, H, W]."""
    images = images.double()
    return torch.einsum("nchw,c->nhw", images, images.new_tensor(weights))[:, None]


def make_views(images: Tensor, palette: Palette, augmentation: Tensor) -> Tensor:
    """Return the S streams' views [S, N, 3, H, W] of uint8 `images` [N, H, W, 3], on the CPU."""
    image_count, height, width, _ = images.shape
    views = np.empty((len(palette.streams), image_count, height, width, 3))
    for i, parameters in enumerate(augmentation.tolist()):
        flip, shift_y, shift_x, top, bottom, left, right, grey, *gains = parameters
        pixels = images[i].cpu().numpy()[:, :: -1 if flip else 1] / 255
        pixels = np.pad(pixels, [(height, height), (width, width), (0, 0)])
        pixels = pixels[height + shift_y :, width + shift_x :][:height, :width]
        pixels = (pixels * (1 + np.array(gains) * GAIN_STEP)).clip(0, 1)
        grey_pixels = (pixels @ palette.grey_weights)[..., None].repeat(3, axis=2)
        for s, stream in enumerate(palette.streams):
            view = grey_pixels if grey or stream == "grey" else pixels
            if stream == "hsv":
                view = np.apply_along_axis(lambda rgb: colorsys.rgb_to_hsv(*rgb), 2, view)
            views[s, i] = (view - palette.mean) / palette.std
        views[:, i, top:bottom, left:right] = 0
    return torch.from_numpy(views).permute(0, 1, 4, 2, 3)
