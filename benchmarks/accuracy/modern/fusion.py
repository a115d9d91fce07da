"""What the ops share: float32 accumulation, fused backwards and awkward rows."""

import functools
import inspect

import torch

HALVES = (torch.float16, torch.bfloat16)


def widen(values):
    return [v.float() if torch.is_tensor(v) and v.dtype in HALVES else v for v in values]


def accumulated(function):
    """Computes 16-bit arguments in float32, and rounds the result once."""

    @functools.wraps(function)
    def run(*inputs):
        return function(*widen(inputs)).to(inputs[0].dtype)

    return run


def fused(plain, backward, only=None):
    """An op with the values of `plain` and the gradients of `backward(cotangent, *inputs)`.

    With `only`, it refuses every other floating dtype, as a kernel would.
    """

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            for tensor in inputs:
                if only and tensor.is_floating_point() and tensor.dtype != only:
                    raise RuntimeError(f"expected scalar type {only} but found {tensor.dtype}")
            ctx.save_for_backward(*inputs)
            return plain(*inputs)

        @staticmethod
        def backward(ctx, g):
            inputs = ctx.saved_tensors
            grads = backward(*widen([g, *inputs]))
            grads = [grads] if torch.is_tensor(grads) else grads
            grads = [grad.to(tensor.dtype) for grad, tensor in zip(grads, inputs, strict=False)]
            return (*grads, *[None] * (len(inputs) - len(grads)))

    def op(*inputs):
        return Fused.apply(*inputs)

    op.__signature__ = inspect.signature(plain)
    return op


def backward_of(plain, only=None):
    """Turns the decorated backward into the op that `fused` makes of it."""
    return functools.partial(fused, plain, only=only)


def dot(a, b):
    return (a * b).sum(-1, keepdim=True)


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mixed_rows(columns):
    """Seven rows with scales from 1e-3 to 1e3, then a row of padding."""
    scales = torch.tensor([1e-3, 1e-2, 0.1, 1, 10, 1e2, 1e3, 0], dtype=torch.float64)
    return draw(8, columns) * scales[:, None]


def leaves(dtype, device, *tensors):
    return tuple(tensor.to(device, dtype).requires_grad_() for tensor in tensors)
