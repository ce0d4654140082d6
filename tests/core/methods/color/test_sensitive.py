"""Color-Sensitive's batches, and its losses compared with direct implementations."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from greyreid.core.methods.method import select_losses
from tests.core.methods.loss_checks import assert_losses_close, build_method_and_batch
from tests.support import TINY_COLOR

REAL_COUNT, BATCH_SIZE, STRIPE_COUNT = 8, 20, 2


def build_color_sensitive(data, fakes, *settings, device="cpu"):
    settings = [*TINY_COLOR, f"data.fakes={fakes}", f"model.parts={STRIPE_COUNT}", *settings]
    return build_method_and_batch("color-sensitive", data, device, settings)


def compute_triplet_loss(embeddings, is_positive, is_negative):
    """Return the batch-hard cosine loss, for predicates on (anchor, sample) indices."""
    losses = []
    for a, anchor in enumerate(embeddings):
        distances = 1 - torch.cosine_similarity(anchor, embeddings)
        positives = [p for p in range(len(embeddings)) if p != a and is_positive(a, p)]
        negatives = [n for n in range(len(embeddings)) if is_negative(a, n)]
        if positives and negatives:
            losses.append((0.1 + distances[positives].max() - distances[negatives].min()).relu())
    return torch.stack(losses).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("drop", "threshold"), [("unchanged", 0.6), ("distant", 0.4)])
def test_losses_match_reference(synthetic_dataset, recolored_dataset, device, drop, threshold):
    settings = ["color.dropout=0", f"color.drop={drop}", f"color.unchanged_above={threshold}"]
    method, batch = build_color_sensitive(
        synthetic_dataset, recolored_dataset, *settings, device=device
    )
    labels, color_labels = batch.labels["identity"], batch.labels["colors"].clone()
    color_labels[:2, 0] = 0  # The first identity's real upper colour is unknown.
    identities, colors = labels.tolist(), color_labels.tolist()
    is_real = [i < REAL_COUNT for i in range(BATCH_SIZE)]
    pooled = torch.randn(BATCH_SIZE, STRIPE_COUNT, method.network.channels, device=device) + 1.2
    pooled.requires_grad_()

    def is_recolored(a, n):
        differs = any(x and y and x != y for x, y in zip(colors[a], colors[n], strict=True))
        return identities[a] == identities[n] and differs

    def compute_stripe_losses(stripe):
        features = pooled[:, stripe]
        embeddings = method.embedders[stripe](features)

        def compute_identity_triplet(real_anchor, real_negative):
            return compute_triplet_loss(
                embeddings,
                lambda a, p: (
                    is_real[a] == is_real[p] == real_anchor and identities[a] == identities[p]
                ),
                lambda a, n: is_real[n] == real_negative and identities[a] != identities[n],
            )

        def is_color_negative(a, n):
            if not is_recolored(a, n):
                return False
            similarity = torch.cosine_similarity(features[a], features[n], dim=0)
            return bool(similarity <= 0.6) == (drop == "unchanged")

        pairs = list(itertools.product(range(BATCH_SIZE), repeat=2))
        negative_count = sum(is_color_negative(*pair) for pair in pairs)
        logits = method.classifiers[stripe](features[:REAL_COUNT])
        return {
            "cross_entropy": F.cross_entropy(logits, labels[:REAL_COUNT]),
            "triplet/real": compute_identity_triplet(real_anchor=True, real_negative=True),
            "triplet/real_real_fake": compute_identity_triplet(True, False),
            "triplet/fake_fake_real": compute_identity_triplet(False, True),
            "triplet/color": compute_triplet_loss(
                embeddings,
                lambda a, p: identities[a] == identities[p] and colors[a] == colors[p],
                is_color_negative,
            ),
            "share/color_pairs": negative_count / sum(is_recolored(*pair) for pair in pairs),
        }

    stripes = [compute_stripe_losses(stripe) for stripe in range(STRIPE_COUNT)]
    expected = {name: sum(losses[name] for losses in stripes) / STRIPE_COUNT for name in stripes[0]}
    actual = method.losses_of(pooled, batch.labels | {"colors": color_labels})
    expected_fraction = expected.pop("share/color_pairs")
    assert 0 < expected_fraction < 1
    assert float(actual.pop("share/color_pairs")) == pytest.approx(expected_fraction)
    assert_losses_close(actual, expected, [pooled])


def test_fakes_can_be_classified_as_new_identities(synthetic_dataset, recolored_dataset):
    settings = ["color.fakes_show=new-people", "color.classify_fakes=true"]
    method, batch = build_color_sensitive(synthetic_dataset, recolored_dataset, *settings)
    real_classes, fake_classes = batch.labels["identity"].tensor_split([REAL_COUNT])
    assert torch.equal(real_classes, batch.labels["owner"][:REAL_COUNT])
    assert (fake_classes >= method.identity_count).all()
    assert fake_classes.unique(return_counts=True)[1].tolist() == [2] * 6
    assert method.classifiers[0][-1].out_features == 8 * (1 + 3)  # 8 identities, 3 fake outfits
    pooled = torch.randn(BATCH_SIZE, STRIPE_COUNT, method.network.channels, requires_grad=True)
    method.losses_of(pooled, batch.labels)["cross_entropy"].backward()
    assert pooled.grad[REAL_COUNT:].any()


@pytest.mark.parametrize(("stage", "loss_count"), [("baseline", 2), ("real+fake", 4), ("full", 5)])
def test_each_stage_adds_losses(synthetic_dataset, recolored_dataset, stage, loss_count):
    method, batch = build_color_sensitive(
        synthetic_dataset, recolored_dataset, f"color.stage={stage}"
    )
    assert len(select_losses(method.losses(batch))) == loss_count


def test_each_fake_has_a_real_image_of_its_identity_and_a_fake_positive(
    synthetic_dataset, recolored_dataset
):
    method, _ = build_color_sensitive(synthetic_dataset, recolored_dataset)
    for step in range(5):
        batch_spec = method.plan(step)
        assert batch_spec.get_indices(method.image_table) is not None
        is_fake = [path.startswith(str(recolored_dataset)) for path in batch_spec.paths]
        assert is_fake == [i >= REAL_COUNT for i in range(BATCH_SIZE)]
        identities = batch_spec.labels["identity"]
        assert set(identities[REAL_COUNT:]) < set(identities[:REAL_COUNT])
        outfits = np.column_stack([identities, batch_spec.labels["colors"]])[REAL_COUNT:]
        assert list(np.unique(outfits, axis=0, return_counts=True)[1]) == [2] * 6
