"""The fused layers of a ResNet.

Each instance processes one batch. Its constructor runs the forward pass and saves what `backward`
needs; `backward` returns the input's gradient, and stores those of the parameters in a dict.
"""

from typing import Any

import torch
from torch import Tensor, nn

from greyreid.kernels.resnet.fold_triton import (
    compute_fold_norm_backward,
    compute_fold_norm_forward,
)
from greyreid.kernels.resnet.matmul_triton import compute_fused_matmul, compute_gated_matmul
from greyreid.kernels.resnet.norm_triton import (
    apply_norm_relu,
    compute_batch_stats,
    compute_partial_sums,
)

ParameterGradients = dict[Tensor, Tensor]


class NormRelu:
    """BatchNorm and ReLU of `x` [M, C]. The constructor computes only the statistics."""

    def __init__(self, x: Tensor, norm: nn.BatchNorm2d) -> None:
        self.x, self.norm, self.stats = x, norm, compute_batch_stats(x, norm)

    def compute_output(self) -> Tensor:
        """Return the activations [M, C]."""
        return apply_norm_relu(self.x, self.stats)

    def backward(self, grad_output: Tensor, gradients: ParameterGradients) -> Tensor:
        grad_affine = compute_partial_sums(self.x, grad_output, self.stats).sum(0)
        gradients[self.norm.bias], gradients[self.norm.weight] = grad_affine
        return apply_norm_relu(self.x, self.stats, grad_output, grad_affine)


class PointwiseConvNorm:
    """A 1×1 convolution and its BatchNorm, without materialising the convolution's wide output.

    The convolution is linear, so the statistics of XWᵀ follow from the mean μ and covariance Σ of
    the narrower input X [M, K]. Both layers then fold into one matrix product:

        σ² = diag(WΣWᵀ) + ε        F = γW / σ        b = β − Fμ        output = XFᵀ + b

    For the gradient G of `output`, with P = GᵀX − dβ μᵀ:

        dβ = Gᵀ1        dγ = diag(PWᵀ) / σ        dW = γ (P − dγ WΣ / σ) / σ
        V = −dγ W / (σM)        u = −Vμ − dβ / M        dX = GF + XVᵀF + uᵀF
    """

    def __init__(
        self, x: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, shortcut: Tensor | None = None
    ) -> None:
        """If `shortcut` [M, N] is passed, it is added to the output, and ReLU is applied."""
        self.x, self.conv, self.norm = x, conv, norm
        weight = conv.weight.flatten(1)
        mean = compute_partial_sums(x)[:, 0].sum(0).div_(len(x))
        covariance = _multiply_transposed(x, x).addr_(mean, mean, beta=1 / len(x), alpha=-1)
        weighted_covariance = compute_fused_matmul(weight, covariance.T)
        self.folded_weight, bias, inv_std = compute_fold_norm_forward(
            weight, weighted_covariance, mean, norm, x
        )
        self.saved = weight, weighted_covariance, mean, norm.weight, inv_std
        self.output = compute_fused_matmul(
            x, self.folded_weight.T, bias, shortcut, with_relu=shortcut is not None
        )

    def backward(
        self, grad_output: Tensor, grad_sums: Tensor, gradients: ParameterGradients
    ) -> Tensor:
        """`grad_output` is G, the gradient before any ReLU, and `grad_sums` [N] is Gᵀ1."""
        x, k = self.x, self.x.shape[1]
        grad_weight = _multiply_transposed(grad_output, x)  # overwritten with dW by the next call
        gradients[self.norm.weight], correction = compute_fold_norm_backward(
            self.saved, grad_sums, grad_weight, x
        )
        gradients[self.norm.bias], gradients[self.conv.weight] = grad_sums, grad_weight
        stats_term = correction.T @ self.folded_weight  # the rows of VᵀF, then uᵀF
        grad_x = torch.addmm(stats_term[k], x, stats_term[:k])
        return grad_x.addmm_(grad_output, self.folded_weight)


