"""Ops with a batching rule of their own."""

import numpy as np
import torch

EPS = 1e-5


def _batch_first(info, in_dims, *tensors):
    return [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims, strict=True)
    ]


def _sum_from_end(x, dim):
    return x.flip(dim).cumsum(dim).flip(dim)


class RewardToGo(torch.autograd.Function):
    @staticmethod
    def forward(x, dim):
        return _sum_from_end(x, dim)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.dim = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad.cumsum(ctx.dim), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return _sum_from_end(tangent, ctx.dim)

    @classmethod
    def vmap(cls, info, in_dims, x, dim):
        """Leaves the batch where it is, and steps over it."""
        dim %= x.ndim - 1
        return cls.apply(x, dim + (dim >= in_dims[0])), in_dims[0]


class RewardToGoBatchInFront(RewardToGo):
    """Wrong under vmap: the rule holds only while the batch is the first dimension."""

    @classmethod
    def vmap(cls, info, in_dims, x, dim):
        return cls.apply(x, dim + 1), in_dims[0]


def _standardized(x):
    variance, mean = torch.var_mean(x, 0, correction=0)
    rstd = torch.rsqrt(variance + EPS)
    return (x - mean) * rstd, rstd


class Standardize(torch.autograd.Function):
    """Normalizes each column over the rows."""

    @staticmethod
    def forward(x):
        return _standardized(x)[0]

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        unit, rstd = _standardized(*ctx.saved_tensors)
        return rstd * (grad - grad.mean(0) - unit * (grad * unit).mean(0))

    @classmethod
    def vmap(cls, info, in_dims, x):
        """Treats the batch as more columns, and returns it last."""
        return cls.apply(x.movedim(in_dims[0], -1)), x.ndim - 1


class StandardizePooled(Standardize):
    """Wrong under vmap: the batch is folded into the rows, so its members share their statistics."""

    @classmethod
    def vmap(cls, info, in_dims, x):
        x = x.movedim(in_dims[0], 0)
        return cls.apply(x.flatten(0, 1)).view(x.shape), 0


def _snake_backward(ctx, grad):
    """Returns the input's gradient, and the frequency's before it is summed over the rows."""
    x, frequency = ctx.saved_tensors
    wave = torch.sin(2 * frequency * x)
    return grad * (1 + wave), grad * (x * wave - torch.sin(frequency * x).square() / frequency) / frequency


class Snake(torch.autograd.Function):
    """x + sin²(ax) / a, with one frequency a for each column."""

    @staticmethod
    def forward(x, frequency):
        return x + torch.sin(frequency * x).square() / frequency

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.shape = inputs[1].shape

    @staticmethod
    def backward(ctx, grad):
        to_x, to_frequency = _snake_backward(ctx, grad)
        return to_x, to_frequency.sum_to_size(ctx.shape)

    @classmethod
    def vmap(cls, info, in_dims, x, frequency):
        x, frequency = _batch_first(info, in_dims, x, frequency)
        return cls.apply(x, frequency.unsqueeze(-2)), 0


class SnakeSharedFrequency(Snake):
    """Wrong under vmap: an ensemble all gets its first member's frequencies."""

    @classmethod
    def vmap(cls, info, in_dims, x, frequency):
        x, frequency = _batch_first(info, in_dims, x, frequency)
        return cls.apply(x, frequency[0]), 0


class _ColumnSum(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.reshape(-1, x.shape[-1]).sum(0)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.shape = inputs[0].shape

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)

    @classmethod
    def vmap(cls, info, in_dims, x):
        return cls.apply(x.movedim(in_dims[0], 0)), None


class BiasTanhSummedSamples(torch.autograd.Function):
    """Wrong under vmap: the helper that sums the bias's gradient sums over the batch too."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, bias):
        return torch.tanh(x + bias)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        to_x = grad * (1 - out.square())
        return to_x, _ColumnSum.apply(to_x)


class NumpyLogAddExp(torch.autograd.Function):
    """Leaves torch for its forward, so no rule could be generated for it."""

    @staticmethod
    def forward(a, b):
        out = np.logaddexp(*(tensor.detach().double().cpu().numpy() for tensor in (a, b)))
        return torch.from_numpy(out).to(a.device, torch.result_type(a, b))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * torch.sigmoid(a - b), grad * torch.sigmoid(b - a)

    @staticmethod
    def jvp(ctx, of_a, of_b):
        a, b = ctx.saved_tensors
        return of_a * torch.sigmoid(a - b) + of_b * torch.sigmoid(b - a)

    @classmethod
    def vmap(cls, info, in_dims, a, b):
        return cls.apply(*_batch_first(info, in_dims, a, b)), 0
