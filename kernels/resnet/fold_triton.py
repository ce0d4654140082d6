"""Triton kernels that fold training-mode BatchNorm into a 1×1 convolution, and its gradient.

Each program processes one output channel. `layers.PointwiseConvNorm` has the equations and symbols.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from greyreid.kernels.dispatch import LAUNCH_OPTIONS
from greyreid.kernels.resnet.norm_triton import apply_relu, get_norm_state, update_running_stats

_PADDING = 16  # columns, so that the rows of V stay aligned


@triton.jit
def fold_norm_forward_kernel(
    weight: tl.tensor,  # W [N, K]
    weighted_covariance: tl.tensor,  # WΣ [N, K]
    input_mean: tl.tensor,  # μ [K]
    affine: tl.tuple,
    running: tl.tuple,
    folded: tl.tensor,  # out F [N, K]
    bias_and_inv_std: tl.tensor,  # out [2, N]: b and 1/σ
    row_count: tl.int32,
    K: tl.constexpr,
    EPS: tl.constexpr,
    MOMENTUM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel, inputs = tl.program_id(0), tl.arange(0, BLOCK)
    row, in_bounds = channel * K + inputs, inputs < K
    w = tl.load(weight + row, mask=in_bounds, other=0)
    mu = tl.load(input_mean + inputs, mask=in_bounds, other=0)
    variance = apply_relu(tl.sum(w * tl.load(weighted_covariance + row, mask=in_bounds, other=0)))
    inv_std = tl.rsqrt(variance + EPS)
    f = (w * (tl.load(affine[0] + channel) * inv_std)).to(folded.dtype.element_ty)
    tl.store(folded + row, f, mask=in_bounds)
    # Computing b from the rounded F makes the output mean exactly β.
    tl.store(
        bias_and_inv_std + channel, tl.load(affine[1] + channel) - tl.sum(f.to(tl.float32) * mu)
    )
    tl.store(bias_and_inv_std + tl.num_programs(0) + channel, inv_std)
    update_running_stats(
        running, channel, channel >= 0, tl.sum(w * mu), variance, row_count, MOMENTUM
    )


@triton.jit
def fold_norm_backward_kernel(
    weight: tl.tensor,  # W [N, K]
    weighted_covariance: tl.tensor,  # WΣ [N, K]
    input_mean: tl.tensor,  # μ [K]
    gamma: tl.tensor,  # [N]
    inv_stds: tl.tensor,  # 1/σ [N]
    grad_beta: tl.tensor,  # dβ [N]
    grad_weight: tl.tensor,  # GᵀX [N, K], overwritten with dW
    grad_gamma: tl.tensor,  # out [N]
    correction: tl.tensor,  # out [N, K + PADDING]: V, then u in every padding column
    row_count: tl.int32,
    K: tl.constexpr,
    PADDING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel, inputs = tl.program_id(0), tl.arange(0, BLOCK)
    row, in_bounds = channel * K + inputs, inputs < K
    w = tl.load(weight + row, mask=in_bounds, other=0)
    mu = tl.load(input_mean + inputs, mask=in_bounds, other=0)
    inv_std, d_beta = tl.load(inv_stds + channel), tl.load(grad_beta + channel)
    p = tl.load(grad_weight + row, mask=in_bounds, other=0) - d_beta * mu
    d_gamma = inv_std * tl.sum(p * w)
    tl.store(grad_gamma + channel, d_gamma)
    p -= d_gamma * inv_std * tl.load(weighted_covariance + row, mask=in_bounds, other=0)
    tl.store(grad_weight + row, tl.load(gamma + channel) * inv_std * p, mask=in_bounds)

    v = (w * (-d_gamma * inv_std / row_count)).to(correction.dtype.element_ty)
    u = -tl.sum(v.to(tl.float32) * mu) - d_beta / row_count
    out = correction + channel * (K + PADDING)
    tl.store(out + inputs, v, mask=in_bounds)
    tl.store(out + K + tl.arange(0, PADDING), u)


def compute_fold_norm_forward(
    weight: Tensor,
    weighted_covariance: Tensor,
    input_mean: Tensor,
    layer: nn.BatchNorm2d,
    x: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return F [N, K], b [N] and 1/σ [N], and update the running statistics of `layer`."""
    n, k = weight.shape
    folded, bias_and_inv_std = x.new_empty(n, k), weight.new_empty(2, n)
    fold_norm_forward_kernel[(n,)](
        weight,
        weighted_covariance,
        input_mean,
        *get_norm_state(layer),
        folded,
        bias_and_inv_std,
        len(x),
        K=k,
        EPS=layer.eps,
        MOMENTUM=layer.momentum,
        BLOCK=triton.next_power_of_2(k),
        **LAUNCH_OPTIONS,
    )
    return folded, bias_and_inv_std[0], bias_and_inv_std[1]


def compute_fold_norm_backward(
    saved: tuple[Tensor, ...], grad_beta: Tensor, grad_weight: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """Return dγ [N] and [V u] [N, K + padding], from `saved` = (W, WΣ, μ, γ, 1/σ).

    `grad_weight` [N, K] holds GᵀX on entry, and is overwritten with dW.
    """
    n, k = grad_weight.shape
    grad_gamma, correction = torch.empty_like(grad_beta), x.new_empty(n, k + _PADDING)
    block = triton.next_power_of_2(k)
    fold_norm_backward_kernel[(n,)](
        *saved,
        grad_beta,
        grad_weight,
        grad_gamma,
        correction,
        len(x),
        k,
        _PADDING,
        block,
        **LAUNCH_OPTIONS,
    )
    return grad_gamma, correction
