"""Compares GreyReID's losses and their gradients with direct implementations."""

import pytest
import torch.nn.functional as F

from greyreid.kernels import reference
from tests.core.methods.loss_checks import assert_losses_close, build_method_and_batch
from tests.support import TINY


@pytest.mark.parametrize("triplet_on", ["unit", "bn", "fc"])
@pytest.mark.slow
def test_losses_match_reference(synthetic_dataset, device, triplet_on):
    settings = [*TINY, f"loss.triplet_on={triplet_on}", "loss.triplet_weight=0.7"]
    settings += ["loss.margin.grey=0.5", "model.widths=[48,24,40]"]
    method, batch = build_method_and_batch("greyreid", synthetic_dataset, device, settings)
    features, labels = method.compute_features(batch), batch.labels["identity"]
    dims = {name: after_norm.shape[1] for name, (_, after_norm) in features.items()}
    assert dims == {"rgb": 48, "grey": 24, "joint": 40, "global": 112}
    expected = {}
    for name, (before_norm, after_norm) in features.items():
        probabilities = (after_norm @ method.classifiers[name].weight.T).softmax(1)
        expected[f"cross_entropy/{name}"] = -probabilities[range(8), labels].log().mean()
        x = {"unit": F.normalize(after_norm), "bn": after_norm, "fc": before_norm}[triplet_on]
        margin = 0.5 if name == "grey" else 0.3
        expected[f"triplet/{name}"] = 0.7 * reference.batch_hard_triplet(x, labels, margin)
    parameters = list(method.network.heads.parameters())
    assert_losses_close(method.losses_of(features, labels), expected, parameters)
