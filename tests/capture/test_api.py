import threading

import pytest
import torch

import gradcheck_cli
from gradcheck_cli import assert_gradients, diagnose
from gradcheck_cli.results.model import label
from tests.capture.helpers import MANUAL, is_isolated
from tests.docs.pages import PAGES, blocks_of


def test_the_manuals_example():
    torch.manual_seed(0)
    scope = {}
    exec(blocks_of(MANUAL, "python")[-1], scope)
    assert isinstance(scope["result"], gradcheck_cli.OpResult)
    assert [name for name in gradcheck_cli.__all__ if f"`{name}" not in PAGES[MANUAL]] == []


def test_a_closure_over_a_ctypes_library_is_isolated(ops, project):
    square = ops.native_square(ops.ctypes_backward(str(project / "square.so")), overrun=1)
    assert label(diagnose(lambda x: square(x), ops.point())) == "memory/out-of-bounds"


def test_what_was_set_in_a_module_reaches_the_worker(ops, monkeypatch):
    monkeypatch.setitem(ops.SETTINGS, "slope", 3)
    with pytest.raises(AssertionError, match="wrong-gradient/value"):
        assert_gradients(ops.Square.apply, ops.point())


def test_an_operator_that_no_import_registers_is_not_blamed(ops):
    with torch.library._scoped_library("sample", "DEF") as library:
        library.define("triple(Tensor x) -> Tensor")
        library.impl("triple", lambda x: 3 * x, "CompositeImplicitAutograd")
        result = diagnose(lambda x: torch.ops.sample.triple(x), ops.point())
    assert result.verdict == "pass" and not is_isolated(result)


def test_an_unpicklable_closure_over_parameters_is_left_as_it_was(ops):
    torch.manual_seed(0)
    layer, lock, x = torch.nn.Linear(3, 2).double(), threading.Lock(), ops.point().detach()
    weight, values, generator = layer.weight, layer.weight.detach().clone(), torch.get_rng_state()
    result = diagnose(lambda *_: lock and ops.doubled_gradient(layer(x)), layer.parameters())
    assert label(result) == "wrong-gradient/value" and not is_isolated(result)
    assert layer.weight is weight and weight.grad is None and torch.equal(weight, values)
    assert torch.equal(torch.get_rng_state(), generator)


def test_rounding_does_not_excuse_a_wrong_jvp(ops):
    result = diagnose(ops.Square.apply, ops.point(torch.float32), check_forward_ad=True)
    assert (label(result), result.findings[0].mode) == ("wrong-gradient/value", "forward")


def test_undefined_cotangents_count_only_if_asked_for(ops):
    assert diagnose(ops.NeedsCotangent.apply, ops.point(), check_undefined_grad=False).verdict == "pass"
    assert diagnose(ops.NeedsCotangent.apply, ops.point(torch.float32, size=2)).defect is not False


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.sin, torch.ones(1)), {}, ValueError, "requires grad"),
        ((None, torch.ones(1)), {}, TypeError, "callable"),
        ((torch.sin, torch.ones(1)), {"check": "jvp"}, ValueError, "check must be"),
        ((torch.sin, torch.ones(1)), {"tol": 1}, TypeError, "tol"),
        ((torch.sin, torch.ones(1)), {"timeout": 0}, ValueError, "timeout"),
    ],
)
def test_arguments_that_make_no_check(arguments, options, error, message):
    with pytest.raises(error, match=message):
        diagnose(*arguments, **options)


@pytest.mark.gpu
def test_a_module_on_the_gpu():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(3, 2).cuda(), torch.randn(2, 3, device="cuda")
    result = diagnose(lambda *_: layer(x).tanh(), layer.parameters())
    assert label(result) == "precision/roundoff" and result.device == "cuda:0" and is_isolated(result)
