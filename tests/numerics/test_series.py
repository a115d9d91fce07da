"""The quick ways give the very numbers that the plain ones do."""

import pytest
import torch

from gradcheck_cli.checks.stock.probes.margins import _largest_entries
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics.line import Line
from gradcheck_cli.numerics.loop import Loop
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.numerics.vectorized import Vectorized
from gradcheck_cli.ops.flat_op import FlatOp, Slot
from gradcheck_cli.ops.tensors import largest
from gradcheck_cli.ops.under_test import OpUnderTest

BUFFER = torch.zeros(3, 4)
X = torch.linspace(0.1, 2.0, 12).view(3, 4)


class Thrifty(torch.autograd.Function):
    """Returns the same memory every time, and works on its cotangent in place."""

    @staticmethod
    def forward(ctx, x):
        return BUFFER.copy_(2 * x).detach()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


def picky(x):
    if x[0, 0] > 0.125:
        raise ValueError("outside the domain")
    return (x.exp(),)


def leaf(tensor):
    return tensor.detach().requires_grad_()


def vector_op_of(function, *tensors):
    slots = tuple(Slot(f"x{index}", index) for index in range(len(tensors)))
    return VectorOp(OpUnderTest(FlatOp(function, tensors, slots), Pulse()))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


OPS = {
    "mixed dtypes": (lambda x, s: (x.sin(), (s * s)), leaf(X), leaf(torch.tensor(0.3, dtype=torch.float64))),
    "constant": (lambda index, x: (x[index].exp(),), torch.tensor([2, 0]), leaf(X)),
    "strided": (lambda x: (x * x.stride(0),), leaf(X.T)),
    "complex": (lambda z: (z * z,), leaf(torch.complex(X, -X))),
    "reused memory": (lambda x: (Thrifty.apply(x),), leaf(X)),
    "rejected points": (picky, leaf(X)),
}


@pytest.mark.parametrize("name", OPS)
def test_a_line_gives_what_single_calls_do(name):
    vector_op = vector_op_of(*OPS[name])
    line = Line(vector_op, 0, 0)
    samples = line.sample(0.05)
    assert (len(samples.t) < 33) == (name == "rejected points")
    assert samples.f.tolist() == list(map(line.value, samples.t))
    assert samples.a.tolist() == list(map(line.slope, samples.t))


def test_vmap_keeps_the_order_of_scattered_coordinates():
    vector_op = vector_op_of(lambda x, w: (x * w, x + w), leaf(X), leaf(-X))
    picks = torch.tensor([20, 1, 13, 5, 4, 23])
    values = vector_op.x[picks] + 0.5
    assert_same(Vectorized(vector_op).shifted(picks, values), Loop(vector_op).shifted(picks, values))
    assert_same(Vectorized(vector_op).rows(picks), Loop(vector_op).rows(picks))


@pytest.mark.parametrize("shape", [(3, 5), (1, 400), (400, 1), (300, 40)])
def test_errors_are_planted_in_the_largest_entries(shape):
    analytic = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    top, beside = _largest_entries(analytic, 2 * analytic)
    assert_same(top.abs(), analytic.abs().flatten().sort(descending=True).values[:256])
    assert_same(beside, 2 * top)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], 0),
        ([-3, 2], 3),
        ([1, torch.nan, -2], 2),
        ([torch.inf, 1], 1),
        ([-torch.inf], 0),
        ([1e308, -1e308], 1e308),
    ],
)
def test_the_largest_magnitude_is_finite(values, expected):
    assert largest(torch.tensor(values, dtype=torch.float64)) == expected
