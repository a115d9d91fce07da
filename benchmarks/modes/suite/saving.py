"""Ops that keep things for backward in unusual ways, or draw random numbers."""

import random

import torch
from torch.autograd.function import once_differentiable


def _seeded_mask(x, p, seed):
    draws = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return (draws >= p).to(x) / (1 - p)


class Dropout(torch.autograd.Function):
    """Takes its kernel's seed from torch's generator, which checkpointing rewinds."""

    @staticmethod
    def forward(ctx, x, p):
        mask = _seeded_mask(x, p, int(torch.randint(2**31, ())))
        ctx.save_for_backward(mask)
        return x * mask

    @staticmethod
    def backward(ctx, grad):
        (mask,) = ctx.saved_tensors
        return grad * mask, None


class DropoutPythonSeed(Dropout):
    """Wrong under checkpointing: the seed comes from Python's generator, so the second run draws anew."""

    @staticmethod
    def forward(ctx, x, p):
        mask = _seeded_mask(x, p, random.getrandbits(31))
        ctx.save_for_backward(mask)
        return x * mask


class GLUUnpackedTwice(torch.autograd.Function):
    """Wrong under checkpointing: the non-reentrant kind lets backward read `saved_tensors` only once."""

    @staticmethod
    def forward(ctx, value, gate):
        gate = torch.sigmoid(gate)
        ctx.save_for_backward(value, gate)
        return value * gate

    @staticmethod
    def backward(ctx, grad):
        value = ctx.saved_tensors[0]
        gate = ctx.saved_tensors[1]
        return grad * gate, grad * value * gate * (1 - gate)


class CubeTaggedScale(torch.autograd.Function):
    """Wrong under checkpointing: a scale rides on a saved tensor as an attribute, which hooks do not keep."""

    @staticmethod
    def forward(ctx, x):
        peak = x.abs().max().clamp(min=1)
        scaled = x / peak
        scaled.scale = peak
        ctx.save_for_backward(scaled)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (scaled,) = ctx.saved_tensors
        return 3 * grad * (scaled * getattr(scaled, "scale", 1)).square()


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights):
        ctx.save_for_backward(weights)
        return x.logsumexp(-1)

    @staticmethod
    def backward(ctx, grad):
        (weights,) = ctx.saved_tensors
        return grad[..., None] * weights, None


def logsumexp_finished_late(x):
    """Wrong under checkpointing: the saved weights are finished after recomputation has stopped."""
    weights = (x - x.amax(-1, keepdim=True)).exp().detach()
    out = _LogSumExp.apply(x, weights)
    weights.data.div_(weights.sum(-1, keepdim=True))
    return out


class SoftplusOnContext(torch.autograd.Function):
    """Keeps an intermediate on the context, where no hook sees it. That costs memory, and nothing else."""

    @staticmethod
    def forward(ctx, x, beta):
        ctx.slope = torch.sigmoid(beta * x)
        return torch.logaddexp(beta * x, torch.zeros_like(x)) / beta

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * ctx.slope, None


def _bit_values(like):
    return 2 ** torch.arange(8, dtype=torch.uint8, device=like.device)


class PackedLeakyReLU(torch.autograd.Function):
    """Saves one bit for each entry."""

    @staticmethod
    def forward(ctx, x, leak):
        bits = torch.nn.functional.pad((x > 0).flatten(), (0, -x.numel() % 8)).view(-1, 8)
        ctx.save_for_backward((bits * _bit_values(x)).sum(1, dtype=torch.uint8))
        ctx.leak = leak
        return torch.where(x > 0, x, leak * x)

    @staticmethod
    def backward(ctx, grad):
        (packed,) = ctx.saved_tensors
        positive = (packed[:, None] & _bit_values(grad)).flatten()[: grad.numel()].view(grad.shape) > 0
        return torch.where(positive, grad, ctx.leak * grad), None
