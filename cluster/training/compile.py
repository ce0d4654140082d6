"""Selects how backbones execute, from the device and `train.compile`."""

import math

import torch
from torch import nn

from greyreid.core.config.schema import Config
from greyreid.core.models.backbones.backbone import find_backbones
from greyreid.core.models.cpu_training import tune_for_cpu
from greyreid.core.models.network import Network

# Input pixels in a run. Below this, `torch.compile` takes more time than it saves.
_MIN_PIXELS_FOR_COMPILE = 5e10


def compile_backbones(
    module: nn.Module, config: Config, device: torch.device, sync_batchnorm: bool
) -> None:
    """Switch the backbones in `module` to fused kernels or `torch.compile`, where these apply.

    Neither is used with `sync_batchnorm` or ZeRO stage 3, which communicate inside the backbone.
    """
    mode, zero_stage = config.train.compile, config.cluster.zero_stage
    on_gpu, backbones = device.type == "cuda", find_backbones(module)
    if not on_gpu:
        for backbone in backbones:
            tune_for_cpu(backbone)
    if not mode or zero_stage == 3 or sync_batchnorm:
        return
    pixel_count = config.train.steps * config.batch.size * math.prod(config.data.size)
    should_compile = mode is True or (on_gpu and pixel_count >= _MIN_PIXELS_FOR_COMPILE)
    should_fuse = on_gpu and mode in ("fused", "cuda-graphs")
    for backbone in backbones:
        is_fused = should_fuse and backbone.enable_fused_kernels()
        if should_compile and not is_fused:
            backbone.compile(dynamic=False)
    if should_fuse and zero_stage == 0:
        for network in module.children():
            if isinstance(network, Network) and len(network.backbones) == 2:
                network.second_stream = torch.cuda.Stream()


def can_use_cuda_graphs(config: Config, device: torch.device) -> bool:
    is_requested = config.train.compile == "cuda-graphs"
    return is_requested and device.type == "cuda" and config.cluster.zero_stage == 0
