# ruff: noqa: E402
"""Eight of Liger's kernels, each with what it should compute in plain torch."""

import sys

# Liger needs neither, but spends seconds on each if it is installed, which would flatter our ratios.
sys.modules.update(peft=None, transformers=None)

import torch.nn.functional as F
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.poly_norm import LigerPolyNormFunction
from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

EPSILON = 1e-6


def rms_norm(x, weight):
    return LigerRMSNormFunction.apply(x, weight, EPSILON)


def plain_rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight


def add_rms_norm(x, residual, weight):
    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, EPSILON)


def plain_add_rms_norm(x, residual, weight):
    total = x + residual
    return plain_rms_norm(total, weight), total


def layer_norm(x, weight, bias):
    return LigerLayerNormFunction.apply(x, weight, bias, EPSILON)


def plain_layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias, EPSILON)


def poly_norm(x, weights, bias):
    return LigerPolyNormFunction.apply(x, weights, bias, EPSILON)


def plain_poly_norm(x, weights, bias):
    return sum(plain_rms_norm(x**power, weights[3 - power]) for power in (3, 2, 1)) + bias


def swiglu(gate, x):
    return LigerSiLUMulFunction.apply(gate, x)


def plain_swiglu(gate, x):
    return F.silu(gate) * x


def geglu(gate, x):
    return LigerGELUMulFunction.apply(gate, x)


def plain_geglu(gate, x):
    return F.gelu(gate, approximate="tanh") * x


def relu_squared(x):
    return LigerReLUSquaredFunction.apply(x)


def plain_relu_squared(x):
    return x.relu().square()


def softmax(x):
    return LigerSoftmaxFunction.apply(x)


def plain_softmax(x):
    return x.softmax(-1)
