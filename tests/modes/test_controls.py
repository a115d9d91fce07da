"""The compile mode claims only what was traced, and blames nothing that fails without the op."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo

from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.checks.modes.ways.compiled import is_compiler_on
from gradcheck_cli.results.model import Status, label
from gradcheck_cli.tape import hooks

OPS = Path(__file__).with_name("compiled_ops.py")
SCRIPT = """
import torch
import torch._functorch.config
from torch.autograd import gradcheck


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.slope = 1 if torch.compiler.is_compiling() else 2
        return x * x

    @staticmethod
    def backward(ctx, g):
        return ctx.slope * ctx.saved_tensors[0] * g


def needs_the_setting(x):
    return x.sin() + (x - x.detach()) * (torch._functorch.config.activation_memory_budget == 0.5)


x = torch.linspace(1, 2, 3, dtype=torch.float64, requires_grad=True)
gradcheck(Square.apply, x)
torch._functorch.config.activation_memory_budget = 0.5
gradcheck(needs_the_setting, x, raise_exception=False)
"""


@pytest.fixture
def compiled(try_mode):
    return lambda name, fault, **keys: try_mode("compile", name, fault, target=f"{OPS}:{name}", **keys)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its compiler would stay off for the later tests")
def test_a_compiler_that_is_turned_off_checks_nothing(try_mode):
    torch._dynamo.reset()  # what it has compiled would still run
    with torch._dynamo.config.patch(disable=True):
        outcome = try_mode("compile", "guarded", "branch")
    torch._dynamo.reset()  # it remembers what it skipped
    (left_out,) = outcome.obligations
    assert left_out.status is Status.FAILED and "turned off" in left_out.why and not outcome.finished


def test_the_hooks_of_a_tape_leave_the_compiler_on():
    hooks.install()
    torch._dynamo.reset()
    assert is_compiler_on()


def test_a_value_that_tracing_fixed_shows_on_the_next_call(compiled):
    (found,) = compiled("with_peak", "stale", stages=["AOTAutograd"]).findings
    assert (label(found), found.input) == ("wrong-gradient/value", "w")
    assert "fixed when the op was traced" in advice_for(found).advice
    assert not compiled("with_peak", "none", stages=["AOTAutograd"]).findings


def test_opcheck_s_own_failure_on_float8_is_not_the_op_s(compiled):
    assert not compiled("with_float8", "none", stages=[]).findings
    assert "registration" in compiled("with_float8", "dtype", stages=[]).findings[0].summary


@pytest.mark.skipif(torch.__version__ < "2.5", reason="it has no memory budget")
def test_a_watched_script_keeps_its_globals_and_its_compiler_settings(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = ["watch", "--jobs=1", "--modes=compile", "--json=-", "script.py"]
    run = subprocess.run([sys.executable, "-m", "gradcheck_cli", *command], cwd=tmp_path, capture_output=True)
    found = [(op["verdict"], op["findings"][0]["mode"]) for op in json.loads(run.stdout)["ops"]]
    assert found == [("wrong-gradient", "compile"), ("wrong-gradient", None)]
