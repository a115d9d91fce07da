"""FLA's kernels, each called as its namesake in plain.py is."""

import preload  # noqa: F401

# isort: split
from fla.modules import activations
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.norm import fused_norm_gate, layernorm
from fla.modules.norm.l2norm import l2norm
from fla.modules.token_shift import token_shift  # noqa: F401
from fla.ops import fused_recurrent_gla, fused_recurrent_hgrn
from plain import EPSILON


def rms_norm(x, weight):
    return layernorm.rms_norm(x, weight, None, eps=EPSILON)


def layer_norm(x, weight, bias):
    return layernorm.layer_norm(x, weight, bias, eps=EPSILON)


def gated_rms_norm(x, gate, weight):
    return fused_norm_gate.rms_norm_gated(x, gate, weight, None, eps=EPSILON)


def l2_norm(x):
    return l2norm(x, EPSILON)


def swiglu(gate, x):
    return activations.swiglu(gate, x)


def token_losses(logits, labels):
    return cross_entropy_loss(logits, labels)[0]


def short_convolution(x, weight, bias):
    return causal_conv1d(x, weight, bias, activation="silu")[0]


def hgrn(x, log_decay):
    return fused_recurrent_hgrn(x, log_decay)[0]


def gated_linear_attention(q, k, v, log_decay):
    return fused_recurrent_gla(q, k, v, gk=log_decay)[0]
