"""Gated activations, dropout, soft caps, softmax and rotary embeddings."""

import math

import torch
import torch.nn.functional as F
from emulation import blocks, load, overwrite, rounded, silu_slope, store

VECTOR = 8
ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


def swiglu_plain(gate, up):
    return F.silu(gate) * up


def bias_gelu_plain(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def dropout_add_plain(x, residual, draws, p):
    return residual + x * (draws >= p) / (1 - p)


def soft_cap_plain(x, cap):
    return cap * torch.tanh(x / cap)


def softmax_upcast(x, dim):
    return F.softmax(x, dim, dtype=torch.float32).to(x.dtype)


def rope_plain(x, frequencies):
    angles = torch.outer(torch.arange(x.shape[-2], device=x.device).float(), frequencies.float()).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


def heads_and_frequencies(dtype, device, length, base):
    x = torch.randn(1, 4, length, 64).to(device, dtype)
    return x.requires_grad_(), base ** -torch.arange(0, 1, 1 / 32, device=device)


def _swiglu_gradients(ctx, grad):
    g, gate, up = load(grad, *ctx.saved_tensors)
    return g * up * silu_slope(gate), g * F.silu(gate)


class SwiGLU(torch.autograd.Function):
    """Writes both gradients over the saved inputs."""

    @staticmethod
    def forward(ctx, gate, up):
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        return F.silu(gate.float()).to(up.dtype) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        to_gate, to_up = _swiglu_gradients(ctx, grad)
        return overwrite(gate.detach(), to_gate), overwrite(up.detach(), to_up)


class SwiGLUScalarTail(SwiGLU):
    """Wrong: the scalar loop after the last whole vector takes the sigmoid for the slope of SiLU."""

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        to_gate, to_up = (gradient.flatten() for gradient in _swiglu_gradients(ctx, grad))
        tail = slice(gate.numel() // VECTOR * VECTOR, None)
        g, last_gate, last_up = load(*(tensor.flatten()[tail] for tensor in (grad, gate, up)))
        to_gate[tail] = g * last_up * torch.sigmoid(last_gate)
        return overwrite(gate.detach(), to_gate.view_as(gate)), overwrite(up.detach(), to_up.view_as(up))


def _gelu_tanh(x):
    return torch.tanh(ROOT_2_OVER_PI * x * (1 + 0.044715 * x * x))


class BiasGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(x, bias)
        z = x.float() + bias.float()
        return (0.5 * z * (1 + _gelu_tanh(z))).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        g, x, bias = load(grad, *ctx.saved_tensors)
        z = x + bias
        t = _gelu_tanh(z)
        slope = 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * ROOT_2_OVER_PI * (1 + 3 * 0.044715 * z * z)
        to_x = rounded(g * slope, grad)
        return store(grad, to_x, to_x.sum(0))


class BiasGELUExactSlope(BiasGELU):
    """Wrong: forward is the tanh form of GELU, and backward the slope of the erf form."""

    @staticmethod
    def backward(ctx, grad):
        g, x, bias = load(grad, *ctx.saved_tensors)
        z = x + bias
        slope = 0.5 * (1 + torch.erf(z / math.sqrt(2))) + 0.5 * ROOT_2_OVER_PI * z * torch.exp(-z * z / 2)
        return store(grad, g * slope, (g * slope).sum(0))


class DropoutAddUnscaled(torch.autograd.Function):
    """Wrong: backward leaves out the factor 1 / (1 - p)."""

    @staticmethod
    def forward(ctx, x, residual, draws, p):
        kept = draws >= p
        ctx.save_for_backward(kept)
        return (residual.float() + x.float() * kept / (1 - p)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (kept,) = ctx.saved_tensors
        return grad * kept, grad, None, None


class SoftCap(torch.autograd.Function):
    """Takes the slope from the rounded output, as torch's tanh does, so few digits are left near the cap."""

    @staticmethod
    def forward(ctx, x, cap):
        out = (cap * torch.tanh(x.float() / cap)).to(x.dtype)
        ctx.save_for_backward(out)
        ctx.cap = cap
        return out

    @staticmethod
    def backward(ctx, grad):
        g, out = load(grad, *ctx.saved_tensors)
        return (g * (1 - (out / ctx.cap).square())).to(grad.dtype), None


class OnlineSoftmax(torch.autograd.Function):
    """Finds the maximum and the sum in one pass, and saves the rounded probabilities."""

    @staticmethod
    def forward(ctx, x, dim):
        peak, total = x.float().narrow(dim, 0, 1), 0
        for block in x.float().split(128, dim):
            higher = torch.maximum(peak, block.amax(dim, keepdim=True))
            total = total * (peak - higher).exp() + (block - higher).exp().sum(dim, keepdim=True)
            peak = higher
        out = ((x.float() - peak).exp() / total).to(x.dtype)
        ctx.save_for_backward(out)
        ctx.dim = dim
        return out

    @staticmethod
    def backward(ctx, grad):
        g, p = load(grad, *ctx.saved_tensors)
        return (p * (g - (g * p).sum(ctx.dim, keepdim=True))).to(grad.dtype), None


class SoftmaxWholeBlocks(OnlineSoftmax):
    """Wrong: the columns past the last whole block are missing from the denominator."""

    @staticmethod
    def forward(ctx, x, dim):
        weights = (x.float() - x.float().amax(dim, keepdim=True)).exp()
        total = weights.narrow(dim, 0, x.shape[dim] // 128 * 128).sum(dim, keepdim=True)
        out = (weights / total).to(x.dtype)
        ctx.save_for_backward(out)
        ctx.dim = dim
        return out


def _rotate_in_place(x, angles):
    for rows in blocks(x.shape[-2], 128):
        first, second = x[..., rows, :].float().chunk(2, -1)
        cos, sin = angles[rows].cos(), angles[rows].sin()
        overwrite(x[..., rows, :], torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
    return x


def _rope_forward(ctx, x, positions, frequencies):
    angles = torch.outer(positions.float(), frequencies.float())
    ctx.save_for_backward(angles)
    return _rotate_in_place(x.detach().contiguous(), angles)


class Rope(torch.autograd.Function):
    """Rotates its input, and its cotangent, where they lie."""

    @staticmethod
    def forward(ctx, x, frequencies):
        return _rope_forward(ctx, x, torch.arange(x.shape[-2], device=x.device), frequencies)

    @staticmethod
    def backward(ctx, grad):
        (angles,) = ctx.saved_tensors
        return _rotate_in_place(grad.contiguous(), -angles), None


class RopeNarrowPositions(Rope):
    """Wrong: positions pass through the op's dtype, and bfloat16 has no odd number past 256."""

    @staticmethod
    def forward(ctx, x, frequencies):
        return _rope_forward(ctx, x, torch.arange(x.shape[-2], device=x.device).to(x.dtype), frequencies)
