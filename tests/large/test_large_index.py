import runpy
import sys
from dataclasses import replace

import pytest

from gradcheck_cli.checks.base import Examination, Scope
from gradcheck_cli.checks.large import check
from gradcheck_cli.checks.large.advice import advise
from gradcheck_cli.checks.large.check import LARGE, try_large_sizes
from gradcheck_cli.checks.large.probes import room
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.plans.cases import CASE, LARGE_INDEX
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import Finding, Status, label
from gradcheck_cli.session import Session
from gradcheck_cli.session.investigation import investigate
from tests.in_process import ThisProcess
from tests.large import ops
from tests.repro.writing import scripts_for

LOSS = {"logits": {"shape": [4, 16]}, "labels": {"shape": [4], "dtype": "int64", "high": 16}}
SQUARE = {"x": {"shape": [8, 8]}, "w": {"shape": [8]}}
SEQUENCES = {"x": {"shape": [2, 6, 16]}, "w": {"shape": [16]}}
LONG = {"x": {"shape": [2048, 1]}, "w": {"shape": [1]}}
INDEXED = {"table": {"shape": [9, 8]}, "index": {"shape": [5], "dtype": "int64", "high": 9}}


def examination(plan, dtype="float32"):
    point = Point(1, dtype, 0, {**plan.swept_choices()[0], CASE: LARGE_INDEX})
    return Examination(plan, ThisProcess(plan, isolated=True), "cpu", "fast", Scope([0], ()), point)


@pytest.mark.parametrize(
    ("target", "inputs", "dtype"),
    [
        ("Scale", None, "bfloat16"),
        ("Scale", None, "complex64"),
        ("Scale", SQUARE, "float32"),
        ("Scale", SEQUENCES, "float32"),
        ("Scale", LONG, "float32"),
        ("mean_loss", LOSS, "float32"),
        ("in_place", None, "float32"),
        ("Lookup", INDEXED, "bfloat16"),
    ],
)
def test_a_sound_op_passes(plan_of, target, inputs, dtype):
    exam = examination(plan_of(target, None, inputs), dtype)
    outcome = try_large_sizes(exam)
    assert not outcome.findings and not outcome.obligations and outcome.notes


@pytest.mark.parametrize(
    ("fault", "inputs", "evidence"),
    [
        ("forward", None, "the output differs"),
        ("forward", SQUARE, "the output differs"),
        ("forward", LONG, "the output differs"),
        ("backward", None, "the gradient of x differs"),
        ("weight", None, "the gradient of w differs"),
        ("illegal", None, "in the forward: RuntimeError: CUDA error"),
    ],
)
def test_an_overflow_is_placed_at_the_limit(plan_of, fault, inputs, evidence):
    (found,) = try_large_sizes(examination(plan_of("Scale", fault, inputs), "bfloat16")).findings
    assert label(found) == "memory/out-of-bounds"
    assert found.summary == "An offset overflows once x passes 2^15 elements."
    assert evidence in found.evidence[0]


def test_the_boundary_is_one_period_wide(plan_of):
    (found,) = try_large_sizes(examination(plan_of("Scale", "illegal"))).findings
    assert found.boundary == ["passes with x of shape [1020, 32]", "fails with x of shape [1032, 32]"]


def test_a_temporary_may_overflow_first(plan_of):
    (found,) = try_large_sizes(examination(plan_of("Scale", "temporary"))).findings
    assert found.summary == "An offset overflows once a temporary tensor passes 2^15 elements."


def test_a_lookup_grows_along_its_indices(plan_of):
    assert "index of shape" in try_large_sizes(examination(plan_of("Lookup", None, INDEXED))).notes[0]


def test_a_loss_is_judged_by_its_gradient(plan_of):
    (found,) = try_large_sizes(examination(plan_of("mean_loss", "wraps", LOSS))).findings
    assert (label(found), found.input) == ("memory/out-of-bounds", "logits")


@pytest.mark.parametrize(
    ("fault", "inputs", "axis"), [("grid", None, 0), ("clipped-grid", None, 0), ("grid", SEQUENCES, 1)]
)
def test_a_grid_that_is_too_large(plan_of, fault, inputs, axis):
    (found,) = try_large_sizes(examination(plan_of("Scale", fault, inputs))).findings
    assert label(found) == "memory/grid" and f"axis {axis} of x" in found.summary


@pytest.mark.parametrize(
    ("target", "fault", "inputs", "status", "why"),
    [
        ("Scale", "refuses", None, Status.REFUSED, "at most 2^15"),
        ("running_sum", None, {"x": {"shape": [5]}}, Status.NOT_APPLICABLE, "no axis"),
        (
            "with_workspace",
            None,
            {"x": {"shape": [4, 2]}, "workspace": {"shape": [7], "requires_grad": False}},
            Status.FAILED,
            "workspace may have to grow",
        ),
    ],
)
def test_what_is_no_fault_of_the_op_is_listed(plan_of, target, fault, inputs, status, why):
    outcome = try_large_sizes(examination(plan_of(target, fault, inputs)))
    (left_out,) = outcome.obligations
    assert not outcome.findings and left_out.status is status and why in left_out.why


