"""Compiles every kernel to a cubin without a GPU.

It runs as a script in a subprocess, because this process defines the kernels for the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow

CAPABILITIES = [80, 90]
KERNEL_COUNT = 12
MAX_SHARED_BYTES = 99 * 1024  # the limit per block on the smallest Ampere GPUs


def launch_all_kernels():
    """Call the production launchers, with representative shapes and dtypes."""
    from timm.models.resnet import Bottleneck, ResNet

    from greyreid.kernels import Palette, triplet_triton, views_triton
    from greyreid.kernels.resnet.network import compute_fused_features

    bounds = [0, 256, 768, 1280, 2560]
    for dtype, n, cosine, masked in [
        (torch.float32, 128, False, False),
        (torch.float32, 4096, False, False),
        (torch.float32, 304, True, True),
        (torch.float16, 128, False, True),
        (torch.bfloat16, 4096, False, False),
    ]:
        packed, labels = torch.empty(n, 2560, dtype=dtype), torch.empty(n, dtype=torch.int64)
        mask = torch.empty(4, n, n, dtype=torch.bool) if masked else None
        losses, *saved = triplet_triton.launch_branch_triplets_forward(
            packed, labels, mask, mask, bounds, [0.3] * 4, cosine
        )
        triplet_triton.launch_branch_triplets_backward(losses, packed, *saved, bounds, cosine)

    images, parameters = torch.empty(8, 384, 128, 3).byte(), torch.empty(8, 11).int()
    for dtype, palette, augmentation in [
        (torch.bfloat16, Palette(), parameters),
        (torch.float32, Palette(("rgb", "hsv")), parameters),
        (torch.float16, Palette(), None),
    ]:
        views = torch.empty(2, *images.shape, dtype=dtype)
        views_triton.launch_make_views(views, images, palette, augmentation)
    for dtype, output_dtype in [(torch.uint8, torch.float32), (torch.bfloat16, torch.bfloat16)]:
        rgb = torch.empty(8, 3, 64, 32, dtype=dtype)
        grey = torch.empty(8, 64, 32, dtype=output_dtype)
        views_triton.launch_rgb_to_grey(grey, rgb, [0.3, 0.6, 0.1])

    model = ResNet(Bottleneck, (2, 1, 1, 1), 0, channels=(64,) * 4)
    compute_fused_features(model, torch.empty(16, 3, 128, 64).bfloat16()).sum().backward()


def compile_kernels(capability):
    """Return the compiled kernels. With `warmup`, Triton specialises them but does not launch."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton caches the target by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels, run_kernel = set(), triton.JITFunction.run

    def compile_kernel(*args, **kwargs):
        kernels.add(run_kernel(*args, **kwargs | {"warmup": True}))

    with pytest.MonkeyPatch.context() as patch, torch.device("meta"):
        patch.setattr(triton.JITFunction, "run", compile_kernel)
        launch_all_kernels()
    return kernels


def read_resource_usage(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        cuobjdump = triton.knobs.nvidia.cuobjdump.path
        report = subprocess.check_output(
            [cuobjdump, "--dump-resource-usage", cubin.name], text=True
        )
    usage = {key: int(value) for key, value in re.findall(r"([A-Z]+):(\d+)", report)}
    metadata = kernel.metadata
    return usage | {"kernel": kernel.name, "arch": metadata.target.arch, "SHARED": metadata.shared}


def test_all_kernels_compile_for_sm_80_and_sm_90_without_spills():
    output = subprocess.check_output([sys.executable, "-W", "error::UserWarning", __file__])
    usages = [json.loads(line) for line in output.splitlines()]
    for capability in CAPABILITIES:
        names = {usage["kernel"] for usage in usages if usage["arch"] == capability}
        assert len(names) == KERNEL_COUNT
    for usage in usages:
        assert usage["STACK"] == usage["LOCAL"] == 0, usage
        assert usage["SHARED"] <= MAX_SHARED_BYTES, usage


if __name__ == "__main__":
    for capability in CAPABILITIES:
        for kernel in compile_kernels(capability):
            print(json.dumps(read_resource_usage(kernel)))
