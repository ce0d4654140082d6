"""Cross-entropy over pseudo-identities, which change from round to round."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_CAMERA_COLUMNS = 256  # further cameras wrap around


class PseudoIdentities:
    """One round's clustering of T tracks into P pseudo-identities, as tensors on `device`.

    Args:
        track_labels: Each track's pseudo-label [T], numbered from 0 without gaps.
        track_cameras: Each track's camera index [T].

    Attributes:
        sorted_tracks: The track indices [T], sorted by pseudo-label.
        offsets: The start [P] of each pseudo-identity in `sorted_tracks`.
        camera_mask: [P, cameras], 1 where the pseudo-identity has a track in the camera.
    """

    def __init__(
        self, track_labels: np.ndarray, track_cameras: np.ndarray, device: torch.device
    ) -> None:
        sizes = np.bincount(track_labels)
        column_count = min(track_cameras.max() + 1, _MAX_CAMERA_COLUMNS)
        camera_mask = np.zeros((len(sizes), column_count), np.float32)
        camera_mask[track_labels, track_cameras % _MAX_CAMERA_COLUMNS] = 1
        self.sorted_tracks, self.offsets, self.camera_mask = (
            torch.from_numpy(array).to(device)
            for array in (track_labels.argsort(kind="stable"), sizes.cumsum() - sizes, camera_mask)
        )


class TrackClassifier(nn.Module):
    """Has one weight row per track, so that it persists across rounds.

    A pseudo-identity's weight is the mean of its tracks' rows. Pseudo-identities that share no
    camera are excluded as negatives: they may be one identity with a missed link, and separating
    them would train the model to distinguish cameras.
    """

    pseudo_identities: PseudoIdentities

    def __init__(self, embedding_dim: int, track_count: int, label_smoothing: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(track_count, embedding_dim) * 1e-3)
        self.label_smoothing = label_smoothing

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the mean cross-entropy of `features` [N, D] with pseudo-`labels` [N]."""
        clusters = self.pseudo_identities
        class_weights = F.embedding_bag(clusters.sorted_tracks, self.weight, clusters.offsets)
        logits = F.linear(features, class_weights)
        class_mask = clusters.camera_mask[labels] @ clusters.camera_mask.T > 0
        nll = -logits.masked_fill(~class_mask, -1e4).log_softmax(1)
        target_nll = nll.gather(1, labels[:, None])[:, 0]
        uniform_nll = (nll * class_mask).sum(1) / class_mask.sum(1)
        return target_nll.lerp(uniform_nll, self.label_smoothing).mean()
