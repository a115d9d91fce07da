"""A replay gives the program's own numbers, whatever it did to its tensors."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.tape import hooks, recording
from gradcheck_cli.tape.entries import Kind
from gradcheck_cli.tape.recording import Tape
from gradcheck_cli.tape.replay import Replay


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        y = x.sin()
        x.data.zero_()
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def filled_row_by_row(x):
    out = torch.zeros_like(x)
    for row in range(len(x)):
        out[row] += x[row] * x[row - 1].detach()
        out[row, :2].mul_(2)
    return out


def with_a_mask_that_changes(x):
    mask = torch.ones(4)
    first = x * mask.clone() + mask
    mask[0] = 0
    return first + (x + mask).masked_fill(x > 0, 0).T.T


def under_autocast(x):
    with torch.autocast("cpu"):
        return F.relu(x @ x.T, inplace=True).float()


def scaled_without_grad(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x.sort().values / scale


PROGRAMS = [
    filled_row_by_row,
    with_a_mask_that_changes,
    under_autocast,
    scaled_without_grad,
    lambda x: F.dropout(x, 0.5),
    lambda x: Overwriting.apply(x * 2),
    lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
]


def record(program):
    torch.manual_seed(0)
    x, tape = torch.randn(3, 4, requires_grad=True), Tape()
    tape.start()
    try:
        y = program(x)
        y.backward(torch.randn_like(y))
    finally:
        tape.stop()
    return tape, x, y


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_replay_is_the_same_function(program):
    tape, x, y = record(program)
    (backward,) = tape.backwards
    ((leaf, gradient),) = backward.gradients.items()
    replay = pickle.loads(pickle.dumps(Replay([leaf], backward.roots, backward.position)))
    for _ in range(2):
        (again,) = replay(given := leaf.saved.clone().requires_grad_())
        assert torch.equal(again, y) and torch.equal(gradient, x.grad)
        assert torch.equal(torch.autograd.grad(again, given, backward.cotangents)[0], gradient)


def test_a_compiled_module_is_one_call_with_its_parameters():
    hooks.install()
    layer = torch.nn.Linear(4, 4)
    tape, x, y = record(torch.compile(layer, backend="eager"))
    (call,), (backward,) = tape.calls, tape.backwards
    assert call.kind is Kind.COMPILED and {id(v.leaf) for v in call.hidden} == set(
        map(id, layer.parameters())
    )
    weight = layer.weight
    replay = Replay(call.hidden, backward.roots, backward.position, uncompiled=True)
    torch.testing.assert_close(replay(*(2 * value.saved for value in call.hidden))[0], 2 * y)
    assert layer.weight is weight and x.grad is not None


class RunsModule(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, module: module(x))
    backward = staticmethod(lambda ctx, grad: (grad, None))


def test_a_modules_parameters_still_move_when_a_probe_has_cast_them():
    layer = torch.nn.Linear(4, 4)
    tape, _, y = record(lambda x: RunsModule.apply(x, layer))
    (call,), (backward,) = tape.calls, tape.backwards
    replay = Replay(call.hidden, backward.roots, backward.position)
    doubled = [2 * value.saved for value in call.hidden]
    copies = {id(each): each.detach().clone() for each in layer.parameters()}
    for function in (replay, Reach(replay).around(replay, {}, restore=True, constants=copies)):
        torch.testing.assert_close(function(*doubled)[0], 2 * y)


@pytest.mark.parametrize(("module", "bound"), [(Tape, "share_of_memory"), (recording, "MOST_CALLS")])
def test_a_full_tape_lets_go_and_the_program_goes_on(monkeypatch, module, bound):
    monkeypatch.setattr(module, bound, 0)
    tape, x, _ = record(filled_row_by_row)
    assert "a recording may" in tape.gave_up and not tape.calls and x.grad is not None
