"""Tensor operations for Re-ID, each with a Triton implementation and a PyTorch implementation."""

from greyreid.kernels.grey import rgb_to_grey
from greyreid.kernels.normalize import GREY_WEIGHTS, Palette
from greyreid.kernels.triplet import batch_hard_triplet, branch_triplets
from greyreid.kernels.views import make_views

__all__ = [
    "GREY_WEIGHTS",
    "Palette",
    "batch_hard_triplet",
    "branch_triplets",
    "make_views",
    "rgb_to_grey",
]
