"""Sound kernels that round more than their plain versions do. `factor` plants an error in one gradient."""

import torch
import torch.nn.functional as F
from torch.autograd import Function


def attention_plain(q, k, v):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def attention_spelt_out(q, k, v):
    weights = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).exp()
    return (weights / weights.sum(-1, keepdim=True) @ v.float()).to(q.dtype)


class Flash(Function):
    """Takes each row's statistic from its rounded output."""

    @staticmethod
    def forward(ctx, q, k, v, factor):
        out = attention_plain(q, k, v)
        ctx.save_for_backward(q, k, v, out)
        ctx.factor = factor
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out, g = (t.float() for t in (*ctx.saved_tensors, grad))
        scale = q.shape[-1] ** -0.5
        p = (q @ k.mT * scale).softmax(-1)
        ds = (p * (g @ v.mT - (g * out).sum(-1, keepdim=True))).to(grad.dtype).float() * scale
        return *(t.to(grad.dtype) for t in (ctx.factor * ds @ k, ds.mT @ q, p.mT @ g)), None


def recurrence(q, k, v, gate):
    state, outputs = 0, []
    for qt, kt, vt, gt in zip(*(t.float().unbind(1) for t in (q, k, v, gate)), strict=True):
        state = state * gt.exp()[:, None, None] + kt[:, :, None] * vt[:, None]
        outputs.append((qt[:, :, None] * state).sum(1))
    return torch.stack(outputs, 1).to(q.dtype)


def _decays(gate):
    total = gate.float().cumsum(1)
    return (total[:, :, None] - total[:, None]).clamp(max=0).exp().tril()


class Chunked(Function):
    """Gets the gate's gradient as a running sum of two rounded gradients' terms, which nearly cancel."""

    @staticmethod
    def forward(ctx, q, k, v, gate, factor):
        ctx.save_for_backward(q, k, v, gate)
        ctx.factor = factor
        return (q.float() @ k.float().mT * _decays(gate)).to(q.dtype) @ v

    @staticmethod
    def backward(ctx, g):
        q, k, v, gate = ctx.saved_tensors
        scores, pulled = ((a.float() @ b.float().mT * _decays(gate)).to(g.dtype) for a, b in ((q, k), (g, v)))
        dq, dk = pulled @ k, pulled.mT @ q
        dgate = (q.float() * dq - k.float() * dk).sum(-1).flip(1).cumsum(1).flip(1)
        return dq, dk, scores.mT @ g, (ctx.factor * dgate).to(gate.dtype), None


class Truncating(Chunked):
    """Cuts one product's factor short, as TF32 does. That rounding errs the same way on every draw."""

    @staticmethod
    def backward(ctx, g):
        q, k, v, gate = ctx.saved_tensors
        exact = g.float() @ v.float().mT * _decays(gate)
        cut = (exact.view(torch.int32) & -(2**13)).view(torch.float32)
        dq, dk = (exact @ k.float()).to(g.dtype), (cut.mT @ q.float()).to(g.dtype)
        dgate = (q.float() * dq - k.float() * dk).sum(-1).flip(1).cumsum(1).flip(1)
        return dq, dk, Chunked.backward(ctx, g)[2], (ctx.factor * dgate).to(gate.dtype), None


def _through(tensor, dtype):
    scale = tensor.abs().amax().float() / torch.finfo(dtype).max if dtype.itemsize == 1 else 1
    return (tensor.float() / scale).to(dtype).float() * scale


class NarrowLinear(Function):
    """Its products' factors pass through narrower formats. The bias's gradient does not."""

    @staticmethod
    def forward(ctx, x, w, bias, formats, factors):
        ctx.narrow, ctx.factors = [_through(t, formats[0]) for t in (x, w)], factors
        ctx.gradient_format = formats[1]
        return F.linear(*ctx.narrow, bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x, w), g = ctx.narrow, _through(grad, ctx.gradient_format)
        gradients = ctx.factors[0] * g @ w, g.T @ x, ctx.factors[1] * grad.float().sum(0)
        return *(gradient.to(grad.dtype) for gradient in gradients), None, None
