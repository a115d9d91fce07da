"""Ops with more than one output, and their references."""

import dataclasses

import torch
from torch.autograd import Function


def penalised_plain(x, w, fault=None):
    return (x * w).tanh(), 1e-4 * x.float().square().mean()


class Penalised(Function):
    """An activation, and a small penalty on its input."""

    @staticmethod
    def forward(ctx, x, w, fault):
        ctx.save_for_backward(x, w)
        ctx.factor = 1.05 if fault else 1
        y, penalty = penalised_plain(x.float(), w.float())
        return y.to(x.dtype), penalty

    @staticmethod
    def backward(ctx, g, g_penalty):
        x, w = (t.float() for t in ctx.saved_tensors)
        inner = g * (1 - (x * w).tanh().square())
        dx = inner * w + ctx.factor * g_penalty * 2e-4 * x / x.numel()
        return dx.to(g.dtype), (inner * x).sum(0).to(g.dtype), None


def penalty_detached(x, w, fault=None):
    y, penalty = penalised_plain(x, w)
    return y, penalty.detach()


def activation_alone(x, w, fault=None):
    return penalised_plain(x, w)[0]


def keyed_plain(x, w, fault=None):
    return {"sum": x + w, "product": x * w}


def keyed(x, w, fault=None):
    if fault == "swapped":
        return {"product": x + w, "sum": x * w}
    extra = {"difference": x - w} if fault == "extra" else {}
    return {"product": x * w, **extra, "sum": x + w}


@dataclasses.dataclass
class Fields:
    product: torch.Tensor
    sum: torch.Tensor


def with_fields(x, w, fault=None):
    return Fields(x * w, x + w)


def with_copy_plain(x, w, fault=None):
    return x * w, (x * w).detach().to(torch.float8_e5m2)


def with_copy(x, w, fault=None):
    y, copy = with_copy_plain(x, w)
    return y + 0.001 * (x - x.detach()) * w if fault else y, copy
