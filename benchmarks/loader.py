"""Loading from files to both streams' device tensors, against Pillow and torchvision workers."""

from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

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
from greyreid.core.config.loading import load_recipe
from greyreid.core.data.loading.source import has_dali
from greyreid.core.data.readers import read_data
from greyreid.core.methods.batches import load_batches
from greyreid.core.methods.greyreid.method import GreyReID
from greyreid.core.runtime.memory import keep_freed_memory

_BASELINE = "Pillow and torchvision"
# Identities per batch, instances per identity, and the image size.
_SMALL_CASE, _PAPER_CASE = (16, 4, (128, 64)), (32, 4, (384, 128))
_ODD_CASE, _LARGE_CASE = (13, 4, (211, 77)), (80, 16, (128, 64))


def run_suite(data_directory: Path, quick: bool) -> Iterator[Result]:
    if quick:
        cases, images_per_sample = [(4, 2, (64, 32))], 0
    elif ON_GPU:
        cases, images_per_sample = [_PAPER_CASE], 12_000
    else:
        cases, images_per_sample = [_SMALL_CASE, _PAPER_CASE, _ODD_CASE, _LARGE_CASE], 3000
    for identity_count, instance_count, size in cases:
        batch_settings = {"identities": identity_count, "instances": instance_count}
        overrides = {"batch": batch_settings, "data.size": size}
        _check_loaders_agree(data_directory, overrides)
        batch_size = identity_count * instance_count
        batch_count = max(4, images_per_sample // batch_size)
        measurements = {
            name: run_in_subprocess(_time_loader, name, data_directory, overrides, batch_count)
            for name in (GREYREID, _BASELINE)
        }
        case = f"loader, batch {batch_size} at {size[0]} × {size[1]}"
        decoder = "DALI" if has_dali() else "Pillow"
        yield build_result(case, measurements, images=batch_size, decoder=decoder)


def _check_loaders_agree(data_directory: Path, overrides: dict[str, Any]) -> None:
    method = _build_method(data_directory, overrides | {"augment": {"flip": 0, "erase": 0}})
    pairs = zip(
        *(next(_iterate_views(name, method)) for name in (GREYREID, _BASELINE)), strict=True
    )
    assert all((actual - expected).abs().mean() < 0.02 for actual, expected in pairs)


def _build_method(data_directory: Path, overrides: dict[str, Any]) -> GreyReID:
    config = load_recipe("greyreid", overrides | {"model.backbone": "resnet10t"})
    return GreyReID(config, read_data(data_directory, quiet=True).train, DEVICE, fresh=False)


def _iterate_views(loader_name: str, method: GreyReID) -> Iterator[Any]:
    if loader_name == GREYREID:
        return (batch.views for batch in load_batches(method, range(10**9)))
    path_batches = (method.plan(step).paths.tolist() for step in count())
    config = method.config
    return plain.load_views(path_batches, config.data.size, augment=config.augment.flip > 0)


def _time_loader(
    loader_name: str, data_directory: Path, overrides: dict[str, Any], batch_count: int
) -> Result:
    """Measure seconds per batch in the steady state, after the prefetch queues have drained."""
    if loader_name == GREYREID:
        keep_freed_memory()  # as the train command does
    batches = _iterate_views(loader_name, _build_method(data_directory, overrides))
    with PeakMemory() as memory:
        sum(1 for _ in islice(batches, 2 * batch_count))
    samples = [measure_seconds(lambda: next(batches), batch_count) for _ in range(5)]
    return summarize_samples(samples) | {"peak_bytes": memory.bytes}
