"""The comparison of weight updates, on which the tests of GPUs and ranks depend."""

import pytest
import torch

from greyreid.cluster import train
from tests.support import NO_TEST_SPLIT, TINY, assert_same_weights, load_weights
from tests.updates import assert_same_updates, assert_updates_close, rebuild_initial_weights

SLOW_ADAMW = [*TINY, "optimizer.name=adamw", "optimizer.lr=1e-5", NO_TEST_SPLIT]


@pytest.fixture(scope="module")
def adamw_run(synthetic_dataset, tmp_path_factory):
    train(
        "greyreid", synthetic_dataset, run_directory := tmp_path_factory.mktemp("adamw"), SLOW_ADAMW
    )
    return run_directory


def test_wrong_schedule_fails_although_the_weights_are_close(
    synthetic_dataset, adamw_run, tmp_path
):
    """A replayed graph that froze its learning rate would have this fault."""
    train("greyreid", synthetic_dataset, tmp_path, [*SLOW_ADAMW, "optimizer.milestones=[]"])
    assert_same_weights(tmp_path, adamw_run, 1e-2)
    with pytest.raises(AssertionError, match="relative update errors"):
        assert_same_updates(tmp_path, adamw_run, 0.2)


@pytest.mark.parametrize("factor", [0, -1, 1.1, torch.nan])
def test_wrong_update_of_one_tensor_fails(adamw_run, factor):
    initial, expected = rebuild_initial_weights(adamw_run), load_weights(adamw_run)
    name = "heads.grey.parts.0.weight"
    assert (expected[name] - initial[name]).abs().max() < 2e-5  # no more than the summed rates
    actual = expected | {name: initial[name].lerp(expected[name], factor)}
    with pytest.raises(AssertionError, match=name):
        assert_updates_close(actual, expected, initial, 0.05)


def test_rounding_errors_pass(adamw_run):
    initial, expected = rebuild_initial_weights(adamw_run), load_weights(adamw_run)
    actual = {
        name: tensor.nextafter(2 * tensor) if tensor.is_floating_point() else tensor
        for name, tensor in expected.items()
    }
    assert_updates_close(actual, expected, initial, 1e-6)


def test_run_without_updates_is_rejected_as_a_reference(adamw_run):
    initial = rebuild_initial_weights(adamw_run)
    with pytest.raises(AssertionError, match="did not update"):
        assert_updates_close(initial, initial, initial, 0.05)
