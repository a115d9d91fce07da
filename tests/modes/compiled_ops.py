"""Registered operators for what tracing and opcheck may get wrong."""

import torch
from torch import Tensor

latest = {}


@torch.library.custom_op("compiled_tests::by_peak", mutates_args=())
def by_peak(x: Tensor, w: Tensor, fault: str) -> Tensor:
    latest["peak"] = float(x.abs().max())
    return x * w


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.fault = inputs[2]


def _pull_by_peak(ctx, g):
    x, w = ctx.saved_tensors
    peak = latest["peak"] if ctx.fault == "stale" else x.abs().max()
    return g * w, (g * x / x.abs().max()).sum(0) * peak, None


by_peak.register_fake(lambda x, w, fault: torch.empty_like(x))
by_peak.register_autograd(_pull_by_peak, setup_context=_save)


@torch.library.custom_op("compiled_tests::shifted", mutates_args=())
def _shifted(x: Tensor, shift: Tensor, fault: str) -> Tensor:
    return x + shift.to(x.dtype)


_shifted.register_fake(
    lambda x, shift, fault: x.new_empty(x.shape, dtype=torch.half if fault == "dtype" else x.dtype)
)
_shifted.register_autograd(lambda ctx, g: (g, None, None), setup_context=lambda ctx, inputs, output: None)


def with_float8(x, w, fault):
    return _shifted(x * w, torch.ones(()).to(torch.float8_e4m3fn), fault)


def with_peak(x, w, fault):
    return by_peak(x, w, fault)
