"""An ensemble of teachers, projected to the student's embedding dimension."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from greyreid.core.methods.frozen import Frozen
from greyreid.core.methods.method import Batch
from greyreid.kernels.l2_norm import l2_normalize


class TeacherEnsemble(nn.Module):
    """Concatenates the features of `members`, which averages their similarities, and projects them.

    The projection `axes` [total teacher dimension, embedding_dim] is checkpointed, but not trained.
    """

    def __init__(self, members: Sequence[Frozen], embedding_dim: int) -> None:
        super().__init__()
        self.members = list(members)
        input_dim = sum(member.embedding_dim for member in members)
        self.axes = nn.Parameter(torch.eye(input_dim, embedding_dim), requires_grad=False)

    def forward(self, batch: Batch) -> Tensor:
        """Return the L2-normalised features [n, embedding_dim] of this rank's images."""
        features = torch.cat([member.describe(batch) for member in self.members], dim=1)
        return l2_normalize(features @ self.axes)

    @torch.no_grad()
    def fit_projection(self, batches: Iterable[Tensor], dtype: torch.dtype) -> None:
        """Set `axes` to the principal subspace of the features of uint8 `batches` [N, H, W, 3].

        The direction of the mean feature is removed. The student ends in BatchNorm, so it could
        reproduce that direction only by putting all of its variance on one image per batch.
        """
        input_dim, output_dim = self.axes.shape
        pixel_batches = (images.permute(0, 3, 1, 2).float() for images in batches)
        chunks = [
            torch.cat([member.judge(pixels, dtype) for member in self.members], 1).cpu()
            for pixels in pixel_batches
        ]
        features = torch.cat(chunks).double()
        mean = l2_normalize(features.mean(0, keepdim=True)).double()
        centering = torch.eye(input_dim).double() - mean.T @ mean
        if input_dim <= output_dim:
            self.axes.copy_(F.pad(centering, (0, output_dim - input_dim)))
            return
        # Distinct diagonal values make the eigenvectors unique when the features are low-rank.
        ridge = torch.linspace(0, 1 / math.sqrt(input_dim), input_dim).double().diag() * 1e-2
        moments = centering @ (features.T @ features + ridge) @ centering
        principal_axes = torch.linalg.eigh(moments).eigenvectors[:, -output_dim:]
        # A Procrustes rotation towards fixed random axes equalises the variances, which matches
        # the student's initial BatchNorm.
        generator = torch.Generator().manual_seed(0)
        random_axes = torch.randn(input_dim, output_dim, generator=generator).double()
        left, _, right = torch.linalg.svd(principal_axes.T @ random_axes)
        self.axes.copy_(principal_axes @ left @ right)
