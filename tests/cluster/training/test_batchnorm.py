"""BatchNorm over the global batch. `test_ranks.py` covers it on two ranks."""

from copy import deepcopy

import pytest
import torch

from greyreid.cluster.training.batchnorm import GlobalBatchNorm


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_global_batchnorm_matches_torch_on_one_rank(device, affine, dtype, layout):
    torch.manual_seed(0)
    reference = torch.nn.BatchNorm2d(5, affine=affine, device=device)
    for weight in reference.parameters():
        torch.nn.init.normal_(weight)
    x = (3 * torch.randn(6, 5, 4, 3) + 2).to(device, dtype, memory_format=layout).requires_grad_()
    global_layer, grad_output = GlobalBatchNorm(deepcopy(reference)), torch.randn_like(x) + 1

    def run_layer(layer):
        y = layer(x)
        return y, torch.autograd.grad(y, [x, *layer.parameters()], grad_output), layer.state_dict()

    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    actual, expected = run_layer(global_layer), run_layer(reference)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
