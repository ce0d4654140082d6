"""BatchNorm over the global batch. Unlike torch's `SyncBatchNorm`, it also runs on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from greyreid.core.config.schema import Config
from greyreid.core.runtime import ranks

_MIN_LOCAL_BATCH_SIZE = 32  # smaller shards have noisy statistics, and synchronise by default


class GlobalBatchNorm(nn.BatchNorm2d):
    """Replaces `layer`, and reuses its tensors. All ranks must have the same batch size."""

    def __init__(self, layer: nn.BatchNorm2d) -> None:
        super().__init__(
            layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats
        )
        for name, tensor in [
            *layer.named_parameters(recurse=False),
            *layer.named_buffers(recurse=False),
        ]:
            setattr(self, name, tensor)
        self.drop = getattr(layer, "drop", nn.Identity())  # as in timm's BatchNormAct2d
        self.act = getattr(layer, "act", nn.Identity())

    def forward(self, input: Tensor) -> Tensor:
        normalize = self._normalize_globally if self.training else super().forward
        return self.act(self.drop(normalize(input)))

    def _normalize_globally(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            mean, variance = _compute_global_moments(x)
            if self.running_mean is not None and self.running_var is not None:
                assert self.num_batches_tracked is not None
                count = _count_global_values(x)
                self.num_batches_tracked += 1
                momentum = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean, momentum)
                self.running_var.lerp_(variance * (count / (count - 1)), momentum)
        weight = self.weight if self.affine else torch.ones_like(mean)
        return _GlobalNormalize.apply(x, mean, variance, weight, self.bias, self.eps)


class _GlobalNormalize(torch.autograd.Function):
    """Normalises `x` [n, C, H, W] by global moments [C], with torch's inference-mode kernels.

    The backward pass includes the dependence of the moments on `x`. With x̂ the normalised `x`, and
    dγ and dβ summed over a channel's M values on all ranks, dx = γ / σ (dy − (dβ + dγ x̂) / M).
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, mean, variance, weight)
        ctx.eps = eps
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0, eps)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, variance, weight = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt_()
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad_output,
            x,
            weight,
            None,
            None,
            mean,
            inverse_std,
            True,
            ctx.eps,
            (False, True, True),
        )
        scale = weight * inverse_std
        global_sums = ranks.all_reduce_sum(torch.stack([grad_weight, grad_bias]))
        slope, offset = global_sums.mul_(scale).div_(-_count_global_values(x))
        grad_input = torch.native_batch_norm(x, slope, offset, mean, variance, False, 0, ctx.eps)[0]
        grad_input.addcmul_(grad_output, scale.view(-1, 1, 1))
        has_bias = ctx.needs_input_grad[4]
        return grad_input, None, None, grad_weight, grad_bias if has_bias else None, None


def _compute_global_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean [C] and biased variance [C] over all ranks, in float32 or wider."""
    accumulator_dtype = torch.promote_types(x.dtype, torch.float32)
    # The running statistics are not updated, but their dtype selects that of the result.
    placeholder = x.new_zeros(x.shape[1], dtype=accumulator_dtype)
    local_moments = torch.stack(torch.batch_norm_update_stats(x, placeholder, placeholder, 0))
    variances, means = torch.var_mean(ranks.gather(local_moments[None]), 0, correction=0)
    # The total variance is the mean of the ranks' variances plus the variance of their means.
    return means[0], means[1] + variances[0]


def _count_global_values(x: Tensor) -> int:
    return ranks.get_world_size() * x.numel() // x.shape[1]


def should_sync_batchnorm(config: Config, global_batch_size: int) -> bool:
    """Resolve `cluster.sync_batchnorm`, whose default depends on the images per rank."""
    world_size = ranks.get_world_size()
    if world_size == 1:
        return False
    if config.cluster.sync_batchnorm is None:
        return global_batch_size // world_size < _MIN_LOCAL_BATCH_SIZE
    return config.cluster.sync_batchnorm


def convert_to_global_batchnorm(module: nn.Module) -> None:
    """Replace each `BatchNorm2d` in `module` by a `GlobalBatchNorm`, in place."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.BatchNorm2d) and not isinstance(layer, GlobalBatchNorm):
            module.set_submodule(name, GlobalBatchNorm(layer))
