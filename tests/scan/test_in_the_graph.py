"""Ops that are right alone. Each is wrong in one graph, and harmless in its twin."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from gradcheck_cli.torch_internals.saved_tensors import can_see_saved_hooks

needs_saved_hooks = pytest.mark.skipif(not can_see_saved_hooks(), reason="needs torch 2.8")


class SineWithState(Function):
    @staticmethod
    def forward(ctx, x):
        SineWithState.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * SineWithState.slope


class TripleOverCotangent(Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, g):
        return g.mul_(3)


class DoubleOverInput(Function):
    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return 2 * g


class ExpOverSaved(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.exp()
        return x.exp()

    @staticmethod
    def backward(ctx, g):
        return ctx.slope.mul_(g).clone()


class DoubleIntoBuffer(Function):
    buffer = torch.zeros(6, 4)

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return torch.mul(g, 2, out=DoubleIntoBuffer.buffer)


def test_state_that_two_uses_share(train):
    def twice(h):
        first = SineWithState.apply(h)  # here
        return SineWithState.apply(2 * first).square().sum()

    assert train(twice).only("nondeterminism/state", twice).step == 1
    once = train(lambda h: SineWithState.apply(h).square().sum())
    assert not once.findings and once.ops["SineWithState"].replayed == 2


def test_a_cotangent_that_a_residual_shares(train):
    def residual(h):
        return (h + TripleOverCotangent.apply(h.sin())).square().sum()  # here

    assert train(residual).only("wrong-gradient/contract", residual).rule == "overwrites-cotangent"
    chain = train(lambda h: TripleOverCotangent.apply(h).square().sum())
    assert not chain.findings
    assert chain.ops["TripleOverCotangent"].in_place == ["backward overwrites grad_output"]


@needs_saved_hooks
def test_an_input_that_another_node_has_saved(train):
    def after_tanh(h):
        return DoubleOverInput.apply(h.tanh()).square().sum()  # here

    assert train(after_tanh).only("wrong-gradient/contract", after_tanh).rule == "overwrites-input"
    assert not train(lambda h: DoubleOverInput.apply(h.sin()).square().sum()).findings


@needs_saved_hooks
def test_an_overwrite_that_leaves_the_gradient_alone_is_harmless(train):
    assert not train(lambda h: DoubleOverInput.apply(h.relu()).square().sum()).findings


def test_an_overwritten_input_that_is_used_again(train):
    def residual(h):
        doubled = DoubleOverInput.apply(h)  # here
        return (doubled + h).square().sum()

    assert "goes on to use" in train(residual).only("wrong-gradient/contract", residual).summary


@needs_saved_hooks
def test_a_write_through_numpy_outside_any_op(train):
    def clipped(h):
        y = h.exp()  # here
        y.detach().numpy()[:] = y.detach().numpy().clip(max=1)
        return y.sum()

    train(clipped).only("wrong-gradient/contract", clipped)


class Square(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


@needs_saved_hooks
def test_an_input_that_a_custom_op_has_saved(train):
    def after_square(h):
        squares = Square.apply(h)
        return (squares + DoubleOverInput.apply(h)).sum()  # here

    watched = train(after_square)
    assert watched.only("wrong-gradient/contract", after_square) in watched.ops["DoubleOverInput"].findings


@needs_saved_hooks
def test_a_saved_tensor_whose_data_is_assigned(train):
    def rescaled(h):
        y = h.sin()  # here
        h.data = 2 * h.data
        return y.sum()

    train(rescaled).only("wrong-gradient/contract", rescaled)


def test_a_second_backward_that_the_step_really_makes(train):
    def two_losses(h):
        y = ExpOverSaved.apply(h)  # here
        y.square().sum().backward(retain_graph=True)
        return y.sin().sum()

    assert train(two_losses).only("wrong-gradient/contract", two_losses).rule == "single-backward"
    assert not train(lambda h: ExpOverSaved.apply(h).sin().sum()).findings


def test_a_buffer_that_still_holds_a_gradient(train):
    def branches(h):
        a, b = h.sin(), h.cos()
        return (DoubleIntoBuffer.apply(a) * DoubleIntoBuffer.apply(b)).sum()  # here

    train(branches).only("nondeterminism/state", branches)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_recomputes_something_else(train, reentrant):
    generator, norm = torch.Generator(), torch.nn.BatchNorm1d(4)

    def noisy(x):
        return (x * torch.rand(x.shape, generator=generator)).tanh()

    def unfaithful(h):
        return checkpoint(noisy, h, use_reentrant=reentrant).sum()  # here

    train(unfaithful).only("nondeterminism/state", unfaithful)
    healthy = train(
        lambda h: checkpoint(lambda x: F.dropout(norm(x)), h, use_reentrant=reentrant).sin().sum()
    )
    assert not healthy.findings and "checkpoints" in healthy.journal.checked


def test_plain_torch_is_the_authors_choice(train):
    assert not train(lambda h: (h + (h.round() - h).detach()).mul(h.detach()).sum()).findings
