"""`greyreid doctor`: library versions, and a check of each kernel against its reference."""

import platform
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from greyreid import kernels
from greyreid.core.config.schema import AugmentConfig
from greyreid.core.data.loading.source import decode_batches, has_dali
from greyreid.core.data.sampler import sample_augmentation
from greyreid.core.runtime.devices import has_bf16, select_device
from greyreid.core.runtime.versions import get_installed_versions
from greyreid.kernels import reference
from greyreid.kernels.dispatch import should_use_triton
from greyreid.launch.output import print_table

_LIBRARIES = (
    "greyreid",
    "torch",
    "triton",
    "nvidia-dali-cuda130",
    "deepspeed",
    "ray",
    "mlflow",
    "timm",
    "openvino",
    "onnxruntime",
)
_KERNEL_TOLERANCE = 1e-4
_DECODER_TOLERANCE = 0.03

ErrorMeasure = Callable[[torch.device], float]


def run_diagnostics() -> bool:
    """Print the environment and each check's result. Return whether all checks passed."""
    device = select_device()
    environment_rows = _describe_environment(device)
    checks: dict[str, tuple[ErrorMeasure, float]] = {
        "triplet, euclidean": (partial(_measure_triplet_error, "euclidean"), _KERNEL_TOLERANCE),
        "triplet, cosine": (partial(_measure_triplet_error, "cosine"), _KERNEL_TOLERANCE),
        "views": (_measure_views_error, _KERNEL_TOLERANCE),
        "grey": (_measure_grey_error, _KERNEL_TOLERANCE),
    }
    if has_dali():
        checks["DALI beside Pillow"] = (_measure_decoder_error, _DECODER_TOLERANCE)
    results = {name: _run_check(*check, device) for name, check in checks.items()}
    print_table([*environment_rows, *results.items()], left_aligned_count=2)
    return all(result.startswith("ok") for result in results.values())


def _describe_environment(device: torch.device) -> list[tuple[str, str]]:
    gpu_names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = get_installed_versions(_LIBRARIES)
    return [
        *((name, versions.get(name, "not installed")) for name in ("python", *_LIBRARIES)),
        ("CPU", f"{platform.machine()}, {torch.get_num_threads()} threads"),
        ("GPU", ", ".join(gpu_names) or "none"),
        ("bf16", "native" if has_bf16(device) else "not native"),
        ("kernels", "Triton" if should_use_triton(torch.empty(0, device=device)) else "PyTorch"),
    ]


def _run_check(measure_error: ErrorMeasure, tolerance: float, device: torch.device) -> str:
    torch.manual_seed(0)
    try:
        error = measure_error(device)
    except Exception as exception:  # A driver's or a compiler's exception is the diagnosis.
        return f"FAILED: {exception!r}"
    return f"{'ok' if error <= tolerance else 'FAILED'}: relative error {error:.1e}"


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return max |actual − expected| / max |expected|. `expected` is on the CPU."""
    actual, expected = actual.detach().cpu(), expected.detach()
    return float((actual - expected).abs().max() / expected.abs().max())


def _measure_triplet_error(metric: kernels.triplet.Metric, device: torch.device) -> float:
    """Return the sum of the loss's and the gradient's relative errors."""
    features, labels = torch.randn(50, 70, requires_grad=True), torch.arange(50) // 4
    actual = kernels.batch_hard_triplet(features.to(device), labels.to(device), metric=metric)
    expected = reference.batch_hard_triplet(features, labels, metric=metric)
    gradients = (torch.autograd.grad(loss, features)[0] for loss in (actual, expected))
    return _compute_relative_error(actual, expected) + _compute_relative_error(*gradients)


def _measure_views_error(device: torch.device) -> float:
    images, palette = torch.randint(256, (6, 40, 18, 3), dtype=torch.uint8), kernels.Palette()
    config = AugmentConfig(shift=0.2, jitter=0.2)
    augmentation = torch.from_numpy(
        sample_augmentation(np.random.default_rng(0), 6, (40, 18), config)
    )
    actual = torch.stack(kernels.make_views(images.to(device), palette, augmentation.to(device)))
    return _compute_relative_error(actual, reference.make_views(images, palette, augmentation))


def _measure_grey_error(device: torch.device) -> float:
    images = torch.rand(3, 3, 21, 10)
    actual = kernels.rgb_to_grey(images.to(device))
    return _compute_relative_error(actual, reference.rgb_to_grey(images))


def _measure_decoder_error(device: torch.device) -> float:
    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory, "noise.jpg"))
        pixels = np.random.default_rng(0).integers(256, size=(24, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((48, 96)).save(path)
        actual = next(decode_batches([[path]], (96, 48), device, "dali"))
        expected = next(decode_batches([[path]], (96, 48), device, "pillow"))
    return _compute_relative_error(actual.float(), expected.float().cpu())
