"""Compares `make_views` with its float64 reference, and with `Palette`."""

import pytest
import torch
from torch.testing import assert_close

from greyreid.kernels import Palette, make_views, reference

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def sample_parameters(n, height, width):
    """Return a random augmentation [n, 11]. Every third row is grey, and row 1 has no gains."""
    columns = [
        torch.randint(2, (n,)),
        torch.randint(-height // 2, height // 2 + 1, (n,)),
        torch.randint(-width // 2, width // 2 + 1, (n,)),
        *torch.randint(height + 1, (2, n)).sort(0).values,
        *torch.randint(width + 1, (2, n)).sort(0).values,
        torch.arange(n) % 3 == 2,
        *torch.randint(-400, 400, (3, n)) * (torch.arange(n) != 1),
    ]
    return torch.stack(columns, dim=1).int()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("shape", [(1, 2, 3), (6, 23, 17), (3, 32, 32)], ids=str)
@pytest.mark.parametrize(
    "palette",
    [Palette(), Palette(("hsv", "grey", "rgb"), (0.5, 0.4, 0.3), (0.5, 0.6, 1), (0.2, 0.3, 0.5))],
    ids=["default", "custom"],
)
def test_make_views_matches_reference(device, dtype, shape, palette):
    images = torch.randint(256, (*shape, 3), dtype=torch.uint8)
    augmentation = sample_parameters(*shape)
    views = make_views(images.to(device), palette, augmentation.to(device), dtype)
    expected = reference.make_views(images, palette, augmentation)
    assert_close(torch.stack(views).cpu().double(), expected, rtol=0, atol=TOLERANCE[dtype])
    for view in views:
        assert view.dtype == dtype
        assert view.is_contiguous(memory_format=torch.channels_last)


def test_make_views_without_augmentation_matches_palette_across_chunks(device, monkeypatch):
    monkeypatch.setattr("greyreid.kernels.views._PIXELS_PER_CHUNK", 2 * 32 * 22)
    images = torch.randint(256, (5, 32, 22, 3), dtype=torch.uint8, device=device)
    palette = Palette(("rgb", "grey", "hsv"))
    assert_close(make_views(images, palette), palette(images.permute(0, 3, 1, 2).float()))


def test_invalid_input_raises_value_error():
    with pytest.raises(ValueError, match="uint8"):
        make_views(torch.zeros(2, 8, 8, 3), Palette())
    with pytest.raises(ValueError, match=r"must be \[2, 11\]; got \[2, 7\]"):
        make_views(torch.zeros(2, 8, 8, 3).byte(), Palette(), torch.zeros(2, 7).int())
    with pytest.raises(ValueError, match="gray"):
        Palette(("gray",))
