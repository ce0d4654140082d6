"""Synthetic features of a site, in which cameras and poses each have their own directions."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from greyreid.core.sites.features import TrackFeatures, compute_group_means
from greyreid.core.sites.tracks import Tracks

EMBEDDING_DIM = 48


@dataclass
class SyntheticSite:
    image_features: torch.Tensor  # [N, D], normalised
    track_indices: torch.Tensor  # [N]
    tracks: Tracks
    identities: np.ndarray  # [T]

    @property
    def features(self):
        return TrackFeatures.from_images(self.image_features, self.track_indices)

    def compute_means(self, projection=lambda features: features):
        projected = F.normalize(projection(self.image_features))
        return F.normalize(compute_group_means(projected, self.track_indices))

    def compute_map(self, projection=lambda features: features):
        """Return the mAP of each track as a query, with its own camera's tracks ranked last."""
        means, cameras = self.compute_means(projection).numpy(), self.tracks.cameras
        scores = np.where(cameras[:, None] == cameras, -2, means @ means.T)
        np.fill_diagonal(scores, -3)
        hits = (self.identities[np.argsort(-scores)] == self.identities[:, None])[:, :-1]
        precisions = hits * hits.cumsum(1) / np.arange(1, len(means))
        return (precisions.sum(1) / hits.sum(1)).mean()


def make_site(
    track_counts,
    seed=0,
    camera_count=4,
    shift=0.0,
    pose=0.0,
    noise=0.5,
    track_length=3,
    uniform_count=0,
):
    """Return a site at which identity i has `track_counts[i]` tracks.

    `shift` and `pose` scale the camera and pose directions, which do not depend on `seed`. With
    `uniform_count`, each identity also has one of that many shared offsets.
    """
    site_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    camera_offsets = site_rng.normal(size=(camera_count, EMBEDDING_DIM))
    pose_axes = site_rng.normal(size=(4, EMBEDDING_DIM)) / 2
    identities = np.repeat(np.arange(len(track_counts)), track_counts)
    cameras = np.concatenate([np.resize(rng.permutation(camera_count), n) for n in track_counts])
    means = rng.normal(size=(len(track_counts), EMBEDDING_DIM))[identities]
    means += shift * camera_offsets[cameras]
    if uniform_count:
        uniforms = site_rng.normal(size=(uniform_count, EMBEDDING_DIM))
        means += 1.4 * uniforms[identities % uniform_count]
    means += pose * rng.normal(size=(len(identities), 4)) @ pose_axes
    means += noise * rng.normal(size=means.shape)
    track_indices = np.repeat(np.arange(len(identities)), track_length)
    features = means[track_indices] + noise * rng.normal(size=(len(track_indices), EMBEDDING_DIM))
    return SyntheticSite(
        F.normalize(torch.tensor(features).float()),
        torch.tensor(track_indices),
        Tracks(cameras, np.full((len(identities), 2), np.nan)),
        identities,
    )
