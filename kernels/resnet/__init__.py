"""Fused forward and backward passes of a bottleneck ResNet, which reduce GPU memory traffic.

`network` checks whether a model is supported, and connects its stem and stages to autograd. Each
stage consists of `layers` with explicit backward passes, which launch the `*_triton` kernels.
Activations are matrices [M, C], with one row per pixel of a channels-last batch.
"""
