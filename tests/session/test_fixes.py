"""A fix is held to stock gradcheck here, on seeds that the tool never saw."""

import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore:Input #0 requires gradient")
OPS = runpy.run_path(str(Path(__file__).with_name("ops.py")))


def stock_passes(function, settings, seed):
    options = dict(vars(settings))
    x = torch.randn(6, generator=torch.Generator().manual_seed(seed)).to(getattr(torch, options.pop("dtype")))
    return torch.autograd.gradcheck(function, x.requires_grad_(), raise_exception=False, **options)


@pytest.mark.parametrize(("name", "dtype"), [("sine", "float64"), ("float32_sine", "float32")])
def test_a_fix_for_roundoff_holds_and_catches_what_it_claims(examine, plan_of, name, dtype):
    result = examine(plan_of(name, dtypes=["float32"]))
    fix = result.fix
    assert (result.cause, fix.settings.dtype, fix.passed, fix.tried) == ("roundoff", dtype, 4, 4)
    assert fix.detects <= 0.05
    for seed in range(1000, 1010):
        assert stock_passes(OPS[name], fix.settings, seed)
        assert not stock_passes(lambda x: OPS[name](x, 1 + fix.detects), fix.settings, seed)


def test_an_op_with_its_fix_applied_passes(examine, plan_of):
    result = examine(plan_of("shuffled_sum"))
    assert result.cause == "reordering"
    options = dict(vars(result.fix.settings))
    fixed = examine(plan_of("shuffled_sum", dtypes=[options.pop("dtype")], **options))
    assert (fixed.verdict, fixed.fix) == ("pass", None)
    assert any("reorder" in note for note in fixed.notes)


def test_the_call_to_paste_runs(examine, plan_of):
    fix = examine(plan_of("dropout")).fix
    assert (fix.settings, fix.passed) == (None, 4)
    outcomes = []
    names = {
        "torch": torch,
        "fn": OPS["dropout"],
        "inputs": (torch.linspace(-1, 1, 6, dtype=torch.float64, requires_grad=True),),
        "gradcheck": lambda *args, **options: outcomes.append(torch.autograd.gradcheck(*args, **options)),
    }
    exec(fix.call, names)
    assert outcomes == [True]


def test_a_seed_that_drops_everything_does_not_cost_the_fix(examine, plan_of):
    fix = examine(plan_of("dropout", [2], repeats=20)).fix
    assert fix.passed == fix.tried >= 3


def test_inputs_on_a_kink_are_moved_rather_than_tolerated(examine, plan_of):
    result = examine(plan_of("relu", inputs={"x": {"shape": [6], "init": "zeros"}}))
    assert (result.cause, result.fix.settings, result.fix.passed) == ("kink", None, 4)
    assert "away from the op's kinks" in result.fix.advice


def test_a_half_precision_output_gets_steps_that_move_it(examine, plan_of):
    fix = examine(plan_of("narrow_output", kwargs={"factor": 1.0}, dtypes=["float32"])).fix
    assert fix.settings.eps > 1e-3
    assert stock_passes(lambda x: OPS["narrow_output"](x, 1.0), fix.settings, 1000)


def test_a_gradient_that_is_zero_gets_a_fix_that_claims_no_detection(examine, plan_of):
    fix = examine(plan_of("constant_in_disguise", dtypes=["float32"])).fix
    assert (fix.settings.dtype, fix.detects) == ("float64", None)
    assert fix.settings.atol <= 1e-5
