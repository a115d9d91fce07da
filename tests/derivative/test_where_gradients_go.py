"""Gradients that a backward puts into .grad, and inputs that lie inside other objects."""

import collections
import threading
from types import SimpleNamespace

import pytest
import torch

from gradcheck_cli import diagnose
from gradcheck_cli.checks.intent import fails_by_design
from gradcheck_cli.results.model import label
from tests.derivative.ops import Batch, FillsGrad, Scaled

Pair = collections.namedtuple("Pair", "count x")
VERDICTS = [(1, "pass"), (1.01, "wrong-gradient/value")]


def drawn():
    return torch.linspace(0.3, 1, 2, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", ["FillsGrad", "Checkpointed"])
@pytest.mark.parametrize(("factor", "verdict"), VERDICTS)
def test_a_backward_that_fills_grad_itself(diagnosed, name, factor, verdict):
    assert label(diagnosed(name, [2], constructor={"factor": factor})) == verdict


def test_one_that_replaces_grad_is_convicted(diagnosed):
    result = diagnosed("FillsGrad", [2], constructor={"overwrites": True})
    assert (label(result), result.findings[0].input) == ("wrong-gradient/contract", "layer.weight")


def test_the_callers_own_grad_is_left_alone():
    torch.manual_seed(0)
    block = FillsGrad().double()
    result = diagnose(block, (drawn(),))
    assert (result.verdict, [each.what for each in result.unchecked]) == ("pass", ["autograd.grad"])
    assert fails_by_design(result)
    assert block.layer.weight.grad is None


@pytest.mark.parametrize(("factor", "verdict"), VERDICTS)
def test_a_weight_that_is_passed_but_read_through_its_module(diagnosed, factor, verdict):
    assert label(diagnosed("ReadsModule", factory="with_layer_weight", kwargs={"factor": factor})) == verdict


def test_a_factory_may_nest_its_tensors(diagnosed):
    assert diagnosed("of_batch", factory="make_batch").verdict == "pass"
    wrong = diagnosed("of_batch", factory="make_batch", kwargs={"factor": -5})
    assert wrong.findings[0].input == "batch.features[1]['x']"


@pytest.mark.parametrize("held", [None, threading.Lock()], ids=["in-a-worker", "in-this-process"])
def test_the_api_checks_nested_tensors(held):
    tensors = [drawn() for _ in range(4)]
    inputs = (
        [{"x": tensors[0]}],
        Pair(2, tensors[1]),
        Batch((tensors[2],)),
        SimpleNamespace(x=tensors[3], held=held),
    )

    def unwrapped(a, b, c, d):
        return [a[0]["x"], b.x, c.features[0], d.x]

    def result(factor):
        return diagnose(lambda a, b, c, d: Scaled.apply(sum(unwrapped(a, b, c, d)), factor), inputs)

    assert result(1).verdict == "pass"
    places = sorted((found.input_index, found.input) for found in result(-5).findings)
    assert places == list(enumerate(["a[0]['x']", "b.x", "c.features[0]", "d.x"]))
    assert all(now is before for now, before in zip(unwrapped(*inputs), tensors, strict=True))
