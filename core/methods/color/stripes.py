"""The Color-Sensitive paper's network: one backbone, pooled over horizontal stripes."""

from torch import Tensor

from greyreid.core.config.schema import Architecture
from greyreid.core.data.loading.pillow import Size
from greyreid.core.models.heads import pool_stripes
from greyreid.core.models.network import Network
from greyreid.core.runtime.errors import UserError
from greyreid.kernels.l2_norm import l2_normalize


class StripeNetwork(Network):
    """Each of `model.parts` stripes is a branch, whose feature is its L2-normalised pooled map."""

    def __init__(self, spec: Architecture, size: Size, pretrained: bool | str = False) -> None:
        if len(spec.streams) != 1:
            raise UserError(
                f"a stripe network has one stream, but model.streams has {len(spec.streams)}; "
                "set model.streams=[rgb]"
            )
        super().__init__(spec, size, pretrained)
        self.widths = {f"stripe{i + 1}": self.channels for i in range(spec.parts)}

    def pool_maps(self, maps: list[Tensor]) -> Tensor:
        """Pool the only feature map in `maps`, [N, C, h, w], to [N, stripes, C]."""
        return pool_stripes(maps[0], self.spec.parts, self.spec.pooling)

    def describe(self, maps: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.widths, l2_normalize(self.pool_maps(maps)).unbind(1), strict=True))
