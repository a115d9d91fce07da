"""Torch draws in memory order, so an op that seeds itself gets another mask for a transposed input."""

import pytest
import torch

from gradcheck_cli import diagnose
from gradcheck_cli.ops.generators import DrawsInIndexOrder

DRAWS = {
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "noise": lambda x: x * torch.rand_like(x),
    "in place": lambda x: x * torch.empty_like(x).normal_(),
}


def seeded(draw):
    def op(x):
        torch.manual_seed(3)
        return draw(x)

    return op


@pytest.mark.parametrize("name", DRAWS)
def test_each_element_gets_its_own_draw_and_keeps_its_layout(name):
    x = torch.arange(1.0, 21).view(4, 5)
    transposed = x.mT.contiguous().mT
    with DrawsInIndexOrder().held():
        drawn = seeded(DRAWS[name])(transposed)
    assert torch.equal(drawn, seeded(DRAWS[name])(x))
    assert drawn.stride() == transposed.stride()


def point():
    return torch.linspace(1, 2, 20, dtype=torch.float64).view(4, 5).requires_grad_()


def test_seeded_dropout_is_not_blamed_for_its_layout():
    assert diagnose(seeded(DRAWS["dropout"]), point()).verdict == "pass"


def test_a_layout_fault_behind_seeded_dropout_still_shows():
    def reads_as_dense(x):
        return torch.nn.functional.dropout(x, 0.5).as_strided((4, 5), (5, 1))

    assert diagnose(seeded(reads_as_dense), point()).findings[0].rule == "contiguous-input"
