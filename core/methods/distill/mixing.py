"""Synthesises identities from pairs of images. They have no label, but a teacher can embed them."""

import numpy as np
import torch
from torch import Tensor

from greyreid.core.config.schema import BatchConfig
from greyreid.core.methods.distill.settings import DistillSection

_SPLICE_RANGE = (0.4, 0.6)  # the row of the cut, as a fraction of the height


def sample_mixing(
    rng: np.random.Generator, batch: BatchConfig, height: int, config: DistillSection
) -> dict[str, np.ndarray]:
    """Sample the `partner_weight` [N, H] and `channel_order` [N, 3] that `mix_images` takes.

    All images of an identity get the same parameters, so that they remain one identity.
    """
    identity_count = batch.identities
    splice_draw, blend_draw, recolor_draw = rng.random((3, identity_count, 1))
    lower_body_mask = np.arange(height) >= rng.uniform(*_SPLICE_RANGE, (identity_count, 1)) * height
    blend_weight = np.where(blend_draw < config.blend, rng.random((identity_count, 1)), 0)
    partner_weight = np.where(splice_draw < config.splice, lower_body_mask, blend_weight)
    rgb_order = np.tile(np.arange(3), (identity_count, 1))
    shuffled_order = rng.permuted(rgb_order, axis=1)
    parameters = {
        "partner_weight": partner_weight.astype(np.float32),
        "channel_order": np.where(recolor_draw < config.recolor, shuffled_order, rgb_order),
    }
    return {name: values.repeat(batch.instances, axis=0) for name, values in parameters.items()}


def mix_images(
    images: Tensor, partners: Tensor, partner_weight: Tensor, channel_order: Tensor
) -> Tensor:
    """Interpolate each pixel row from `images` to `partners`, and permute the colour channels.

    `images`, `partners` and the result are uint8 [N, H, W, 3]. `partner_weight` is [N, H], and
    `channel_order` is [N, 3].
    """
    mixed = images.float().lerp(partners.float(), partner_weight[..., None, None]).round()
    return mixed.to(torch.uint8).gather(3, channel_order[:, None, None].expand_as(images))
