"""Compares `rgb_to_grey` with its float64 reference."""

import pytest
import torch
from torch.testing import assert_close

from greyreid.kernels import reference, rgb_to_grey


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_rgb_to_grey_and_its_gradient_match_reference(device, dtype, layout):
    images = torch.rand(3, 3, 37, 31).to(device, dtype, memory_format=layout).requires_grad_()
    actual, expected = rgb_to_grey(images), reference.rgb_to_grey(images).to(dtype)
    grad_output = torch.rand_like(actual)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x, images, grad_output) for x in (actual, expected)))


def test_rgb_to_grey_accepts_strided_uint8_and_custom_weights(device):
    images = torch.randint(256, (2, 3, 9, 8), dtype=torch.uint8, device=device)[..., ::2]
    assert_close(rgb_to_grey(images, (1, 0, 2)), reference.rgb_to_grey(images, (1, 0, 2)).float())


def test_nhwc_input_raises_value_error():
    with pytest.raises(ValueError, match=r"\[N, 3, H, W\]"):
        rgb_to_grey(torch.zeros(2, 8, 8, 3))
