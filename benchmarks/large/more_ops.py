"""Kernels of mamba and Liger that reference/released lacks, each with a plain version."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import torch
from torch.nn import functional

sys.path.append(str(Path(__file__).resolve().parents[1] / "reference" / "released"))
plain = import_module("plain")
import_module("preload")


def _mamba(name):
    """Leaves out the package's __init__, which needs a compiled extension."""
    sys.modules.setdefault("mamba_ssm", module_from_spec(find_spec("mamba_ssm")))
    return import_module(f"mamba_ssm.ops.triton.{name}")


def mamba_rms_norm(x, weight):
    return _mamba("layer_norm").rms_norm_fn(x, weight, None, eps=plain.EPSILON)


def mamba_layer_norm(x, weight, bias):
    return _mamba("layer_norm").layer_norm_fn(x, weight, bias, eps=plain.EPSILON)


def mamba_gated_rms_norm(x, gate, weight):
    return _mamba("layernorm_gated").rmsnorm_fn(x, weight, None, z=gate, eps=plain.EPSILON)


def mamba_swiglu(both):
    return _mamba("k_activations").swiglu(both)


def swiglu_of_halves(both):
    return plain.swiglu(*both.chunk(2, -1))


def liger_dyt(x, alpha, weight, bias):
    return import_module("liger_kernel.ops.dyt").LigerDyTFunction.apply(x, alpha, weight, bias)


def dyt(x, alpha, weight, bias):
    return torch.tanh(alpha * x) * weight + bias


def fla_layer_norm(x, weight, bias):
    return import_module("fla.modules.norm.layernorm").layer_norm(x, weight, bias, eps=plain.EPSILON)


def fla_token_shift(x):
    return import_module("fla.modules.token_shift").token_shift(x)


def token_shift(x):
    return functional.pad(x, (0, 0, 1, -1)) - x
