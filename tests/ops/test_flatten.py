from dataclasses import dataclass

import pytest
import torch
from torch import nn

from gradcheck_cli.ops.flat_op import SetupError, Slot
from gradcheck_cli.ops.flatten import flatten_call
from tests.ops.running import passes_gradcheck


def leaf(*shape):
    return torch.randn(
        *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    ).requires_grad_()


def names(case):
    return [slot.name for slot in case.slots]


def test_nested_arguments_and_results_become_flat():
    def op(count, batch, *rest, gain):
        return {"sum": batch["x"] + batch["y"][1] * count, "more": [None, "text", rest[0] * gain]}

    case = flatten_call(op, (2, {"x": leaf(1), "y": [0, leaf(1)]}, leaf(1)), {"gain": leaf(1)})
    assert case.slots == (
        Slot("batch['x']", 1),
        Slot("batch['y'][1]", 1),
        Slot("input 2", 2),
        Slot("gain", None),
    )
    assert case.call(*torch.tensor([1.0, 10.0, 3.0, 4.0])) == (21, 12)


def test_constants_keep_their_places():
    after = flatten_call(lambda x, n, m: x * n + m, (leaf(1), 2), {"m": 1}, names=["first"])
    before = flatten_call(lambda n, x: x - n, (2, leaf(1)), {})
    assert (names(after), after.call(torch.tensor(3.0))) == (["first"], (7,))
    assert (before.slots, before.call(torch.tensor(3.0))) == ((Slot("x", 1),), (1,))


def test_a_tensor_passed_twice_is_one_slot():
    x = leaf(3) * 2
    case = flatten_call(torch.mul, (x, x), {})
    assert names(case) == ["input 0"]
    assert case.call(torch.tensor(3.0)) == (9,)


def test_a_non_leaf_becomes_a_leaf_with_its_strides():
    (tensor,) = flatten_call(torch.sin, (leaf(4, 6).t()[::2],), {}).tensors
    assert (tensor.is_leaf, tensor.requires_grad, tensor.stride()) == (True, True, (2, 6))


def test_a_function_takes_keywords_and_names_its_slots():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, shift=1.0, gain=1.0):
            return x * gain + shift

    case = flatten_call(Scale.apply, (leaf(1),), {"gain": 3.0})
    assert (names(case), case.call(torch.tensor(2.0))) == (["x"], (7,))


def test_tied_parameters_are_one_slot():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).double()
    net[1].weight = net[0].weight
    net.register_buffer("count", torch.zeros(()))
    case = flatten_call(net, (leaf(2),), {})
    assert case.slots == (Slot("input", 0), Slot("0.weight", None), Slot("count", None))
    (result,) = case.call(torch.ones(2), 3 * torch.eye(2), torch.zeros(()))
    assert result.tolist() == [9, 9]


def test_modules_and_dataclasses_among_the_arguments_are_reached():
    @dataclass
    class Box:
        value: torch.Tensor

    layer = nn.Linear(1, 1, bias=False)
    case = flatten_call(lambda layer, box: Box(layer(box.value)), (layer, Box(leaf(1))), {})
    assert case.slots == (Slot("layer.weight", 0), Slot("box.value", 1))
    weight = layer.weight
    assert case.call(torch.tensor([[2.0]]), torch.tensor([4.0])) == (8,)
    with pytest.raises(RuntimeError):
        case.call(torch.ones(1, 5), torch.tensor([4.0]))
    assert layer.weight is weight


def test_a_reference_module_runs_on_the_same_parameters():
    case = flatten_call(nn.Linear(2, 2).double(), (leaf(2),), {}, reference=nn.Linear(2, 2))
    assert torch.equal(*case.call(*case.tensors), *case.reference(*case.tensors))
    assert passes_gradcheck(case)


def test_a_reference_that_cannot_see_the_parameters_is_set_aside():
    case = flatten_call(nn.Linear(2, 2), (leaf(2),), {}, reference=torch.sin)
    assert case.reference is None and "reference was not used" in case.notes[0]


def test_nothing_to_check_is_an_error():
    with pytest.raises(SetupError, match="no input requires grad"):
        flatten_call(torch.sin, (torch.ones(1),), {})
    with pytest.raises(SetupError, match="returned no tensor"):
        flatten_call(lambda x: 1.0, (leaf(1),), {}).call(leaf(1))
