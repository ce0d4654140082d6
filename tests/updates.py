"""Compares training runs by their weight updates.

A few steps at a small learning rate move each weight by less than any usable tolerance on the
weights themselves, so such a comparison would pass even if the optimiser never ran.
"""

import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch

from greyreid.cluster import train
from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.training import job
from tests.support import load_weights

# A tensor whose gradient is zero in theory, such as a bias before BatchNorm, is updated by rounding
# errors alone. Its error is measured against this fraction of the RMS update instead.
MIN_RELATIVE_UPDATE = 0.01
ROUNDING_ERROR = 2 * torch.finfo(torch.float32).eps  # relative to the stored weight
STATISTIC_SUFFIXES = ("running_mean", "running_var", "num_batches_tracked")


def compute_update_errors(actual, expected, initial):
    """Return ‖actual − expected‖ / ‖expected − initial‖ for each tensor of three state dicts."""
    assert actual.keys() == expected.keys() == initial.keys()
    updates = {name: (expected[name] - initial[name]).double() for name in expected}
    # BatchNorm's statistics move much further than parameters, so each group has its own scale.
    statistic_names = [name for name in updates if name.endswith(STATISTIC_SUFFIXES)]
    parameter_names = [name for name in updates if not name.endswith(STATISTIC_SUFFIXES)]
    assert any(updates[name].any() for name in parameter_names), "the run did not update weights"
    errors = {}
    for names in filter(None, [parameter_names, statistic_names]):
        rms_update = torch.cat([updates[name].flatten() for name in names]).square().mean().sqrt()
        for name in names:
            error = (actual[name] - expected[name]).double().norm()
            error -= ROUNDING_ERROR * expected[name].double().norm()
            min_norm = MIN_RELATIVE_UPDATE * rms_update * updates[name].numel() ** 0.5
            errors[name] = 0.0 if error <= 0 else float(error / max(updates[name].norm(), min_norm))
    return errors


def assert_updates_close(actual, expected, initial, tolerance):
    """Assert that no tensor's update has a relative error above `tolerance`."""
    errors = compute_update_errors(actual, expected, initial)
    failures = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not failures, f"relative update errors above {tolerance}: {failures}"


def assert_same_updates(actual_run, expected_run, tolerance):
    """Apply `assert_updates_close` to the models of two runs with the same initial weights."""
    initial = rebuild_initial_weights(expected_run)
    assert_updates_close(load_weights(actual_run), load_weights(expected_run), initial, tolerance)


@cache
def rebuild_initial_weights(run_directory):
    """Return the network's state dict before the first step, by starting the run again."""
    initial = {}

    def capture_weights(method, *_):
        initial.update({k: v.cpu().clone() for k, v in method.network.state_dict().items()})
        raise Stopped

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as directory:
        patch.setattr(job, "Trainer", capture_weights)
        with suppress(Stopped):
            train(run_directory / "config.yaml", run_directory / "data.csv", Path(directory))
    # Another random initialisation would inflate the updates, and any comparison would pass.
    final = load_weights(run_directory)
    similarities = [
        torch.cosine_similarity(final[name].flatten(), tensor.flatten(), dim=0)
        for name, tensor in initial.items()
        if tensor.ndim > 1
    ]
    assert torch.stack(similarities).median() > 0.5, "the initial weights were not reproduced"
    return initial
