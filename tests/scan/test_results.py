"""How the step's evidence and the checks' combine into a verdict."""

import pytest

from gradcheck_cli.results.model import Finding, OpResult, Size, Status
from gradcheck_cli.scan.journal import STEP_GRADIENT, Journal, ScannedOp, SeenOp, Site
from gradcheck_cli.scan.results import OpEvidence
from gradcheck_cli.scan.scanning import Scan
from gradcheck_cli.scan.step_result import step_result
from gradcheck_cli.scan.training import Training
from gradcheck_cli.supervision.program import Program

CASE = ScannedOp("key", Site("train.py:3", step=2), "x: float32[3]", "float32", "cpu", 3, None)


def judged(found, allow=(), **seen):
    journal = Journal("2", ops={"op": SeenOp("Op", CASE.site, **seen)})
    alone = OpResult("Op", found.verdict, found.cause, True, [found])
    return OpEvidence("op", [journal], [(CASE, alone)], allow).result()


@pytest.mark.parametrize(
    ("confirmed", "size", "verdict"),
    [
        ({2: 1e-3}, Size(1.0, 0.5), "pass"),
        ({2: 1e-3}, Size(1e-3, 1.0), "wrong-gradient"),  # too small for the step to have shown
        ({2: 1e-3}, Size(1.0, 1e-4), "wrong-gradient"),  # too few entries
        ({1: 1e-3}, Size(1.0, 0.5), "wrong-gradient"),  # another step's values
        ({1: None, 2: 1e-3}, Size(1.0, 0.5), "wrong-gradient"),
    ],
)
def test_the_step_has_the_last_word_only_on_what_it_would_have_shown(confirmed, size, verdict):
    assert (
        judged(Finding("wrong-gradient", "value", True, "", size=size), confirmed=confirmed).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("rule", "allow", "verdict"),
    [
        ("zero", "surrogate:Op", "pass"),
        ("zero", "surrogate:Other", "wrong-gradient"),
        ("zero", "surrogate", "wrong-gradient"),
        ("cotangent-layout", "surrogate:Op", "wrong-gradient"),
    ],
)
def test_an_intended_gradient_need_not_be_linear(rule, allow, verdict):
    found = Finding("wrong-gradient", "contract", True, "", conditions={"rules": [rule]}, size=Size(1.0))
    assert judged(found, [allow]).verdict == verdict


@pytest.mark.parametrize(("proven", "verdict"), [({1}, "pass"), (set(), "inconclusive")])
def test_a_pass_needs_a_replayed_step(proven, verdict):
    journal = Journal(
        "2", backwards=1, proven_steps=proven, ops={"op": SeenOp("Op", Site(), communicates=True)}
    )
    if not proven:
        journal.leave_out(STEP_GRADIENT, Status.FAILED, "its replay raised")
    op = OpEvidence("op", [journal], [], ()).result()
    step = step_result("train.py", Training([journal], steps=1), [op], ())
    assert (op.verdict, step.verdict) == (verdict, verdict)


@pytest.mark.parametrize(
    ("target", "arguments", "name"),
    [
        ("/bin/torchrun", ("--nproc-per-node", "2", __file__), __file__),
        ("/bin/torchrun", ("--nproc-per-node", "2", "-m", "model.train"), "model.train"),
        ("train.py", ("--config", __file__), "train.py"),
    ],
)
def test_a_scan_is_named_after_the_script_and_not_its_launcher(target, arguments, name):
    assert Scan(Program(target, arguments)).name == name
