import pytest
import torch
import torch.nn.functional as F

from greyreid.core.config.schema import Architecture
from greyreid.core.methods.greyreid.network import Fusion


@pytest.mark.parametrize("height", [8, 7])
@pytest.mark.parametrize("mode", ["sum", "product", "concat", "concat-se", "adaptive"])
def test_fusion_equals_pooling_of_the_explicit_fused_map(mode, height):
    fusion = Fusion(Architecture(fusion=mode), 16).double()
    a, b = torch.rand(2, 3, 16, height, 4, dtype=torch.float64)
    concatenated = torch.cat([a, b], dim=1)

    def compute_gate():
        return fusion.gate(concatenated.mean((2, 3)))[..., None, None]

    fused_map = {
        "sum": lambda: a + b,
        "product": lambda: a * b,
        "concat": lambda: concatenated,
        "concat-se": lambda: concatenated * compute_gate().sigmoid(),
        "adaptive": lambda: (
            compute_gate().softmax(1)[:, :1] * a + compute_gate().softmax(1)[:, 1:] * b
        ),
    }[mode]()
    torch.testing.assert_close(fusion(a, b), F.adaptive_avg_pool2d(fused_map, (2, 1))[..., 0].mT)
