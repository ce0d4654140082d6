"""Compares CTGAN's losses and their gradients with direct implementations."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from greyreid.core.methods.color.regions import GarmentMasks
from greyreid.core.models.storage import StoredModel
from tests.core.methods.loss_checks import assert_losses_close, build_method_and_batch
from tests.support import TINY_CTGAN


@pytest.mark.parametrize("generator_name", ["dyer", "painter"])
def test_losses_match_reference(synthetic_dataset, trained_run, device, generator_name):
    settings = [
        *TINY_CTGAN,
        f"ctgan.reid_model={trained_run}",
        f"ctgan.translator={generator_name}",
    ]
    method, batch = build_method_and_batch("ctgan", synthetic_dataset, device, settings)
    (real,), generator, critic = batch.views, method.network, method.critic
    if generator_name == "dyer":
        torch.nn.init.normal_(generator.locator.last.weight)
    colors, targets, identities = (batch.labels[name] for name in ("colors", "targets", "identity"))
    colors[:2, 1] = targets[:2, 1] = -1  # The first identity's lower colour is unknown.
    fake = generator(real, targets)
    color_counts = [len(names) for names in generator.spec.colors.values()]

    def compute_color_loss(images, labels):
        garment_logits = critic(images)[1].split(color_counts, dim=1)
        garment_losses = [
            [-logits[i].log_softmax(0)[label] for i, label in enumerate(column) if label >= 0]
            for logits, column in zip(garment_logits, labels.T, strict=True)
        ]
        return sum(torch.stack(losses).mean() for losses in garment_losses)

    def compute_gradient_penalty(i):
        weight = batch.labels["blend"][i]
        image = ((1 - weight) * real[i] + weight * fake[i].detach())[None].requires_grad_()
        (gradient,) = torch.autograd.grad(critic(image)[0], image, create_graph=True)
        return (gradient.norm() - 1) ** 2

    expected = {
        "critic/adversarial": critic(fake.detach())[0].mean() - critic(real)[0].mean(),
        "critic/penalty": 10 * sum(map(compute_gradient_penalty, range(8))) / 8,
        "critic/color": compute_color_loss(real, colors),
    }
    assert_losses_close(method.compute_critic_losses(batch), expected, list(critic.parameters()))

    reid_model = StoredModel.from_directory(trained_run).load_embedder().to(device)
    resized = F.interpolate((fake + 1) * 127.5, (64, 32), mode="bilinear")
    features = reid_model(reid_model.palette(resized))
    pairs = [
        [a, b] for a, b in itertools.combinations(range(8), 2) if identities[a] == identities[b]
    ]
    assert all(torch.equal(targets[a], targets[b]) for a, b in pairs)
    distances = [1 - torch.cosine_similarity(*features[pair], dim=0) for pair in pairs]
    restored = generator(fake, colors.masked_fill(targets < 0, -1))
    expected = {
        "translator/adversarial": -critic(fake)[0].mean(),
        "translator/color": compute_color_loss(fake, torch.where(targets < 0, colors, targets)),
        "translator/cycle": 10 * (restored - real).abs().mean(),
        "translator/identity": sum(distances) / 4,
    }
    if generator_name == "dyer":
        mask_error = generator.predict_masks(real) - GarmentMasks(real).compute_masks()
        expected["translator/guide"] = method.config.ctgan.guide_weight * mask_error.square().mean()
    actual = method.compute_translator_losses(batch)
    assert_losses_close(actual, expected, list(generator.parameters()))
