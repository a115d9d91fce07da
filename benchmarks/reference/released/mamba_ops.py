"""mamba's Triton kernels, each called as its namesake in plain.py is."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import preload  # noqa: F401
from plain import EPSILON

# Leaves out the package's __init__, which needs a compiled extension.
sys.modules.setdefault("mamba_ssm", module_from_spec(find_spec("mamba_ssm")))
norms, gated_norms, activations = (
    import_module(f"mamba_ssm.ops.triton.{name}")
    for name in ("layer_norm", "layernorm_gated", "k_activations")
)


def rms_norm(x, weight):
    return norms.rms_norm_fn(x, weight, None, eps=EPSILON)


def layer_norm(x, weight, bias):
    return norms.layer_norm_fn(x, weight, bias, eps=EPSILON)


def gated_rms_norm(x, gate, weight):
    return gated_norms.rmsnorm_fn(x, weight, None, z=gate, eps=EPSILON)


def swiglu_of_halves(both):
    return activations.swiglu(both)
