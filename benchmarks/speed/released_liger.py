"""Liger's layer norm, with its reference."""

import torch
from liger_kernel.ops.layer_norm import LigerLayerNormFunction

EPSILON = 1e-5


def make_inputs(dtype, device):
    shapes = (8, 64), (64,), (64,)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def kernel(x, weight, bias):
    return LigerLayerNormFunction.apply(x, weight, bias, EPSILON)


def reference(x, weight, bias):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, EPSILON)
