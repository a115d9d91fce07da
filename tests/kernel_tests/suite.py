"""Kernel tests in the shapes that libraries write them. Each is named for how it is to end."""

import itertools
import random
import unittest

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

calls = itertools.count()


class Gate(torch.autograd.Function):
    """silu(x) * w, computed in float32."""

    @staticmethod
    def forward(ctx, x, w, fault=None):
        ctx.save_for_backward(x, w)
        ctx.fault = fault
        y = (F.silu(x.float()) * w.float()).to(x.dtype)
        if fault == "output":
            y[:, -3:] = 0
        return y

    @staticmethod
    def backward(ctx, grad):
        x, w = (each.float() for each in ctx.saved_tensors)
        g = grad.flatten()[0].float().expand_as(x) if ctx.fault == "one cotangent" else grad.float()
        dx, terms = g * w * x.sigmoid() * (1 + x * (-x).sigmoid()), g * F.silu(x)
        if ctx.fault == "reorders":
            terms = terms.roll(next(calls), 0)
        if ctx.fault == "race":
            terms[next(calls) % 3] = 0
        if ctx.fault == "overwrites":
            grad.mul_(0.5)
        if ctx.fault == "raises":
            raise RuntimeError("bad launch")
        dw = sum(terms) * (1.02 if ctx.fault == "2%" else 1)
        return dx.to(grad.dtype), None if ctx.fault == "dropped" else dw.to(grad.dtype), None


gate = Gate.apply


def plain(x, w):
    return x * torch.sigmoid(x) * w


def row_by_row(x, w):
    out = torch.zeros_like(x)
    for row in range(len(x)):
        out[row] = plain(x[row], w)
    return out


def leaves(dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in ((16, 24), (24,))]


def clones(tensors):
    return [each.detach().clone().requires_grad_() for each in tensors]


def ratio_helper(name, expected, actual, limit):
    error = ((expected - actual).norm() / expected.norm()).item()
    assert error < limit, name


def by_clones(fault, tolerance, dtype=torch.float32):
    own = leaves(dtype)
    theirs = clones(own)
    out, expected = gate(*own, fault), plain(*theirs)
    assert_close(out, expected, rtol=0.1, atol=0.1)
    up = torch.randn_like(out)
    out.backward(up)
    expected.backward(up)
    for a, b in zip(own, theirs, strict=True):
        assert torch.allclose(a.grad, b.grad, rtol=tolerance, atol=tolerance)


def by_weighted_loss(fault, limit):
    x, w = leaves()
    up, found = torch.randn(16, 24), []
    for function in (row_by_row, lambda x, w: gate(x, w, fault)):
        (function(x, w).float() * up).sum().backward()
        found.append(w.grad.clone())
        x.grad = w.grad = None
    ratio_helper("dw", *found, limit)


def by_sum(fault):
    x, w = leaves()
    own, theirs = (torch.autograd.grad(y.sum(), x)[0] for y in (gate(x, w, fault), plain(x, w)))
    np.testing.assert_allclose(own.numpy(), theirs.numpy(), atol=1e-4)


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.mix = function, torch.nn.Linear(24, 24, bias=False)
        self.first, self.second = (torch.nn.Parameter(torch.ones(24)) for _ in "12")

    def forward(self, x):
        return self.function(self.mix(x) + self.first, self.second)


def by_modules(fault, compiled=False):
    own, theirs = Layer(lambda x, w: gate(x, w, fault)).to(torch.bfloat16), Layer(plain).float()
    theirs.mix.weight.data = own.mix.weight.data.float()
    x = torch.randn(16, 24).bfloat16()
    own(x).float().square().mean().backward()
    (torch.compile(theirs, backend="eager") if compiled else theirs)(x.float()).square().mean().backward()
    assert (own.second.grad - theirs.second.grad).abs().max() < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_passes(dtype):
    by_clones(None, 0.1, dtype)


@pytest.mark.parametrize("test", [by_sum, by_modules, lambda fault: by_modules(fault, True)])
def test_passes_in_other_shapes(test):
    test(None)


