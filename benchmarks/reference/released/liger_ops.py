"""Liger's kernels, each called as its namesake in plain.py is."""

from importlib import import_module

import preload  # noqa: F401
from plain import EPSILON, IGNORED


def _ops(name):
    return import_module(f"liger_kernel.ops.{name}")


def rms_norm(x, weight):
    return _ops("rms_norm").LigerRMSNormFunction.apply(x, weight, EPSILON)


def add_rms_norm(x, residual, weight):
    return _ops("fused_add_rms_norm").LigerFusedAddRMSNormFunction.apply(x, residual, weight, EPSILON)


def layer_norm(x, weight, bias):
    return _ops("layer_norm").LigerLayerNormFunction.apply(x, weight, bias, EPSILON)


def group_norm(x, weight, bias, groups):
    return _ops("group_norm").LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups, EPSILON)


def poly_norm(x, weights, bias):
    return _ops("poly_norm").LigerPolyNormFunction.apply(x, weights, bias, EPSILON)


def swiglu(gate, x):
    return _ops("swiglu").LigerSiLUMulFunction.apply(gate, x)


def geglu(gate, x):
    return _ops("geglu").LigerGELUMulFunction.apply(gate, x)


def relu_squared(x):
    return _ops("relu_squared").LigerReLUSquaredFunction.apply(x)


def softmax(x):
    return _ops("softmax").LigerSoftmaxFunction.apply(x)


def rope(q, k, cos, sin):
    return _ops("rope").LigerRopeFunction.apply(q, k, cos, sin)


def cross_entropy(logits, labels, reduction):
    function = _ops("cross_entropy").LigerCrossEntropyFunction
    return function.apply(logits, labels, None, IGNORED, 0.0, 0.0, reduction)[0]


def linear_cross_entropy(x, weight, labels):
    return _ops("fused_linear_cross_entropy").LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels)[0]


def kl_divergence(log_q, p):
    return _ops("kl_div").LigerKLDivLossFunction.apply(log_q, p, "batchmean")
