"""The triplet loss, forward and backward on four branches, and the views kernel."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import peers, plain
from benchmarks.timing import DEVICE, GREYREID, ON_GPU, Result, Workload, compare_implementations
from greyreid.core.config.schema import AugmentConfig
from greyreid.core.data.sampler import sample_augmentation
from greyreid.kernels import Palette, branch_triplets, make_views

TripletLoss = Callable[[Tensor, Tensor], Tensor]

_BRANCH_DIMS = (512, 256, 512, 1280)
_MARGIN = 0.3
_TRIPLET_BATCH_SIZES = [32, 128, 333, 1280, 4096]
_VIEW_SHAPES = [(16, 128, 64), (128, 384, 128), (50, 211, 77), (1280, 384, 128)]


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    for batch_size in [32] if quick else _TRIPLET_BATCH_SIZES:
        yield _benchmark_triplet(batch_size)
    for shape in [(8, 64, 32)] if quick else _VIEW_SHAPES:
        yield _benchmark_views(*shape)


def _load_baseline_losses() -> dict[str, TripletLoss]:
    baselines: dict[str, TripletLoss] = {}
    if find_spec("fastreid"):
        baselines["fast-reid"] = partial(
            peers.load_fastreid_triplet(), margin=_MARGIN, norm_feat=False, hard_mining=True
        )
    else:
        baselines["plain PyTorch"] = plain.compute_triplet_loss
    if ON_GPU:
        baselines["the same, compiled"] = torch.compile(next(iter(baselines.values())))
    if find_spec("pytorch_metric_learning"):
        from pytorch_metric_learning import distances, losses, miners, reducers

        metric = distances.LpDistance(normalize_embeddings=False)
        miner = miners.BatchHardMiner(distance=metric)
        loss = losses.TripletMarginLoss(_MARGIN, distance=metric, reducer=reducers.MeanReducer())
        baselines["pytorch-metric-learning"] = lambda x, labels: loss(x, labels, miner(x, labels))
    return baselines


def _benchmark_triplet(batch_size: int) -> Result:
    branches = [
        torch.randn(batch_size, dim, device=DEVICE, requires_grad=True) for dim in _BRANCH_DIMS
    ]
    labels = torch.arange(batch_size, device=DEVICE) % (batch_size // 4)

    def backpropagate_sum(branch_losses: Tensor) -> Tensor:
        total = branch_losses.sum()
        torch.autograd.grad(total, branches)
        return total.detach()

    def run_kernel() -> Tensor:
        return backpropagate_sum(branch_triplets(branches, labels, [_MARGIN] * len(branches)))

    def run_baseline(loss: TripletLoss) -> Tensor:
        return backpropagate_sum(torch.stack([loss(features, labels) for features in branches]))

    implementations: dict[str, Workload] = {GREYREID: run_kernel}
    for name, loss in _load_baseline_losses().items():
        implementations[name] = partial(run_baseline, loss)
    return compare_implementations(
        f"triplet, N = {batch_size}",
        implementations,
        partial(torch.allclose, rtol=1e-3),
        rounds=9 if batch_size < 2000 else 3,
        flops=2 * batch_size**2 * sum(_BRANCH_DIMS),
    )


def _benchmark_views(batch_size: int, height: int, width: int) -> Result:
    images = torch.randint(256, (batch_size, height, width, 3), dtype=torch.uint8, device=DEVICE)
    rng, palette = np.random.default_rng(0), Palette()
    parameters = sample_augmentation(rng, batch_size, (height, width), AugmentConfig())
    augmentation = torch.from_numpy(parameters).to(DEVICE)
    dtype, tolerance = (torch.bfloat16, 0.02) if ON_GPU else (torch.float32, 1e-4)
    mean, std, grey_weights = torch.tensor(
        [palette.mean, palette.std, palette.grey_weights], device=DEVICE
    ).view(3, 3, 1, 1)

    def run_pytorch() -> list[Tensor]:
        flip, _, _, top, bottom, left, right, *_ = augmentation.T[..., None, None, None]
        rgb = torch.where(flip > 0, images.flip(2), images).permute(0, 3, 1, 2) / 255
        y, x = torch.arange(height, device=DEVICE)[:, None], torch.arange(width, device=DEVICE)
        is_erased = (top <= y) & (y < bottom) & (left <= x) & (x < right)
        return [
            ((view - mean) / std)
            .masked_fill_(is_erased, 0)
            .to(dtype, memory_format=torch.channels_last)
            for view in (rgb, (rgb * grey_weights).sum(1, keepdim=True))
        ]

    def are_views_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
        pairs = zip(actual, expected, strict=True)
        return all(torch.allclose(*pair, atol=tolerance) for pair in pairs)

    return compare_implementations(
        f"views, {batch_size} × {height} × {width}",
        {
            GREYREID: lambda: make_views(images, palette, augmentation, dtype),
            "PyTorch": run_pytorch,
        },
        are_views_close,
        bytes_moved=images.numel() * (1 + 2 * dtype.itemsize),
    )