class Bottleneck:
    """timm's bottleneck `block`, applied to `x` [N, H, W, C]."""

    def __init__(self, x: Tensor, block: Any) -> None:
        self.x, self.block = x, block
        self.conv1_weight = block.conv1.weight.flatten(1).to(x.dtype)
        self.norm1 = NormRelu(flatten_pixels(x) @ self.conv1_weight.T, block.bn1)

        conv2 = block.conv2
        self.conv2_input = to_nchw(self.norm1.compute_output().unflatten(0, x.shape[:3]))
        self.conv2_weight = conv2.weight.to(x.dtype, memory_format=torch.channels_last)
        self.conv2_args = conv2.stride, conv2.padding, conv2.dilation, False, (0, 0), conv2.groups
        conv2_output = to_nhwc(
            torch.convolution(self.conv2_input, self.conv2_weight, None, *self.conv2_args)
        )
        self.norm2 = NormRelu(flatten_pixels(conv2_output), block.bn2)
        self.output_grid = conv2_output.shape[:3]

        self.downsample, shortcut = None, flatten_pixels(x)
        if block.downsample is not None:
            subsampled = flatten_pixels(self._subsample_pixels(x).contiguous())
            self.downsample = PointwiseConvNorm(subsampled, *block.downsample)
            shortcut = self.downsample.output
            del self.downsample.output  # the backward pass does not need it
        self.conv3 = PointwiseConvNorm(
            self.norm2.compute_output(), block.conv3, block.bn3, shortcut
        )
        self.output = self.conv3.output.unflatten(0, self.output_grid)

    def backward(
        self, grad_output: Tensor, grad_sums: Tensor, gradients: ParameterGradients
    ) -> tuple[Tensor, ...]:
        """Take the arguments of `PointwiseConvNorm.backward`; return those for the previous block.

        A stage's first block, which has `downsample`, returns only the unmasked gradient of `x`.
        """
        block, x = self.block, flatten_pixels(self.x)
        grad_conv2 = self.norm2.backward(
            self.conv3.backward(grad_output, grad_sums, gradients), gradients
        )
        grad_hidden, gradients[block.conv2.weight], _ = torch.ops.aten.convolution_backward(
            to_nchw(grad_conv2.unflatten(0, self.output_grid)),
            *(self.conv2_input, self.conv2_weight, None, *self.conv2_args, (True, True, False)),
        )
        grad_hidden = self.norm1.backward(flatten_pixels(to_nhwc(grad_hidden)), gradients)
        gradients[block.conv1.weight] = _multiply_transposed(grad_hidden, x)
        if not self.downsample:
            return compute_gated_matmul(grad_hidden, self.conv1_weight, grad_output, gate=x)
        grad_shortcut = self.downsample.backward(grad_output, grad_sums.clone(), gradients)
        if len(grad_shortcut) == len(x):  # stride 1
            return (grad_shortcut.addmm_(grad_hidden, self.conv1_weight),)
        grad_x = grad_hidden @ self.conv1_weight
        grad_shortcut = grad_shortcut.unflatten(0, self.output_grid)
        self._subsample_pixels(grad_x.view_as(self.x)).add_(grad_shortcut)
        return (grad_x,)

    def _subsample_pixels(self, x: Tensor) -> Tensor:
        stride_y, stride_x = self.block.downsample[0].stride
        return x[:, ::stride_y, ::stride_x]


def to_nhwc(x: Tensor) -> Tensor:
    """Permute [N, C, H, W] to contiguous [N, H, W, C]. A channels-last `x` is not copied."""
    return x.permute(0, 2, 3, 1).contiguous()


def to_nchw(x: Tensor) -> Tensor:
    """View [N, H, W, C] as channels-last [N, C, H, W]."""
    return x.permute(0, 3, 1, 2)


def flatten_pixels(x: Tensor) -> Tensor:
    """View [N, H, W, C] as [N × H × W, C]."""
    return x.flatten(0, 2)


def _multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right` in float32."""
    options = {} if left.dtype == torch.float32 else {"out_dtype": torch.float32}
    return torch.mm(left.T, right, **options)  # type: ignore[call-overload]
