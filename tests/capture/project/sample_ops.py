import ctypes

import torch
from torch.autograd import Function

SETTINGS = {"slope": 2}


def point(dtype=torch.float64, size=3):
    return torch.linspace(0.3, 1.7, size, dtype=dtype).requires_grad_()


class Square(Function):
    """Right, until SETTINGS changes. Its jvp is wrong."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return SETTINGS["slope"] * ctx.saved_tensors[0] * grad

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


class NeedsCotangent(Function):
    """Right, but cannot take an undefined cotangent."""

    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 1.1

    @staticmethod
    def backward(ctx, grad):
        return grad.mul(1.1)


def doubled_gradient(x):
    return 2 * x - x.detach()


def segfault(x):
    return ctypes.string_at(0)


def ctypes_backward(path):
    backward = ctypes.CDLL(path).square_backward
    backward.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 2
    return backward


def native_square(kernel, overrun=0):
    class NativeSquare(Square):
        @staticmethod
        def backward(ctx, grad):
            x, grad = ctx.saved_tensors[0].contiguous(), grad.contiguous()
            out = torch.empty_like(x)
            kernel(x.data_ptr(), grad.data_ptr(), out.data_ptr(), len(x), len(x) + overrun)
            return out

    return NativeSquare.apply


def square_with_handle(path, lookup, excess=0):
    """Right unless there is an `excess`, but only in a process that has opened the handle."""
    library = ctypes.CDLL(path)
    handle = library.open_slope()

    class HandleSquare(Square):
        @staticmethod
        def backward(ctx, grad):
            return (getattr(library, lookup)(handle) + excess) * ctx.saved_tensors[0] * grad

    return HandleSquare.apply


class Scale(torch.nn.Module):
    """x * w. The gradient of w is `factor` times the right one."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.w, self.factor = torch.nn.Parameter(point().detach()), factor

    def forward(self, x):
        return x * (self.factor * self.w + (1 - self.factor) * self.w.detach())
