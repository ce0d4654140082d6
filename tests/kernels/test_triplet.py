"""Compares `batch_hard_triplet` and `branch_triplets` with their float64 references."""

import pytest
import torch
from torch.testing import assert_close

from greyreid.kernels import batch_hard_triplet, branch_triplets, reference, triplet, triplet_triton

METRICS = ["euclidean", "cosine"]
GRADIENT_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_matches_reference(x, labels, device, margin=0.3, metric="euclidean", **masks):
    """Check the loss and its gradient, and return both."""
    x_float64 = x.double().requires_grad_()
    expected = reference.batch_hard_triplet(x_float64, labels, margin, metric, **masks)
    expected.backward()
    x = x.to(device).detach().requires_grad_()
    masks = {name: mask.to(device) for name, mask in masks.items()}
    loss = batch_hard_triplet(x, labels.to(device), margin, metric=metric, **masks)
    loss.backward()
    assert_close(loss.cpu().double(), expected, rtol=1e-4, atol=1e-6)
    error = (x.grad.cpu() - x_float64.grad).abs().max()
    assert error <= GRADIENT_TOLERANCE[x.dtype] * x_float64.grad.abs().max() + 1e-7
    return loss.item(), x.grad


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", GRADIENT_TOLERANCE, ids=str)
@pytest.mark.parametrize(("n", "dim"), [(5, 2), (16, 32), (37, 70)])
def test_batch_hard_triplet_matches_reference(device, metric, dtype, n, dim):
    labels = torch.arange(n) % (n // 4 + 1)
    assert_matches_reference(torch.randn(n, dim).to(dtype), labels, device, metric=metric)


@pytest.mark.slow
def test_large_batch_spans_several_blocks(device, monkeypatch):
    n = 1030
    if device == "cpu":  # Lower each threshold instead: the interpreter takes 30 s for 1030 rows.
        n = 134
        monkeypatch.setattr(triplet, "_ANCHOR_CHUNK_SIZE", 64)
        monkeypatch.setattr(triplet_triton, "MAX_SMALL_BATCH_SIZE", 128)
        monkeypatch.setitem(triplet_triton.BACKWARD_CONFIG, "BLOCK_PAIRS", 128)
    assert_matches_reference(torch.randn(n, 8), torch.randint(n // 5, (n,)), device)


@pytest.mark.slow
def test_large_batch_of_high_dimension_on_cpu():
    assert_matches_reference(torch.randn(520, 260), torch.randint(100, (520,)), "cpu")


def test_gradient_is_deterministic(device):
    n = 64 if device == "cuda" else 16
    x, labels = torch.randn(n, 600), torch.arange(n) // 4
    x[5] = (
        0  # The origin is every other identity's hardest negative, so gradients accumulate there.
    )
    _, first = assert_matches_reference(x, labels, device)
    _, second = assert_matches_reference(x, labels, device)
    assert torch.equal(first, second)


def test_one_dimensional_embeddings(device):
    assert_matches_reference(torch.randn(9, 1), torch.arange(9) // 3, device)


def test_duplicate_samples_have_a_finite_gradient(device):
    x = torch.randn(4, 20).mul(0.01).repeat_interleave(2, dim=0)
    loss, _ = assert_matches_reference(x, torch.arange(8) // 2, device)
    assert loss > 0


def test_loss_of_collapsed_embeddings_equals_the_margin(device):
    loss, _ = assert_matches_reference(torch.ones(8, 5), torch.arange(8) // 2, device)
    assert loss == pytest.approx(0.3)


def test_zero_embeddings_have_a_finite_cosine_gradient(device):
    x = torch.zeros(8, 5, device=device, requires_grad=True)
    loss = batch_hard_triplet(x, torch.arange(8, device=device) // 2, metric="cosine")
    loss.backward()
    assert loss.item() == pytest.approx(0.3)
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("labels", [[0], [0, 1, 2, 3], [5, 5, 5, 5], [0, 0, 1, 2, 3, 3]], ids=str)
def test_anchors_without_a_positive_or_a_negative_are_excluded(device, labels):
    assert_matches_reference(torch.randn(len(labels), 7), torch.tensor(labels), device, margin=5)


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"),
    [(1e4, 1, torch.float32), (0, 1e6, torch.float32), (0, 1e4, torch.float16)],
)
def test_large_norms_cause_no_cancellation_or_overflow(device, offset, scale, dtype):
    x = (torch.randn(32, 64) * scale + offset).to(dtype)
    assert_matches_reference(x, torch.arange(32) // 4, device)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_feature_propagates_to_the_loss(device, metric, value):
    x = torch.randn(8, 5, device=device)
    x[3, 1] = value
    assert not batch_hard_triplet(x, torch.arange(8, device=device) // 2, metric=metric).isfinite()


@pytest.mark.parametrize("metric", METRICS)
def test_masks_restrict_the_pairs(device, metric):
    masks = {"positives": torch.rand(40, 40) < 0.3, "negatives": (torch.rand(40, 40) < 0.1).T}
    labels = torch.arange(40) % 5
    assert_matches_reference(torch.randn(40, 12), labels, device, metric=metric, **masks)


def test_branch_triplets_matches_reference_with_distinct_dims_margins_and_masks(device):
    branches = [torch.randn(20, dim, device=device, requires_grad=True) for dim in (5, 64, 33)]
    labels, margins = torch.arange(20, device=device) // 4, [0.1, 2, 0.5]
    negatives = torch.rand(3, 20, 20, device=device) < 0.5
    grad_output = torch.rand(3, device=device)
    actual = branch_triplets(branches, labels, margins, negatives=negatives)
    expected = reference.branch_triplets(branches, labels, margins, negatives=negatives).float()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(x, branches, grad_output) for x in (actual, expected)))


def test_strided_inputs_under_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        assert_matches_reference(torch.randn(24, 40).T, (torch.arange(80) // 8)[::2], device)


@pytest.mark.slow
def test_onednn_path_under_autocast_and_compile():
    x, labels = torch.randn(128, 512, requires_grad=True), torch.arange(128) // 4
    expected = reference.batch_hard_triplet(x, labels)
    expected_gradient = torch.autograd.grad(expected, x)
    torch.compiler.reset()
    compiled = torch.compile(batch_hard_triplet, fullgraph=True, backend="aot_eager")
    for function in (batch_hard_triplet, compiled):
        with torch.autocast("cpu", torch.bfloat16):
            actual = function(x, labels)
        assert_close(actual.float(), expected.float())
        assert_close(torch.autograd.grad(actual, x), expected_gradient)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.slow
def test_compiles_without_a_graph_break(device, metric):
    x, labels = torch.randn(16, 9, device=device, requires_grad=True), torch.arange(16) // 4
    backend = "inductor" if device == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled = torch.compile(batch_hard_triplet, fullgraph=True, backend=backend)
    losses = [f(x, labels.to(device), metric=metric) for f in (compiled, batch_hard_triplet)]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


def test_no_host_synchronization(device):
    """A GPU reports synchronisations. On a CPU, reading the value of a fake tensor raises."""
    if device == "cuda":
        x, labels = torch.randn(16, 9).cuda().requires_grad_(), torch.arange(16).cuda() // 4
        torch.cuda.set_sync_debug_mode("error")
        try:
            batch_hard_triplet(x, labels).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        with torch._subclasses.FakeTensorMode():
            x = torch.randn(16, 9, requires_grad=True)
            batch_hard_triplet(x, torch.arange(16) // 4).backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize(
    ("shape", "label_count", "options", "message"),
    [
        ((4, 3), 5, {}, r"\[4, 3\] and \[5\]"),
        ((4,), 4, {}, r"must be \[N, D\]"),
        ((0, 3), 0, {}, "at least 1"),
        ((4, 3), 4, {"metric": "manhattan"}, "manhattan"),
    ],
)
def test_invalid_input_raises_value_error(shape, label_count, options, message):
    with pytest.raises(ValueError, match=message):
        batch_hard_triplet(torch.zeros(shape), torch.zeros(label_count), **options)
