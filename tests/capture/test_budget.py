"""Budgets, early verdicts and interrupts for captured calls, and what pytest's summary points at."""

import json
import re
import signal
import threading
import time
from dataclasses import dataclass, replace

import pytest
import torch

from gradcheck_cli import assert_gradients, diagnose
from gradcheck_cli.capture.calls import CapturedCall, Ending, Key
from gradcheck_cli.capture.judging import judge, plan_for
from gradcheck_cli.capture.routes import Interrupted
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.results.model import Finding, OpResult
from tests.capture.helpers import finish, is_isolated, start
from tests.processes import wait_until

CALL = CapturedCall(Key("t.py:1"), "gradcheck")
MISMATCH = Ending("mismatch", "Jacobian mismatch", "analytical: 3")
WRONG = OpResult("f", "wrong-gradient", "value", True, [Finding("wrong-gradient", "value", True, "")])
HARMLESS = OpResult("f", "precision", "roundoff", False, [Finding("precision", "roundoff", False, "")])


@dataclass
class Late:
    """A route that gives its verdict, and has time for only so many of the user's own checks."""

    result: OpResult
    own_checks: int = 0
    interrupted: bool = False

    def examine(self, plan, on_verdict):
        on_verdict(self.result)
        if self.interrupted:
            raise Interrupted(self.result)
        return self.result

    def own_check(self, plan, settings=None):
        self.own_checks -= 1
        if self.own_checks < 0:
            raise OutOfTime
        return MISMATCH


def judged(route, pickled=None, extras=(), budget=None):
    call, early = replace(CALL, extras=extras), []
    plan = replace(plan_for(call, "f"), budget=budget)
    result = judge(plan, call, MISMATCH, route, pickled, on_verdict=early.append)
    return result, [each.verdict for each in early]


@pytest.mark.parametrize("extras", [(), ("fast_mode",)])
def test_a_harmless_verdict_needs_no_fix(extras):
    result, early = judged(Late(HARMLESS), extras=extras)
    assert result.verdict == "precision" and early == ["precision"]


def test_options_that_were_not_tried_in_time_excuse_nothing():
    result, early = judged(Late(HARMLESS), extras=("check_batched_grad",), budget=100)
    assert result.verdict == "inconclusive" and "budget above 100 s" in result.fix.advice and not early


def test_a_copy_that_was_not_compared_in_time_excuses_nothing():
    assert judged(None, Late(HARMLESS, own_checks=1), budget=100)[0].verdict == "precision"
    result, early = judged(None, Late(HARMLESS), budget=100)
    assert result.verdict == "inconclusive" and not early
    assert {trial.outcome for trial in result.trials} == {"not-run"}
    result, early = judged(None, Late(WRONG))
    assert result.defect and "no time to compare" in result.notes[-1]


def test_an_interrupt_carries_only_a_verdict_that_counts():
    with pytest.raises(Interrupted) as compared:
        judged(None, Late(HARMLESS, own_checks=1, interrupted=True))
    with pytest.raises(Interrupted) as uncompared:
        judged(None, Late(HARMLESS, interrupted=True))
    assert compared.value.result.verdict == "precision" and uncompared.value.result is None


@pytest.mark.parametrize("bad", [0, -1, True, "5", float("nan"), float("inf")])
def test_diagnose_refuses_a_bad_budget(bad):
    with pytest.raises(ValueError, match="budget: give a positive number"):
        diagnose(torch.sin, torch.ones(1, requires_grad=True), budget=bad)


def test_assert_gradients_fails_when_the_budget_runs_out():
    with pytest.raises(AssertionError, match=r"(?s)inconclusive.*budget of 0.2 s"):
        assert_gradients(lambda x: time.sleep(600), torch.ones(1, requires_grad=True), budget=0.2)


def test_in_the_callers_process_no_call_starts_after_the_budget(monkeypatch):
    lock, calls, clock = threading.Lock(), [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 2000 * (len(calls) >= 10))

    def unpicklable(x):
        with lock:
            calls.append(None)
        return x.sin()

    result = diagnose(unpicklable, torch.ones(3, dtype=torch.float64, requires_grad=True), budget=1000)
    assert result.verdict == "inconclusive" and not is_isolated(result)
    cut = [each.what for each in result.unchecked if each.status == "cut"]
    assert len(calls) == 10 and cut == ["repeatability", "contract", "gradient"]


def test_an_interrupted_watch_keeps_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADCHECK_DOCTOR_CACHE", str(tmp_path / "cache"))  # where a worker may write
    (tmp_path / "check.py").write_text(
        "import time, torch\n"
        "def op(x):\n"
        "    if torch.initial_seed() >= 3 and x.dtype == torch.float64 and open('cache/fixing', 'w'):\n"
        "        time.sleep(600)  # only the fix gets this far\n"
        "    return x.sin()\n"
        "torch.autograd.gradcheck(op, torch.linspace(0.1, 1, 4, requires_grad=True))\n"
    )
    process = start(tmp_path, "gradcheck-doctor", "watch", "--budget=500", "--json=out.json", "check.py")
    wait_until((tmp_path / "cache/fixing").exists)
    process.send_signal(signal.SIGINT)
    done = finish(process)
    [op] = json.loads((tmp_path / "out.json").read_text())["ops"]
    assert done.returncode == 130 and (op["verdict"], op["fix"]["tried"]) == ("precision", 0)
    assert {"what": "the fix", "why": "the run was interrupted", "status": "curtailed"} in op["unchecked"]
    assert "--budget 500" in op["reproduce"]
    assert re.search(r"check.py:6: precision/roundoff \(.* s\), running the fix", done.stderr)


def test_pytest_points_at_the_test_and_not_at_its_helper(tmp_path):
    (tmp_path / "base.py").write_text(
        "import torch\n"
        "class Base:\n"
        "    def gradcheck(self, op):\n"
        "        assert torch.autograd.gradcheck(op, torch.ones(2).double().requires_grad_())\n"
    )
    (tmp_path / "test_ops.py").write_text(
        "import threading\n"
        "from base import Base\n"
        "class TestOps(Base):\n"
        "    def test_unpicklable(self):\n"
        "        lock = threading.Lock()\n"
        "        self.gradcheck(lambda x: lock and x * x.detach())\n"
    )
    done = finish(start(tmp_path, "pytest", "-v", "--gradcheck-doctor-budget=500"))
    assert re.search(r"::test_unpicklable  test_ops.py:6: wrong-gradient/value \([\d.]+ s\)\n", done.stdout)
    assert "The check itself is at base.py:4." in done.stdout
    assert "pytest --gradcheck-doctor --gradcheck-doctor-budget 500 test_ops.py::" in done.stdout
