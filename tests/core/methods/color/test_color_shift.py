"""The colour-shift generator, before any training."""

import pytest
import torch

from benchmarks.translator_quality import measure_generator_quality
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.provenance import Provenance
from greyreid.core.data.readers import read_data
from greyreid.core.data.synthetic.dataset import generate_dataset
from greyreid.core.methods.color.color_shift import ColorShiftGenerator, restore_lightness
from greyreid.core.methods.color.ctgan import CTGAN
from greyreid.core.methods.color.labels import add_color_labels
from greyreid.core.methods.color.translator import TranslatorSpec
from greyreid.core.models.storage import save_model


def build_generator(size):
    torch.manual_seed(0)
    colors = {"upper": ("red", "blue"), "lower": ("black", "white")}
    generator = ColorShiftGenerator(TranslatorSpec(channels=4, blocks=1, colors=colors), size)
    generator.dyes.uniform_(-1, 1)
    return generator


@pytest.mark.slow
def test_garment_is_recolored_while_pattern_and_background_are_preserved(tmp_path):
    data = tmp_path / "data"
    generate_dataset(data, identity_count=12, masks=True)
    (train,), _ = add_color_labels([read_data(data)], None)
    config = load_recipe("ctgan-cpu", ["ctgan.identity_weight=0", "batch.identities=2"])
    generator = CTGAN(config, train, torch.device("cpu"), fresh=True).network
    save_model(tmp_path / "model", generator, generator.state_dict(), Provenance())
    metrics = measure_generator_quality(tmp_path / "model", data)
    assert metrics["share_of_garment"] > 0.85
    assert metrics["pattern"] > 0.9
    assert metrics["change/outside"] < 0.05


@pytest.mark.parametrize("size", [(16, 16), (36, 20), (64, 32)])
def test_negative_targets_leave_the_image_unchanged(size):
    images = torch.rand(2, 3, *size) * 2 - 1
    assert torch.equal(build_generator(size)(images, torch.full((2, 2), -1)), images)


def test_restoring_lightness_preserves_grey_and_channel_order():
    real, fake = torch.rand(2, 4, 3, 8, 8, generator=torch.manual_seed(0)) * 2 - 1
    weights = torch.tensor(ColorShiftGenerator.palette.grey_weights).view(3, 1, 1)
    actual = restore_lightness(real, fake)
    torch.testing.assert_close((actual * weights).sum(1), (real * weights).sum(1))
    assert torch.equal(actual.argsort(1), fake.argsort(1)) and actual.abs().max() <= 1
    torch.testing.assert_close(restore_lightness(real, real), real)


@pytest.mark.parametrize("color", [(-1, -1, -1), (1, 1, 1), (1, -1, -1), (0.3, 0, -0.1)])
def test_uniform_image_has_finite_gradients(color):
    generator = build_generator((32, 16))
    images = torch.tensor(color).float().view(1, 3, 1, 1).expand(1, 3, 32, 16)
    generator(generator(images, torch.tensor([[0, 1]])), torch.tensor([[1, 0]])).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in generator.parameters())
