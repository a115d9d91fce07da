"""Ops that only a GPU makes awkward, or wrong."""

import threading

import torch

torch.backends.cuda.matmul.allow_tf32 = True


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, compute):
        ctx.save_for_backward(x)
        return compute(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 3 * grad * x * x, None


def cube_with_a_sync(x):
    """No CUDA graph can capture a wait for the device."""
    return _Cube.apply(x, lambda x: x**3 if x.isfinite().all().item() else x)


def cube_on_the_default_stream(x):
    """A CUDA graph leaves this kernel out, and says nothing."""

    def compute(x):
        result = torch.empty_like(x)
        with torch.cuda.stream(torch.cuda.default_stream()):
            return torch.pow(x, 3, out=result)

    return _Cube.apply(x, compute)


_scratch = {}


def cube_through_shared_scratch(x):
    """Right on one stream, and wrong in a graph's parallel branches."""

    def compute(x):
        square = _scratch.setdefault(x.shape, torch.empty_like(x))
        return torch.mul(x, x, out=square) * x

    return _Cube.apply(x, compute)


_settings = threading.local()


class ScaledByThread(torch.autograd.Function):
    """Right on the CPU. On a GPU the backward runs in another thread, which has no gain."""

    @staticmethod
    def forward(ctx, x):
        _settings.gain = 2.0
        return _settings.gain * x

    @staticmethod
    def backward(ctx, grad):
        return getattr(_settings, "gain", 1.0) * grad
