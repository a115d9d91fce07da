"""Liger's kernels, each called as its namesake in plain.py is."""

import preload  # noqa: F401

# isort: split
# Older releases load only the modules that are named, and newer ones load all.
import liger_kernel.ops.cross_entropy
import liger_kernel.ops.layer_norm
import liger_kernel.ops.rms_norm
import liger_kernel.ops.rope  # noqa: F401
from liger_kernel import ops
from plain import EPSILON, IGNORED


def rms_norm(x, weight):
    return ops.rms_norm.LigerRMSNormFunction.apply(x, weight, EPSILON)


def add_rms_norm(x, residual, weight):
    return ops.fused_add_rms_norm.LigerFusedAddRMSNormFunction.apply(x, residual, weight, EPSILON)


def layer_norm(x, weight, bias):
    return ops.layer_norm.LigerLayerNormFunction.apply(x, weight, bias, EPSILON)


def group_norm(x, weight, bias, groups):
    return ops.group_norm.LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups, EPSILON)


def poly_norm(x, weights, bias):
    return ops.poly_norm.LigerPolyNormFunction.apply(x, weights, bias, EPSILON)


def swiglu(gate, x):
    return ops.swiglu.LigerSiLUMulFunction.apply(gate, x)


def geglu(gate, x):
    return ops.geglu.LigerGELUMulFunction.apply(gate, x)


def relu_squared(x):
    return ops.relu_squared.LigerReLUSquaredFunction.apply(x)


def softmax(x):
    return ops.softmax.LigerSoftmaxFunction.apply(x)


def rope(q, k, cos, sin):
    return ops.rope.LigerRopeFunction.apply(q, k, cos, sin)


def cross_entropy(logits, labels, reduction):
    function = ops.cross_entropy.LigerCrossEntropyFunction
    return function.apply(logits, labels, None, IGNORED, 0.0, 0.0, reduction)[0]


def linear_cross_entropy(x, weight, labels):
    return ops.fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels)[0]


def kl_divergence(log_q, p):
    return ops.kl_div.LigerKLDivLossFunction.apply(log_q, p, "batchmean")


def dyt(x, alpha, weight, bias):
    return ops.dyt.LigerDyTFunction.apply(x, alpha, weight, bias)


def embedding(table, index):
    return ops.experimental.embedding.LigerEmbeddingFunction.apply(table, index)
