"""Helpers for tests that compare a method's losses with direct implementations."""

import torch

from greyreid.core.config.loading import load_recipe
from greyreid.core.config.registry import find_method
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches


def build_method_and_batch(recipe, data, device, settings):
    """Return a seeded method on `device`, and its first batch."""
    torch.manual_seed(0)
    config = load_recipe(recipe, settings)
    method_class = find_method(config.method)
    (train,), _ = method_class.add_labels(config, [read_data(data)])
    method = method_class(config, train, torch.device(device), fresh=True)
    for phase in method.phases:
        for module in phase.modules.values():
            module.to(device)
    return method, next(load_batches(method, range(1)))


def assert_losses_close(actual, expected, inputs):
    """Compare two loss dicts, in value and in their gradients with respect to `inputs`."""
    assert actual.keys() == expected.keys()
    for name in actual:
        assert expected[name] != 0, name
        results = [
            (
                loss.float(),
                torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True),
            )
            for loss in (actual[name], expected[name])
        ]
        torch.testing.assert_close(
            *results, atol=1e-4, rtol=1e-3, msg=lambda message, name=name: f"{name}: {message}"
        )
