"""`diagnose` checks the parameters of the modules that a call uses."""

import functools
import threading
import types

import pytest
import torch
from torch import nn

from gradcheck_cli import diagnose
from gradcheck_cli.capture.calls import Key
from gradcheck_cli.capture.live.describing import describe
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.results.model import label
from tests.capture.helpers import is_isolated

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Lazy modules")

WAYS = {
    "itself": lambda model, x: (model, x),
    "method": lambda model, x: (model.forward, x.detach()),
    "partial": lambda model, x: (functools.partial(lambda m, x: m(x), model), x),
    "argument": lambda model, x: (lambda m, x: m(x), (model, x)),
    "closure": lambda model, x: (lambda: model(x), ()),
    "traced": lambda model, x: (torch.jit.trace(model, x), x),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def notes(result):
    return " ".join([*result.notes, *(f"{each.what}: {each.why}" for each in result.unchecked)])


@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_gradient_of_a_parameter_is_found(ops, way):
    result = diagnose(*WAYS[way](nn.Sequential(ops.Scale(-5.0)), ops.point()))
    assert label(result) == "wrong-gradient/value"
    assert (result.findings[0].input, result.findings[0].input_index) == ("0.w", None)


def test_a_parameter_that_is_cut_off_from_the_graph_is_checked(ops):
    scale = ops.Scale()
    assert diagnose(lambda x: x * scale.w.data, ops.point()).findings[0].input == "w"


@pytest.mark.parametrize("sparse", [False, True])
def test_an_integer_batch(sparse):
    result = diagnose(nn.Embedding(3, 2, sparse=sparse).double(), torch.tensor([0, 2]))
    assert result.verdict == "pass" and "Checked too: weight." in notes(result)


def test_an_unused_module_is_left_out_and_namesakes_are_told_apart(ops):
    case = types.SimpleNamespace(big=nn.Linear(400, 400).half(), right=ops.Scale(), wrong=ops.Scale(2.0))
    result = diagnose(lambda x: case.wrong(case.right(x)), ops.point())
    assert (result.findings[0].input, result.findings[0].dtype) == ("Scale#2.w", "float64")
    assert is_isolated(result)
    assert "Linear.weight and Linear.bias: the call does not use" in notes(result)


@pytest.mark.parametrize("lock", [None, threading.Lock()], ids=["pickled", "in process"])
def test_modules_are_left_as_they_were(lock):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.LazyLinear(1))
    model.lock, weight = lock, model[0].weight
    result = diagnose(model, torch.randn(4, 2))
    assert result.defect is False and is_isolated(result) == (lock is None)
    assert "1.weight and 1.bias: its lazy module" in notes(result)
    assert model[0].weight is weight and weight.grad is None and not model[0].running_mean.any()
    assert type(model[1]) is nn.LazyLinear and model(torch.randn(4, 2)).shape == (4, 1)


@pytest.mark.parametrize("lock", [None, threading.Lock()], ids=["pickled", "in process"])
def test_parameters_that_cannot_be_shifted_are_named(ops, lock):
    model = nn.Sequential(ops.Scale(), ops.Scale())
    model.lock, hidden, view = lock, {model[0].w}, model[1].w[:]
    result = diagnose(lambda x: model(x) * next(iter(hidden)) * view, ops.point())
    assert result.verdict == "inconclusive"
    assert "0.w: the function holds" in notes(result) and "1.w: what was computed" in notes(result)


def test_a_watched_call_names_the_parameters_that_it_leaves_out():
    layer = nn.Linear(1, 1)
    call = LiveCall.bind("gradcheck", (lambda _: layer(torch.ones(1)), layer.weight), {})
    assert describe(call, Key("t.py:1"), None).unchecked[0].what == "the gradient of bias"
