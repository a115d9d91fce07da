"""Ordinary tests of a fused RMS norm in bfloat16. They know nothing of gradcheck-doctor."""

import torch

BLOCK = 16


class FusedNorm(torch.autograd.Function):
    """Computes in float32 as a kernel would. Its backward takes the mean over the width padded to a block."""

    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, scale = ctx.saved_tensors
        normed, pulled = x * scale, grad.float() * weight
        padded = -(-x.shape[-1] // BLOCK) * BLOCK  # the mistake: it should be the width itself
        grad_x = scale * (pulled - normed * (pulled * normed).sum(-1, keepdim=True) / padded)
        return grad_x.to(x.dtype), (grad * normed).sum(0).to(x.dtype)


def plain_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def compare(width, atol):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((64, width), (width,))]
    own, expected = (
        torch.autograd.grad(norm(*inputs).sum(), inputs) for norm in (FusedNorm.apply, plain_norm)
    )
    for first, second in zip(own, expected, strict=True):
        torch.testing.assert_close(first, second, rtol=2e-2, atol=atol)


def test_usual():
    compare(64, atol=0.2)


def test_tight():
    compare(64, atol=1e-3)


def test_odd_width():
    compare(60, atol=0.2)
