"""Ops with a matrix product inside, which autocast narrows."""

import torch
from torch.amp import custom_bwd, custom_fwd


def _like(grad, *tensors):
    return [tensor.to(grad.dtype) for tensor in tensors]


def _low_rank_forward(ctx, x, weight, down, up):
    ctx.save_for_backward(x, weight, down, up)
    return x @ weight + x @ down @ up


def _low_rank_backward(ctx, grad):
    x, weight, down, up = ctx.saved_tensors
    to_inner = grad @ up.T
    return grad @ weight.T + to_inner @ down.T, None, x.T @ to_inner, (x @ down).T @ grad


class LowRankAdapter(torch.autograd.Function):
    """A frozen weight with a low-rank update."""

    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx, x, weight, down, up):
        return _low_rank_forward(ctx, x, weight, down, up)

    @staticmethod
    @custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return _low_rank_backward(ctx, grad)


class LowRankAdapterBareBackward(LowRankAdapter):
    """Wrong under autocast: backward lacks `custom_bwd`, and multiplies mixed dtypes."""

    @staticmethod
    def backward(ctx, grad):
        return _low_rank_backward(ctx, grad)


class GatherProjectWideBuffer(torch.autograd.Function):
    """Wrong under autocast, decorators and all: backward adds narrow rows into a wide buffer."""

    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx, table, index, weight):
        ctx.save_for_backward(table, index, weight)
        return table[index] @ weight

    @staticmethod
    @custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        table, index, weight = ctx.saved_tensors
        return torch.zeros_like(table).index_add_(0, index, grad @ weight.T), None, table[index].T @ grad


class Scores(torch.autograd.Function):
    """Casts by hand, with no decorators."""

    generate_vmap_rule = True

    @staticmethod
    def forward(q, k, scale):
        return (q * scale) @ k.mT

    @staticmethod
    def setup_context(ctx, inputs, output):
        q, k, ctx.scale = inputs
        ctx.save_for_backward(q, k)
        ctx.save_for_forward(q, k)

    @staticmethod
    def backward(ctx, grad):
        q, k = _like(grad, *ctx.saved_tensors)
        return grad @ k * ctx.scale, grad.mT @ q * ctx.scale, None

    @staticmethod
    def jvp(ctx, of_q, of_k, _):
        q, k = ctx.saved_tensors
        return (of_q @ k.mT + q @ of_k.mT) * ctx.scale


class ScoresScaledTwice(torch.autograd.Function):
    """Wrong under autocast: the queries are saved already scaled there, and backward scales them again."""

    @staticmethod
    def forward(ctx, q, k, scale):
        ctx.scale = scale
        if torch.is_autocast_enabled(q.device.type):
            q, scale = q * scale, 1  # scale first, so that a narrow product cannot overflow
        ctx.save_for_backward(q, k)
        return q @ k.mT * scale

    @staticmethod
    def backward(ctx, grad):
        return Scores.backward(ctx, grad)


class DenseTanhLostBias(torch.autograd.Function):
    """Wrong under autocast: `to` then makes a copy, and the bias is added to that."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        out = x @ weight
        out.to(bias.dtype).add_(bias)
        ctx.save_for_backward(x, weight, out.tanh_())
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, out = _like(grad, *ctx.saved_tensors)
        inner = grad * (1 - out.square())
        return inner @ weight.T, x.T @ inner, inner.sum(0)


class SquaredDistances(torch.autograd.Function):
    """Opts out of autocast, because the expansion cancels. Its result stays in float32 there."""

    @staticmethod
    @custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a.square().sum(1, keepdim=True) - 2 * a @ b.T + b.square().sum(1)

    @staticmethod
    @custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return 2 * (a * grad.sum(1)[:, None] - grad @ b), 2 * (b * grad.sum(0)[:, None] - grad.T @ a)


def _feed_forward(x, first, second):
    return torch.nn.functional.gelu(x @ first) @ second


class RecomputedFeedForward(torch.autograd.Function):
    """Runs its forward again inside backward, under the same autocast state."""

    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx, x, first, second):
        ctx.save_for_backward(x, first, second)
        return _feed_forward(x, first, second)

    @staticmethod
    @custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return torch.autograd.grad(_feed_forward(*inputs), inputs, grad)
