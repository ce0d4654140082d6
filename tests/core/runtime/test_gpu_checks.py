"""An unusable GPU setup raises before any work starts. The devices and drivers are mocks."""

import pytest
import torch

from greyreid.core.runtime import gpu_checks
from greyreid.core.runtime.devices import select_device
from greyreid.core.runtime.errors import UserError


@pytest.fixture
def device_directory(monkeypatch, tmp_path):
    """Make torch find no GPU, and return the directory that replaces /dev."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpu_checks, "_DEVICE_DIRECTORY", tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.parametrize("gpu_indicator", ["CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "nvidia0"])
def test_missing_expected_gpu_raises_unless_cpu_is_requested(
    device_directory, monkeypatch, gpu_indicator
):
    assert select_device().type == "cpu"
    if gpu_indicator.isupper():
        monkeypatch.setenv(gpu_indicator, "1")
    else:
        (device_directory / gpu_indicator).touch()
    with pytest.raises(UserError, match="set CUDA_VISIBLE_DEVICES to an empty string"):
        select_device()
    assert select_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device().type == "cpu"


@pytest.mark.parametrize(
    ("capability", "compiler", "message"),
    [((7, 0), "sh", "V100 has compute capability 7.0"), ((7, 5), "no-such-cc", "a C compiler")],
)
def test_unsupported_gpu_or_missing_compiler_raises(monkeypatch, capability, compiler, message):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120"])
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UserError, match=message):
        gpu_checks.require_usable_gpu(torch.device("cuda"))
