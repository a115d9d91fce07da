"""Modes in a whole diagnosis: in workers, in captured calls and in scripts."""

import runpy
import sys

import pytest
import torch

from gradcheck_cli import diagnose
from gradcheck_cli.checks.modes.data import Attempt, ModeReading, TryMode
from gradcheck_cli.checks.modes.judge import judge_mode
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import label
from gradcheck_cli.rounding.formats import FLOAT32
from gradcheck_cli.session import Session
from gradcheck_cli.torch_internals.modes import compiling_afresh, leaf_of, prototype_vmap
from tests.repro.writing import scripts_for

QUICK = ["forward", "vmap", "autocast"]


@pytest.fixture(scope="module")
def run():
    with Session(jobs=1) as session:
        yield lambda plan: session.run([plan]).ops[0]


def test_checked_lists_the_modes_that_ran(run, plan_of):
    result = run(plan_of("project", None, modes=QUICK))
    assert result.verdict == "pass" and set(QUICK) & set(result.checked) == {"autocast"}


def test_an_autocast_of_the_ops_own_needs_no_flag(run, plan_of):
    result = run(plan_of("under_own_autocast", "mixes", dtypes=["float64", "float32"]))
    assert [(label(f), f.mode) for f in result.findings] == [("wrong-gradient/contract", "autocast")]
    assert "custom_bwd" in result.fix.advice


def test_a_call_inside_an_autocast_block_needs_no_flag():
    class Mixing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad @ x.T + x.T @ grad

    x = torch.linspace(-1, 2, 4).view(2, 2).requires_grad_()
    with torch.autocast("cpu"):
        result = diagnose(Mixing.apply, x)
    assert result.defect and result.findings[0].mode == "autocast"


def test_an_op_that_works_in_place_gets_its_modes(run, plan_of):
    assert run(plan_of("overwriting", None, modes=QUICK, allow=["in-place"])).verdict == "pass"
    faulty = run(plan_of("overwriting", "jvp", modes=["forward"], allow=["in-place"]))
    assert faulty.findings[0].mode == "forward"


def test_a_crash_is_placed_in_its_mode(run, plan_of):
    result = run(plan_of("crashing", None, modes=QUICK))
    assert (label(result), result.findings[0].mode) == ("memory/crash", "autocast")
    assert {"forward", "vmap"} <= set(result.checked)


@pytest.mark.parametrize(
    ("stage", "failure"),
    [
        (
            "forward",
            Failure("exception", "load", "InvalidCxxCompiler: No working C++ compiler", "InductorError"),
        ),
        ("eager", Failure("signal", "forward", "SIGSEGV", "SIGSEGV")),
    ],
)
def test_a_missing_compiler_or_a_shape_that_eager_mode_rejects_is_only_listed(stage, failure):
    reading = ModeReading(Attempt("Inductor", "it is compiled", stage), failure=failure)
    request = TryMode(Point(1, "float32", 0), "compile", 1e-5, FLOAT32)
    alone = judge_mode(request, [reading])
    assert not alone.findings and not alone.finished
    (left_out,) = judge_mode(request, [ModeReading(Attempt("Inductor", "", "eager")), reading]).obligations
    assert failure.name in left_out.why and not left_out.status.forbids_pass


@pytest.mark.parametrize(
    ("mode", "name", "fault"),
    [
        ("forward", "gate", "one-entry"),
        ("vmap", "gate", "first-sample"),
        ("autocast", "project", "mixes"),
        ("autocast", "project", "scaled"),
        ("autocast", "project", "half"),
        ("autocast", "project", "scaled"),
        ("checkpoint", "dropped", "private"),
        ("compile", "guarded", "branch"),
    ],
)
def test_a_script_reproduces_the_finding_until_it_is_mended(try_mode, plan_of, tmp_path, mode, name, fault):
    (found,) = try_mode(mode, name, fault, pinned=name == "dropped", stages=("Dynamo",)).findings
    path = tmp_path / "repro.py"
    # The test's own process has the op's file already, and may register its operators only once.
    loaded = list(sys.modules.values())
    ops = next(m for m in loaded if hasattr(m, "__file__") and {"Overwriting", "gate"} <= vars(m).keys())

    def fails(script):
        path.write_text(script)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "ops", ops)
            patch.setattr(sys, "path", list(sys.path))
            try:
                runpy.run_path(str(path), run_name="__main__")
            except (SystemExit, RuntimeError):
                return True
        return False

    *plain, general = scripts_for(plan_of(name, fault), found, path)
    assert fails(general) and "gradcheck_cli" not in general
    assert any(map(fails, plain)) or not plain
    assert not any(map(fails, scripts_for(plan_of(name, None), found, path)))


def test_torch_keeps_what_the_modes_rely_on():
    x = torch.arange(6.0).view(2, 3).requires_grad_()
    assert torch.equal(prototype_vmap(torch.sin)(x), x.sin())
    node = x.sin().grad_fn
    assert leaf_of(node) is None and leaf_of(node.next_functions[0][0]) is x
    with compiling_afresh():
        assert torch._inductor.config.fallback_random and not torch._inductor.config.fx_graph_cache
    assert not torch._inductor.config.fallback_random
