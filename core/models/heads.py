"""Pooling and projection layers, which turn feature maps into embeddings."""

import torch
from torch import Tensor, nn


class EmbeddingHead(nn.Module):
    """A linear layer for each part, followed by one BatchNorm over all parts.

    Args:
        channels: The input dimension of each part.
        part_count: The number of parts.
        embedding_dim: The output dimension of all parts together. None omits the linear layers.
    """

    def __init__(self, channels: int, part_count: int, embedding_dim: int | None) -> None:
        super().__init__()
        self.parts = nn.ModuleList(
            nn.Linear(channels, embedding_dim // part_count, bias=False)
            if embedding_dim
            else nn.Identity()
            for _ in range(part_count)
        )
        self.norm = nn.BatchNorm1d(embedding_dim or channels * part_count)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Map `pooled` [N, part_count × channels] to features [N, D] before and after BatchNorm."""
        chunks = pooled.chunk(len(self.parts), dim=1)
        projected = torch.cat([fc(x) for fc, x in zip(self.parts, chunks, strict=True)], dim=1)
        return projected, self.norm(projected)


def pool_stripes(feature_map: Tensor, stripe_count: int, pooling: str = "mean") -> Tensor:
    """Pool `feature_map` [N, C, h, w] over horizontal stripes, to [N, stripe_count, C].

    `pooling` is `mean`, or `gem` for the generalised mean with exponent 3. If `stripe_count` does
    not divide h, adjacent stripes overlap by a row, as in adaptive pooling.
    """
    height = feature_map.shape[2]
    if feature_map.requires_grad and pooling == "mean" and height % stripe_count == 0:
        # The backward pass of each slice below would allocate a full-size gradient.
        return feature_map.permute(0, 2, 3, 1).unflatten(1, (stripe_count, -1)).mean((2, 3))
    stripes = [
        feature_map[:, :, i * height // stripe_count : -(-(i + 1) * height // stripe_count)]
        for i in range(stripe_count)
    ]
    if pooling == "gem":
        return torch.stack([x.clamp_min(1e-6).pow(3).mean((2, 3)) for x in stripes], 1).pow(1 / 3)
    return torch.stack([stripe.mean((2, 3)) for stripe in stripes], dim=1)


def pool_rows(feature_map: Tensor) -> Tensor:
    """Average `feature_map` [N, C, h, w] over its width, to float32 [N, C, h, 1]."""
    # Reducing in this axis order makes the gradient channels-last.
    sums = feature_map.permute(0, 2, 3, 1).sum(2, keepdim=True, dtype=torch.float32)
    return (sums / feature_map.shape[3]).permute(0, 3, 1, 2)