def test_memory_that_cannot_be_spared_is_named_and_not_taken(plan_of, monkeypatch):
    monkeypatch.setattr(room, "free_and_total", lambda device: (2**30 + 2**17, 2**33))
    exam = examination(plan_of("Scale", "illegal"))
    (explored,), (named,) = try_large_sizes(exam).obligations, LARGE.run(exam).obligations
    assert (explored.status, named.status) == (Status.NOT_APPLICABLE, Status.FAILED)
    needed = float(explored.why.removeprefix("it needs about ").partition(" GiB")[0]) * 2**30
    assert 4 <= needed / (4 * 2**15) <= 16  # tensors of that size


def test_a_size_that_would_outlast_the_timeout_is_not_tried(plan_of):
    (left_out,) = try_large_sizes(examination(replace(plan_of("Scale", "illegal"), timeout=1e-9))).obligations
    assert left_out.status is Status.NOT_APPLICABLE and "past the timeout" in left_out.why


def test_a_backward_that_raises_only_at_a_large_size_is_a_defect(plan_of):
    (found,) = try_large_sizes(examination(plan_of("Scale", "raises"))).findings
    assert label(found) == "wrong-gradient/contract" and found.boundary and "KeyError" in found.evidence[0]


def test_a_cpu_lists_it_unless_it_is_named(plan_of):
    plan = plan_of("Scale", "illegal", {"x": {"shape": [2, 2]}, "w": {"shape": [2]}}, explore=True)
    result = investigate(plan, ThisProcess(plan), "cpu")
    assert result.verdict == "pass"
    assert any("large-index" in each.what and "--case" in each.why for each in result.unchecked)


@pytest.fixture
def as_on_a_gpu(monkeypatch, plan_of):
    """Runs the session as it would for a GPU, as far as this case goes."""
    monkeypatch.setattr(Examination, "on_gpu", property(lambda exam: True))
    monkeypatch.setattr(check, "with_kernel_line", lambda found, *how: replace(found, location="kernel.py:1"))

    def diagnosis(fault, **keys):
        plan = plan_of("Scale", fault, {"x": {"shape": [2, 3]}, "w": {"shape": [3]}}, **keys)
        return investigate(
            replace(plan, only_checks=("gradient", LARGE_INDEX)), ThisProcess(plan, isolated=True), "cpu"
        )

    return diagnosis


def test_exploring_on_a_gpu_tries_it(as_on_a_gpu):
    result = as_on_a_gpu("illegal", explore=True)
    assert label(result) == "memory/out-of-bounds" and result.findings[0].location == "kernel.py:1"
    assert result.reproduce.endswith("--case large-index")


def test_a_named_case_is_skipped_on_a_gpu_without_room(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(room, "free_and_total", lambda device: (2**30 + 2**17, 2**33))
    result = as_on_a_gpu("illegal", case=LARGE_INDEX)
    assert result.verdict == "skipped" and "GiB of memory" in op_section(result), op_section(result)


@pytest.mark.parametrize("name", ["conv", "correlation", "dcn"])
def test_the_bundled_kernels_take_any_batch(plan_of, name):
    outcome = try_large_sizes(examination(plan_of(kernel=name)))
    assert outcome.notes and not outcome.findings


def test_a_named_case_survives_its_crash(plan_of):
    plans = [plan_of("Scale", fault, SQUARE, case=LARGE_INDEX) for fault in ("segfault", None)]
    with Session(jobs=1) as session:
        faulty, sound = session.run(plans).ops
    assert label(faulty) == "memory/out-of-bounds" and "2^15" in faulty.findings[0].summary
    assert "tl.int64" in faulty.fix.advice and faulty.reproduce.endswith("--case large-index")
    assert sound.verdict == "pass" and LARGE_INDEX in sound.checked


def test_its_script_shows_it(plan_of, tmp_path, monkeypatch):
    plan, script = plan_of("Scale", "backward"), tmp_path / "show.py"
    (found,) = try_large_sizes(examination(plan)).findings
    script.write_text(*scripts_for(plan, found, script))
    monkeypatch.setitem(sys.modules, "ops", ops)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("faulthandler.enable", lambda: None)
    with pytest.raises(SystemExit, match="Reproduced: the gradient of x differs"):
        runpy.run_path(str(script), run_name="__main__")


def test_the_advice_names_the_index_to_cast(tmp_path):
    kernel = tmp_path / "kernel.py"
    kernel.write_text(
        "def other():\n    a = tl.program_id(0)\ndef kernel(x):\n    row = tl.program_id(0).to(tl.int64)\n"
        "    head = tl.program_id(1)\n    tl.load(x + row * 8 + head * stride)\n"
    )
    found = Finding("memory", "out-of-bounds", True, "", location=f"{kernel}:6", conditions={"periods": 9})
    assert "line 5 (head = tl.program_id(1))" in advise([found], []).advice


@pytest.mark.gpu
@pytest.mark.parametrize(("fault", "expected"), [(None, "pass"), ("int-offsets", "memory/out-of-bounds")])
def test_offsets_on_a_gpu(plan_of, fault, expected):
    params = {"channels": 1, "height": 4, "width": 4, "pad": 2, "kernel_size": 1, "max_displacement": 2}
    keys = {"device": "cuda", "dtypes": ["float32"], "eps": 1e-2, "atol": 1e-3, "case": LARGE_INDEX}
    with Session(jobs=1) as session:
        (result,) = session.run([plan_of(None, fault, kernel="correlation", params=params, **keys)]).ops
    if result.verdict == "skipped":
        pytest.skip(result.unchecked[0].why)
    assert label(result) == expected
