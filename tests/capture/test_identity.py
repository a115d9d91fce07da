import functools

import pytest
import torch

from gradcheck_cli.capture.live.identity import identity_of

SOURCE = """
import functools, torch
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mode=None): return x ** 3
class Square(Cube): ...
class Scale(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by = by
def scaled(by):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return x * by
    return Op.apply
def closed(value): return lambda x: Cube.apply(x, value)
"""
CALLS = [
    "Cube.apply,",
    "Square.apply,",
    "Cube.apply, 'bicubic'",
    "lambda x: Cube.apply(x),",
    "lambda x: Square.apply(x),",
    "lambda x: Cube.apply(x, 2),",
    "functools.partial(Cube.apply, mode=1),",
    "functools.partial(Cube.apply, mode=2),",
    "scaled(0.5),",
    "scaled(2.0),",
    "closed({'mode': 'a'}),",
    "closed({'mode': 'b'}),",
    "Scale(1),",
    "Scale(2),",
    "torch.nn.Sequential(Scale(1)),",
    "torch.nn.Sequential(torch.nn.Tanh()),",
    "torch.sin,",
    "torch.cos,",
]


def identity(call, source=SOURCE):
    names = {"__name__": "script"}
    exec(f"{source}\ncall = {call}", names)
    return identity_of("f", names["call"][0], names["call"][1:])


def test_different_ops_differ():
    assert len(set(map(identity, CALLS))) == len(CALLS)


@pytest.mark.parametrize("call", CALLS)
def test_moving_or_editing_an_op_makes_no_new_one(call):
    assert identity(call) == identity(call, "\n\n" + SOURCE.replace("x ** 3", "x * x * x"))


def test_what_a_seed_draws_makes_no_new_op():
    def drawn(seed):
        torch.manual_seed(seed)
        weight, scale = torch.randn(seed + 1), torch.rand(()).item()
        return identity_of("f", functools.partial(lambda x, by: x * weight * by, by=scale), [weight])

    assert drawn(0) == drawn(1)
