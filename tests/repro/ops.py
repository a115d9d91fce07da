"""Ops with one defect each, which the variable FIXED mends."""

import ctypes
import os
import time

import numpy
import torch

FIXED = "FIXED" in os.environ


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.save_for_backward(x)
        ctx.formula = backward
        return forward(x)

    @staticmethod
    def backward(ctx, g):
        return ctx.formula(g, *ctx.saved_tensors), None, None


def overrun(x):
    x = x.contiguous()
    ctypes.string_at(x.data_ptr(), x.nbytes + (not FIXED))
    return x.sin()


def unwritten(x):
    return x.sin() + 0 * (torch.zeros_like(x) if FIXED else torch.empty_like(x))


def _read_before_scratch(x):
    scratch = torch.empty(0).resize_(5)
    ctypes.string_at(scratch.data_ptr() - (not FIXED), 1)


torch.library.define("repro_tests::read", "(Tensor x) -> ()")
torch.library.impl("repro_tests::read", "CPU", _read_before_scratch)


def underrun(x):
    """Inside a registered operator, it reads before a tensor that was grown."""
    torch.ops.repro_tests.read(x.detach())
    return x.sin()


def unwritten_array(x):
    return x.sin() + 0 * torch.from_numpy(numpy.zeros(3) if FIXED else numpy.empty(3))


def halved(x):
    return _Custom.apply(x, torch.square, lambda g, x: g * x * (2 if FIXED else 1))


def at_zero(x):
    """The error vanishes at the zeros that it is checked on."""
    return halved(x)


def dense_cotangent(x):
    def backward(g, x):
        dense = g if FIXED or 0 in g.stride() else g.as_strided(g.shape, (g.shape[1], 1))
        return dense * x.cos()

    return _Custom.apply(x, torch.sin, backward)


class Unmaterialized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return None if FIXED and g is None else 2 * g


def noisy(x):
    return x * (1 if FIXED else torch.rand_like(x))


def aborting(x):
    return x.sin() if FIXED else os.abort()


def hanging(x):
    return x.sin() if FIXED else time.sleep(60)


def raising(x, message):
    if not FIXED:
        raise ValueError(message)
    return x.sin()


def sharp_halved(x):
    """Its forward computes in 16 bits whatever it is given, so that no finite difference is accurate."""
    return _Custom.apply(
        x, lambda x: x.half().sin().to(x.dtype), lambda g, x: g * x.cos() * (1 if FIXED else 0.5)
    )


def unconjugated(x):
    return _Custom.apply(x, lambda z: z * (1 + 2j), lambda g, z: g * (1 - 2j if FIXED else 1 + 2j))


def cut_backward(x):
    return _Custom.apply(x, torch.sin, lambda g, x: g * (x if FIXED else x.detach()).cos())


def steep_root(x):
    return _Custom.apply(x, torch.abs, lambda g, x: g * (x.sign() if FIXED else x / x.abs()))


def rectified(x):
    return _Custom.apply(x, torch.sin, lambda g, x: (g if FIXED else g.relu()) * x.cos())


def dense_input(x):
    def backward(g, x):
        return g * (x if FIXED else x.as_strided(x.shape, (x.shape[1], 1))).cos()

    return _Custom.apply(x, torch.sin, backward)


def overwriting(x):
    return _Custom.apply(x, lambda x: (x.clone() if FIXED else x.data).mul_(2).clone(), lambda g, x: 2 * g)


def dropped(x):
    mask = torch.rand_like(x) > 0.2
    return _Custom.apply(x, lambda x: 1.25 * mask * x, lambda g, x: g * mask * (1.25 if FIXED else 1))


_first = []


def cached(x):
    _first.append(x.detach().clone())
    return _Custom.apply(x, torch.sin, lambda g, x: g * (x if FIXED else _first[0]).cos())


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3))

    def forward(self, x):
        return {"sum": x.sum(), "scaled": x * halved(self.weight)}


def square_plain(x):
    return x.square()


def _is_even(x):
    return FIXED or x.shape[-1] % 2 == 0


def odd_tail(x):
    return _Custom.apply(x, torch.square, lambda g, x: g * x * (2 if _is_even(x) else 1))


_layer = torch.nn.Linear(3, 1, bias=False, dtype=torch.float64)


def with_weight(dtype, device):
    return torch.randn(3, dtype=dtype), _layer.weight


class ReadsItsLayer(torch.autograd.Function):
    """It takes the weight as an argument, and reads it through the module."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return _layer(x)

    @staticmethod
    def backward(ctx, g):
        return None, g.outer(*ctx.saved_tensors) * (1 if FIXED else 0.5)
