"""Registered operators, and ops that know when they are compiled.

An operator with only `register_autograd` drops tangents in silence, so most are called through a Function.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import custom_op

WINDOW = 8
EPS = 1e-2


def _mish_slope(x):
    squashed = torch.tanh(F.softplus(x))
    return squashed + x * torch.sigmoid(x) * (1 - squashed.square())


def _save_input(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _mish_backward(ctx, grad):
    return grad * _mish_slope(*ctx.saved_tensors)


@custom_op("modes_suite::mish", mutates_args=())
def mish(x: Tensor) -> Tensor:
    """Wrong in forward mode when called bare: its tangent is silently zero."""
    return x * torch.tanh(F.softplus(x))


mish.register_fake(torch.empty_like)
mish.register_autograd(_mish_backward, setup_context=_save_input)


class Mish(torch.autograd.Function):
    """Gives the operator the rules that it lacks."""

    @staticmethod
    def forward(x):
        return mish(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return _mish_backward(ctx, grad)

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * _mish_slope(*ctx.saved_tensors)

    @classmethod
    def vmap(cls, info, in_dims, x):
        return cls.apply(x), in_dims[0]


def _column_softmax(x: Tensor) -> Tensor:
    """Works on a transposed copy, so its result is laid out by columns."""
    return x.t().contiguous().softmax(-1).t()


column_softmax = custom_op("modes_suite::column_softmax", _column_softmax, mutates_args=())
column_softmax.register_fake(lambda x: x.new_empty(x.shape[1], x.shape[0]).t())
column_softmax_dense = custom_op("modes_suite::column_softmax_dense", _column_softmax, mutates_args=())
column_softmax_dense.register_fake(lambda x: x.new_empty(x.shape))


class ColumnSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        p = column_softmax(x)
        ctx.save_for_backward(p)
        return p

    @staticmethod
    def backward(ctx, grad):
        (p,) = ctx.saved_tensors
        return p * (grad - (grad * p).sum(0))


class ColumnSoftmaxDenseFake(ColumnSoftmax):
    """Wrong when compiled: the fake kernel promises a contiguous result."""

    @staticmethod
    def forward(ctx, x):
        p = column_softmax_dense(x)
        ctx.save_for_backward(p)
        return p


def _add_gate_gradient(grad: Tensor, x: Tensor, into: Tensor) -> None:
    gate = torch.sigmoid(1.702 * x)
    into.add_(grad * 1.702 * x * gate * (1 - gate))


add_gate_gradient = custom_op("modes_suite::add_gate_gradient", _add_gate_gradient, mutates_args=["into"])
add_gate_gradient.register_fake(lambda grad, x, into: None)
add_undeclared = custom_op("modes_suite::add_undeclared", _add_gate_gradient, mutates_args=())
add_undeclared.register_fake(lambda grad, x, into: None)


def _quick_gelu_backward(ctx, grad, add):
    (x,) = ctx.saved_tensors
    to_x = grad * torch.sigmoid(1.702 * x)
    add(grad, x, to_x)
    return to_x


class QuickGELU(torch.autograd.Function):
    """Backward has an operator add the second term into the first."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(1.702 * x)

    @staticmethod
    def backward(ctx, grad):
        return _quick_gelu_backward(ctx, grad, add_gate_gradient)


class QuickGELUUndeclaredWrite(QuickGELU):
    """Wrong when compiled: the operator does not declare its write, so it is removed as dead code."""

    @staticmethod
    def backward(ctx, grad):
        return _quick_gelu_backward(ctx, grad, add_undeclared)


def _shifts(x):
    return F.pad(x, (len(x) - 1, len(x) - 1)).unfold(0, len(x), 1)


@custom_op("modes_suite::autocorrelation", mutates_args=())
def autocorrelation(x: Tensor) -> Tensor:
    return (_shifts(x) * x).sum(-1)


autocorrelation.register_fake(lambda x: x.new_empty(2 * WINDOW - 1))


class AutocorrelationFixedFake(torch.autograd.Function):
    """Wrong when compiled at a second length: the fake kernel knows the default window alone."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return autocorrelation(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return (_shifts(x) * (grad + grad.flip(0))[:, None]).sum(0)


def _length(x):
    return torch.linalg.vector_norm(F.pad(x, (0, 1), value=EPS), dim=-1, keepdim=True)


def _save_unit(ctx, x, length):
    unit = x / length
    ctx.save_for_backward(unit, length)
    return unit


class SoftNormalize(torch.autograd.Function):
    """Gives the compiler a form that it can fuse, and that rounds differently."""

    @staticmethod
    def forward(ctx, x):
        if torch.compiler.is_compiling():
            return _save_unit(ctx, x, (x.square().sum(-1, keepdim=True) + EPS**2).sqrt())
        return _save_unit(ctx, x, _length(x))

    @staticmethod
    def backward(ctx, grad):
        unit, length = ctx.saved_tensors
        return (grad - unit * (grad * unit).sum(-1, keepdim=True)) / length


class SoftNormalizeUnsquaredEps(SoftNormalize):
    """Wrong when compiled: the form for the compiler does not square eps."""

    @staticmethod
    def forward(ctx, x):
        if torch.compiler.is_compiling():
            return _save_unit(ctx, x, (x.square().sum(-1, keepdim=True) + EPS).sqrt())
        return _save_unit(ctx, x, _length(x))
