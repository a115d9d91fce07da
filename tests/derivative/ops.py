"""Ops whose gradient rests on a convention, or is taken in an unusual way. With `factor=1` each is right."""

import dataclasses

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint


class Scaled(torch.autograd.Function):
    """A sine whose gradient is multiplied by a factor."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.detach().sin()

    @staticmethod
    def backward(ctx, g):
        return ctx.factor * g * ctx.saved_tensors[0].cos(), None


def positive_definite(dtype, device):
    root = torch.randn(3, 3, dtype=dtype, device=device)
    return ((root @ root.mH + torch.eye(3, device=device)).requires_grad_(),)


def lower_factor(dtype, device):
    return (torch.linalg.cholesky(positive_definite(dtype, device)[0]).detach().requires_grad_(),)


def behind_cholesky(a, factor=1):
    return Scaled.apply(torch.linalg.cholesky(2 * a), factor)


def before_eigvalsh(a, factor=1):
    return torch.linalg.eigvalsh(Scaled.apply(a, factor), UPLO="U")


def eigenvectors(a, factor=1):
    return Scaled.apply(torch.linalg.eigh(a).eigenvectors.real, factor)


def eigenvectors_alone(a):
    return torch.linalg.eigh(a).eigenvectors


def singular_vectors(a, factor=1):
    u, _, vh = torch.linalg.svd(a)
    return Scaled.apply(u.real + vh.imag, factor)


def inverse_from_factor(a, factor=1):
    return Scaled.apply(torch.cholesky_inverse(a), factor)


def half_a_matrix(a):
    return torch.linalg.eigvalsh(a.tril())


class Padded(torch.nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        self.table, self.factor = torch.nn.Embedding(4, 2, padding_idx=-1), factor

    def forward(self, x):
        return Scaled.apply(self.table(torch.tensor([3, 0, 2], device=x.device)).sum(0) * x, self.factor)


def by_detach(x, y, factor=1):
    return Scaled.apply(x, factor) * y.detach() + y.sin() - x.max().detach() + x.max().detach()


def by_no_grad(x, y, factor=1):
    with torch.no_grad():
        target = Scaled.apply(y, 1).exp()
    return Scaled.apply(x, factor) * target + y


def by_data(x, y, factor=1):
    return Scaled.apply(x, factor) * y.data + y


def by_item(x, y, factor=1):
    return Scaled.apply(x, factor) / y.norm().item() + y


def each_stops_the_other(x, y):
    return x * y.detach() + y.sin() * x.detach()


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        ctx.x, ctx.block = x.detach(), block
        return block.layer(x).tanh()

    @staticmethod
    def backward(ctx, g):
        layer, x = ctx.block.layer, ctx.x.clone().requires_grad_()
        wanted = [x, *(p for p in layer.parameters() if p.requires_grad)]
        with torch.enable_grad():
            by_x, *others = torch.autograd.grad(layer(x).tanh(), wanted, g)
        for parameter, gradient in zip(wanted[1:], others, strict=True):
            earlier = 0 if parameter.grad is None or ctx.block.overwrites else parameter.grad
            parameter.grad = earlier + ctx.block.factor * gradient
        return by_x, None


class FillsGrad(torch.nn.Module):
    def __init__(self, factor=1, overwrites=False):
        super().__init__()
        self.layer, self.factor, self.overwrites = torch.nn.Linear(2, 2), factor, overwrites

    def forward(self, x):
        return _Recompute.apply(x, self)


class Checkpointed(FillsGrad):
    def forward(self, x):
        return checkpoint(lambda x: Scaled.apply(self.layer(x), self.factor), x, use_reentrant=True)


def many_steps(x, factor=1):
    """A smooth term beside a sum of 3,000 fine staircases, whose gradient is zero."""
    rates = torch.linspace(1, 300, 3000, dtype=x.dtype, device=x.device)
    return (x[:, None] * rates).round().sum(1) / 1e5 + Scaled.apply(x, factor)


class Leaks(torch.autograd.Function):
    """Ignores `slack`, and gives it a gradient of `leak` all the same, as a solver does to a slack bound."""

    @staticmethod
    def forward(ctx, x, slack, leak, share):
        ctx.save_for_backward(x)
        ctx.leak = leak
        return x.sin() + share * slack

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos(), g * ctx.leak, None, None


class NarrowNorm(torch.autograd.Function):
    """An RMS norm that takes bfloat16 alone. Its backward divides by `count`, which should be the width."""

    @staticmethod
    def forward(ctx, x, count):
        if x.dtype != torch.bfloat16:
            raise NotImplementedError(f"the norm is not implemented for {x.dtype}")
        inverse = x.float().square().mean(-1, keepdim=True).rsqrt()
        ctx.save_for_backward(x, inverse)
        ctx.count = count
        return (x * inverse).bfloat16()

    @staticmethod
    def backward(ctx, g):
        x, inverse = ctx.saved_tensors
        unit = x * inverse
        return (inverse * (g - unit * (g * unit).sum(-1, keepdim=True) / ctx.count)).bfloat16(), None


LAYER = torch.nn.Linear(2, 2, bias=False).double()


class ReadsModule(torch.autograd.Function):
    """Takes the weight as an argument, and reads it through its module."""

    @staticmethod
    def forward(ctx, x, weight, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return LAYER(x)

    @staticmethod
    def backward(ctx, g):
        return g @ LAYER.weight, ctx.factor * g.outer(ctx.saved_tensors[0]), None


def with_layer_weight(dtype, device):
    return torch.randn(2, dtype=dtype, device=device, requires_grad=True), LAYER.weight


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    features: tuple


def make_batch(dtype, device):
    x = torch.randn(3, dtype=dtype, device=device, requires_grad=True)
    return (Batch((1, {"x": x})),)


def of_batch(batch, factor=1):
    return Scaled.apply(batch.features[1]["x"], factor)


def numpy_noise(x):
    return x.sin() * torch.from_numpy(np.random.rand(*x.shape))


OWN_GENERATOR = torch.Generator()


def own_noise(x):
    return x.sin() * torch.rand(x.shape, generator=OWN_GENERATOR, dtype=x.dtype)


def in_place(x):
    return x.mul_(2).sin()


class TwoFaults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, g):
        return g * torch.nan, -g


class NarrowSoftmax(torch.autograd.Function):
    """Rounds to `inner`, whatever it is given."""

    @staticmethod
    def forward(ctx, x, inner, factor):
        ctx.y, ctx.factor = x.to(getattr(torch, inner)).log_softmax(-1).exp().to(x.dtype), factor
        return ctx.y.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * ctx.y * (grad - (grad * ctx.y).sum(-1, keepdim=True)), None, None
