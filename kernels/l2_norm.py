"""L2 normalisation that is safe for zero vectors and for half precision."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def l2_normalize(vectors: Tensor) -> Tensor:
    """L2-normalise `vectors` [..., D] along the last axis, in float32 or wider.

    A zero vector stays zero, and has a finite gradient.
    """
    vectors = promote_to_float32(vectors)
    if vectors.requires_grad:
        return _L2Normalize.apply(vectors)
    return vectors / _compute_nonzero_norms(vectors)


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _compute_nonzero_norms(vectors: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return norms.masked_fill(norms == 0, 1)


class _L2Normalize(torch.autograd.Function):
    """Its backward pass takes four operations, a third as many as autograd would derive."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        norms = _compute_nonzero_norms(vectors)
        normalized = vectors / norms
        ctx.save_for_backward(norms, normalized)
        return normalized

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        norms, normalized = ctx.saved_tensors
        radial_component = (grad_output * normalized).sum(-1, keepdim=True)
        return torch.addcmul(grad_output, normalized, radial_component, value=-1) / norms
