"""FLA's kernels, each called as its namesake in plain.py is."""

from importlib import import_module

import preload  # noqa: F401
from plain import EPSILON


def _modules(name):
    return import_module(f"fla.modules.{name}")


def rms_norm(x, weight):
    return _modules("norm.layernorm").rms_norm(x, weight, None, eps=EPSILON)


def gated_rms_norm(x, gate, weight):
    return _modules("norm.fused_norm_gate").rms_norm_gated(x, gate, weight, None, eps=EPSILON)


def l2_norm(x):
    return _modules("norm.l2norm").l2norm(x, EPSILON)


def swiglu(gate, x):
    return _modules("activations").swiglu(gate, x)


def token_losses(logits, labels):
    return _modules("fused_cross_entropy").cross_entropy_loss(logits, labels)[0]


def short_convolution(x, weight, bias):
    return _modules("causal_conv1d").causal_conv1d(x, weight, bias, activation="silu")[0]


def short_convolution_before_0_6(x, weight, bias):
    return _modules("convolution").causal_conv1d(x, weight, bias, activation="silu")[0]


def hgrn(x, log_decay):
    return import_module("fla.ops.hgrn").fused_recurrent_hgrn(x, log_decay)[0]


def gated_linear_attention(q, k, v, log_decay):
    return import_module("fla.ops.gla").fused_recurrent_gla(q, k, v, gk=log_decay)[0]
