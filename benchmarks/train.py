"""Training steps with loading and DeepSpeed, against a plain PyTorch loop on the same weights."""

from collections.abc import Generator, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch

from benchmarks import plain
from benchmarks.timing import (
    DEVICE,
    GREYREID,
    ON_GPU,
    PeakMemory,
    Result,
    build_result,
    measure_seconds,
    run_in_subprocess,
    summarize_samples,
)
from greyreid.core import keep_freed_memory
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches
from greyreid.core.methods.greyreid.method import GreyReID

_BASELINE, _TUNED_BASELINE = "fast-reid's settings", "those with bf16, channels-last and compile"
_BF16 = "greyreid with train.precision=bf16"
_CUDA_GRAPHS = "greyreid with train.compile=cuda-graphs"
_VARIANT_OVERRIDES = {
    _BF16: {"train.precision": "bf16"},
    _CUDA_GRAPHS: {"train.compile": "cuda-graphs"},
}
_FLOPS_PER_IMAGE = {"resnet50": 72.5e9}
_INSTANCES_PER_IDENTITY = 4  # as in the recipe greyreid


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    if quick:
        cases = [("resnet10t", (64, 32), 4, [_BASELINE])]
    elif ON_GPU:
        cases = [
            ("resnet50", (384, 128), 32, [_BASELINE, _CUDA_GRAPHS, _TUNED_BASELINE]),
            ("resnet50", (384, 128), 4, [_BASELINE, _CUDA_GRAPHS]),
        ]
    else:
        cases = [
            ("resnet18", (128, 64), 16, [_BASELINE, _BF16]),
            ("resnet50", (384, 128), 4, [_BASELINE, _BF16]),
        ]
    for backbone, size, identity_count, variants in cases:
        overrides = {
            "model.backbone": backbone,
            "data.size": size,
            "batch.identities": identity_count,
        }
        measurements = {
            variant: run_in_subprocess(_time_steps, variant, data_directory, overrides)
            for variant in (GREYREID, *variants)
        }
        expected_loss = measurements[GREYREID]["first_loss"]
        for measurement in measurements.values():
            loss_error = abs(measurement["first_loss"] - expected_loss)
            assert loss_error < 0.02 * expected_loss, measurements
        batch_size = _INSTANCES_PER_IDENTITY * identity_count
        case = f"training two {backbone} at {size[0]} × {size[1]}, batch {batch_size}"
        flops = _FLOPS_PER_IMAGE.get(backbone, 0) * batch_size
        yield build_result(case, measurements, flops, images=batch_size)


def _time_steps(variant: str, data_directory: Path, overrides: dict[str, Any]) -> Result:
    config = load_recipe("greyreid", overrides | _VARIANT_OVERRIDES.get(variant, {}))
    torch.manual_seed(0)
    method = GreyReID(config, read_data(data_directory, quiet=True).train, DEVICE, fresh=False)
    if variant in (_BASELINE, _TUNED_BASELINE):
        losses = _run_baseline_steps(method, tuned=variant == _TUNED_BASELINE)
    else:
        losses = _run_greyreid_steps(method)
    with PeakMemory() as memory:
        first_loss = float(next(losses))
        measure_seconds(lambda: next(losses), 5 if ON_GPU else 2)  # warm-up
    samples = [measure_seconds(lambda: next(losses), 10 if ON_GPU else 1) for _ in range(7)]
    losses.close()
    return summarize_samples(samples) | {"peak_bytes": memory.bytes, "first_loss": first_loss}


def _run_greyreid_steps(method: GreyReID) -> Generator[Any, None, None]:
    """Yield the total loss of each training step."""
    from greyreid.cluster.training.process_group import init_process_group
    from greyreid.cluster.training.step import TrainStep

    keep_freed_memory()  # as the train command does
    with init_process_group(timeout=600):
        train_step = TrainStep(method)
        for step, batch in enumerate(load_batches(method, range(10**6))):
            yield sum(train_step.run_phases(batch, step).values())


def _run_baseline_steps(method: GreyReID, tuned: bool) -> Generator[Any, None, None]:
    """Yield the total loss of each step of the plain loop, on the same batches."""
    config = method.config
    trainer = plain.BaselineTrainer(method.network, method.classifiers, config.optimizer.lr, tuned)
    path_batches = (method.plan(step).paths.tolist() for step in count())
    for step, views in enumerate(plain.load_views(path_batches, config.data.size, augment=True)):
        labels = torch.from_numpy(method.plan(step).labels["identity"]).to(DEVICE)
        yield trainer.run_step(views, labels)
