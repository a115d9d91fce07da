"""Fused kernels, emulated: they compute in float32 and store their inputs' dtype. `fault` plants a bug."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch.autograd import Function

_tosses = itertools.count()


def norm_plain(x, w, fault=None):
    wide = x.float()
    return w * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


class Norm(Function):
    @staticmethod
    def forward(ctx, x, w, fault):
        width = -(-x.shape[-1] // 16) * 16 if fault == "padding-lanes" else x.shape[-1]
        scale = (x.float().square().sum(-1, keepdim=True) / width + 1e-6).rsqrt()
        ctx.save_for_backward(x, w, scale.to(x.dtype) if fault == "rounds-often" else scale)
        ctx.fault, ctx.calls = fault, 0
        y = (x * scale * w).to(x.dtype)
        return y[:, :-1] if fault == "shape" else y

    @staticmethod
    def backward(ctx, g):
        (x, w, scale), fault = ctx.saved_tensors, ctx.fault
        ctx.calls += 1
        if fault == "shape":
            g = F.pad(g, (0, 1))
        if fault == "refuses-second" and ctx.calls > 1:
            raise RuntimeError("only one backward")
        unit, pulled = x * scale, g.to(scale.dtype) * w
        dx = scale * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
        dw = (g * unit).sum(0)
        if fault == "long-sum":
            dw = sum((g * unit).to(x.dtype).unbind())
        if fault == "frozen" and not ctx.needs_input_grad[0]:
            dw = None
        if fault == "loses-updates" and random.Random(next(_tosses)).random() < 0.5:
            dw = (g * unit)[1:].sum(0)  # a race with two outcomes, which no pinned generator settles
        scaled = {
            "one-percent": (dx, 1.01),
            "last-columns": (dx[:, -6:], 0),
            "late-rows": (dx[128:], 1.02),
            "one-entry": (dx[-3:-2, 5:6], -3),
            "in-place-wrong": (dx, 1.02),
            "second-differs": (dx, ctx.calls),
        }
        if fault in scaled:
            scaled[fault][0].mul_(scaled[fault][1])
        if str(fault).startswith("in-place") and g.is_contiguous():
            dx = g.data.copy_(dx)
        return dx.to(x.dtype), dw if dw is None else dw.to(w.dtype), None


def norm_detached(x, w, fault=None):
    return w * x * (x.detach().square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def norm_unstable(x, w, fault=None):
    return norm_plain(x, w) + (x * 1e4).exp().log() - x * 1e4


def norm_raising(x, w, fault=None):
    raise KeyError("no such layer")


def attention_plain(q, k, v, fault=None):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Attention(Function):
    """Rounds its probabilities and their gradient, and takes the row sums from its rounded output."""

    @staticmethod
    def forward(ctx, q, k, v, fault):
        future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
        scores = (q * q.shape[-1] ** -0.5).float() @ k.float().mT
        ctx.p = scores.masked_fill(future, -torch.inf).softmax(-1)
        out = ctx.p.to(v.dtype) @ v
        ctx.save_for_backward(q, k, v, out)
        ctx.fault = fault
        return out

    @staticmethod
    def backward(ctx, g):
        q, k, v, out = ctx.saved_tensors
        ds = ctx.p * (g @ v.mT - (g.float() * out).sum(-1, keepdim=True))
        ds = (ds * q.shape[-1] ** -0.5).to(q.dtype)
        dk = ds.mT @ q
        if ctx.fault == "one-head":
            dk[:, 2] *= 1.03
        return ds @ k, dk, ctx.p.to(v.dtype).mT @ g, None


def loss_plain(logits, labels, fault=None):
    return F.cross_entropy(logits.float(), labels)


class Loss(Function):
    """Leaves its gradient in the logits."""

    @staticmethod
    def forward(ctx, logits, labels, fault):
        wide, kept = logits.to(torch.float32, copy=True), labels != -100
        count = len(labels) if fault == "counts-ignored" else kept.sum()
        total = wide.exp().sum(-1).log() if fault == "no-maximum" else wide.logsumexp(-1)
        hot = F.one_hot(labels.clamp(min=0), wide.shape[1])
        ctx.gradient = logits.data.copy_(((wide - total[:, None]).exp() - hot) * kept[:, None] / count)
        ctx.factor = 1.01 if fault == "one-percent" else 1
        return ((total - wide.gather(1, labels.clamp(min=0)[:, None])[:, 0]) * kept).sum() / count

    @staticmethod
    def backward(ctx, g):
        return (ctx.gradient.float() * g * ctx.factor).to(ctx.gradient.dtype), None, None


def pooled_plain(x, w, fault=None):
    return (x * w + 0.3).relu().amax(0)


def pooled(x, w, fault=None):
    """Breaks ties and kinks in its own way."""
    values = (x * w + 0.3).clamp(min=0)
    if fault == "every-tie":
        return values.amax(0).detach() + (
            (values - values.detach()) * (x * w.sign() == (x * w.sign()).amax(0))
        ).sum(0)
    return values.max(0).values


def middle_plain(x, w, fault=None):
    return x.sort(0).values[(len(x) - 1) // 2] * w


def middle(x, w, fault=None):
    """Takes the last of equal entries, where the reference takes one in their midst."""
    is_middle = x == x.median(0).values
    return x.gather(0, is_middle.cumsum(0).argmax(0, keepdim=True))[0] * w


def decay_plain(x, w, fault=None):
    total = F.logsigmoid(x.float()).cumsum(0)
    return ((total - total.roll(4, 0))[4:] / 4).exp() * w


def decay(x, w, fault=None):
    result = decay_plain(x, w).to(x.dtype)
    return torch.cat([result[:-1], result[-2:-1]]) if fault == "last-row" else result


class Through(Function):
    """Rounds x with a surrogate gradient, and multiplies by w."""

    @staticmethod
    def forward(ctx, x, w, fault):
        ctx.save_for_backward(x.round(), w)
        ctx.factor = 1.1 if fault else 1
        return x.round() * w

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[1], ctx.factor * (g * ctx.saved_tensors[0]).sum(0), None


def through_plain(x, w, fault=None):
    return (x + (x.round() - x).detach()) * w


class Reversal(Function):
    @staticmethod
    def forward(ctx, x, w, fault):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -0.5 * g, None, None


def declared_in_place(x, w, fault=None):
    return x.mul_(2).add_(w).tanh_()


def _tilted(y, fault):
    return y + 0.02 * (y - y.detach()) if fault else y


def looked_up_plain(x, w, fault=None):
    return F.embedding(torch.tensor([1, 0, 2, 0]), x, padding_idx=0) * w


def looked_up(x, w, fault=None):
    return _tilted(looked_up_plain(x, w), fault)


def factored_plain(x, w, fault=None):
    return torch.linalg.cholesky(x + 12 * torch.eye(len(x), dtype=x.dtype)) * w


def factored(x, w, fault=None):
    return _tilted(factored_plain(x, w), fault)
