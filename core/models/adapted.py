"""A model followed by the affine projection that `adapt` has fitted to a site."""

from collections.abc import Sequence

from torch import Tensor, nn

from greyreid.core.models.network import Embedder, Network
from greyreid.kernels.l2_norm import l2_normalize


class DomainProjection(nn.Module):
    """Subtracts `centre` [D], and scales along the orthonormal `axes` [R, D] by `gains` [R].

    The orthogonal complement of `axes` is unchanged, so no D × D matrix is needed.
    """

    def __init__(self, centre: Tensor, axes: Tensor, gains: Tensor) -> None:
        super().__init__()
        self.centre, self.axes, self.gains = (
            nn.Parameter(x.contiguous(), requires_grad=False) for x in (centre, axes, gains)
        )

    def forward(self, normalized_features: Tensor) -> Tensor:
        """Project L2-normalised features [N, D]. The result [N, D] is not normalised."""
        centred = normalized_features - self.centre
        return centred + (nn.functional.linear(centred, self.axes) * (self.gains - 1)) @ self.axes


class AdaptedEmbedder(Embedder):
    """`base`, followed by a projection that mixes its branches into the one branch `adapted`."""

    def __init__(self, base: Embedder, projection: DomainProjection) -> None:
        super().__init__()
        self.base, self.projection = base, projection
        self.size, self.palette = base.size, base.palette
        self.name, self.widths = f"{base.name}, adapted", {"adapted": sum(base.widths.values())}

    @property
    def torch_network(self) -> Network | None:
        return self.base.torch_network

    def forward(self, views: Sequence[Tensor], branches: Sequence[str] | None = None) -> Tensor:
        return self.projection(l2_normalize(self.base(views)))