def test_passes_with_a_transposed_leaf_and_a_masked_output():
    x, w = leaves()
    turned = x.detach().T.contiguous().requires_grad_()
    mask = torch.arange(24) < 21
    for y in (gate(x, w, "output"), plain(turned.T, w)):
        (y * mask).sum().backward()
    assert_close(x.grad, turned.grad.T)


def test_passes_and_says_that_they_differ():
    x, w = leaves()
    out, other = gate(x, w), plain(x, w).exp()
    out.sum().backward()
    other.sum().backward()
    assert not torch.allclose(out, other)


def test_passes_with_one_side():
    gate(*leaves()).sum().backward()


def test_hides_with_one_side():
    gate(*leaves(), "2%").sum().backward()


def test_hides_under_a_loose_tolerance():
    by_clones("2%", 0.1)


def test_hides_in_a_compiled_pair_of_modules():
    by_modules("2%", compiled=True)


def test_hides_behind_a_sum():
    by_sum("one cotangent")


def test_hides_in_a_gradient_that_it_does_not_ask_for():
    by_sum("dropped")


def test_fails_of_a_factor():
    by_weighted_loss("2%", 1e-3)


def test_fails_before_any_backward():
    by_clones("output", 0.1)


def test_fails_of_a_race():
    by_weighted_loss("race", 1e-3)


def test_fails_of_an_overwritten_cotangent():
    by_clones("overwrites", 1e-3)


def test_fails_of_an_error_in_backward():
    by_clones("raises", 1e-3)


def test_fails_of_rounding():
    by_clones(None, 1e-4, torch.bfloat16)


def test_fails_of_rounding_in_a_helper():
    by_weighted_loss(None, 1e-9)


def test_fails_of_something_else():
    by_clones(None, 0.1)
    x, w = leaves()
    out, expected = gate(x, w), plain(x, w)
    assert out.shape == expected.shape[::-1]


def test_fails_of_its_own_factor():
    x, w = leaves()
    own, theirs = (torch.autograd.grad(y.sum(), x)[0] for y in (gate(x, w), plain(x, w)))
    assert_close(own, 2 * theirs)


class Softmax(torch.autograd.Function):
    """Computes in float32 whatever it is given, and draws its dropout's seed as some kernels do."""

    @staticmethod
    def forward(ctx, x, factor):
        drawing = torch.Generator().manual_seed(random.getrandbits(16))
        ctx.kept, ctx.factor = torch.rand(x.shape, generator=drawing) >= 0.5, factor
        ctx.y = x.float().log_softmax(-1).exp().to(x.dtype)
        return ctx.y * ctx.kept

    @staticmethod
    def backward(ctx, grad):
        grad = grad * ctx.kept * ctx.factor
        return ctx.y * (grad - (grad * ctx.y).sum(-1, keepdim=True)), None


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_draws_its_seed(factor):
    torch.manual_seed(1)
    random.seed(0)
    x = torch.randn(32, 64, requires_grad=True)
    Softmax.apply(x, factor).backward(torch.randn(32, 64))
    assert x.grad.isfinite().all()


def test_gives_each_side_a_bias_of_its_own():
    x, w = leaves()
    losses = [
        f(x + 0.2 * torch.randn(24).requires_grad_(), w).bfloat16().exp().log().add(9).mean()
        for f in (gate, plain)
    ]
    assert_close(*losses, rtol=0.05, atol=0)
    assert_close(*(torch.autograd.grad(loss, x)[0] for loss in losses), rtol=0, atol=0.1)


class Case(unittest.TestCase):
    def test_fails_in_a_class(self):
        x, w = leaves()
        own, theirs = (torch.autograd.grad(y.sum(), w)[0] for y in (gate(x, w, "2%"), plain(x, w)))
        self.assertTrue(torch.allclose(own, theirs))

    def test_has_a_failing_subtest(self):
        for fault in ("2%", None):
            with self.subTest(fault=fault):
                by_clones(fault, 1e-4)


def test_has_no_kernel():
    plain(*leaves()).sum().backward()


if __name__ == "__main__":
    test_fails_of_rounding()
