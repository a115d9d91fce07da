"""The plugin's own rules, in this process, with a stand-in for the diagnosis."""

import json
import signal
import sys
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from gradcheck_cli.capture import diagnoses
from gradcheck_cli.capture.plugin import plugin, time_limit
from gradcheck_cli.plans.options import IN_PLACE, MODES
from tests.report.samples import result

HEAD = """
import pytest, torch
from torch.autograd import gradcheck

def point(dtype=torch.float32):
    return torch.linspace(0.3, 1, 3, dtype=dtype, requires_grad=True)
"""


class Suite:
    """Runs a file of tests. `verdicts` gives that of each function, and `plans` gets what was diagnosed."""

    def __init__(self, capsys):
        self.verdicts, self.plans = {}, []
        self._capsys = capsys

    def judge(self, plan, call, ending, *routes, on_verdict):
        self.plans.append(plan)
        verdict = self.verdicts.get(call.function, "wrong-gradient/value" if ending.failed else "pass")
        return replace(result(verdict, plan.name), declared_at=plan.declared_at)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.failed:
            self.outcomes[report.nodeid.rpartition("::test_")[2]] = report.outcome

    def run(self, source, *flags):
        Path("test_inner.py").write_text(HEAD + source)
        sys.modules.pop("test_inner", None)
        self.outcomes, self.plans = {}, []
        flags = ["-p", "gradcheck_cli.pytest_plugin", "--strict-markers", "--assert=plain", *flags]
        self.code = pytest.main(["-p", "no:faulthandler", *flags, "test_inner.py"], plugins=[self])
        self.output = "".join(self._capsys.readouterr())
        return self.outcomes


@pytest.fixture
def suite(tmp_path, monkeypatch, capsys, own_imports):
    suite = Suite(capsys)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(diagnoses, "judge", suite.judge)
    monkeypatch.setattr(diagnoses, "Session", mock.Mock())
    monkeypatch.setattr(diagnoses, "ForkServer", mock.Mock())
    monkeypatch.setattr(plugin, "CrashWatcher", mock.Mock())
    return suite


MARKED = """
pytestmark = pytest.mark.gradcheck_doctor(budget=9)
def test_plain(): gradcheck(torch.sin, point())

@pytest.mark.gradcheck_doctor(allow=[], modes="all", budget=5)
def test_own(): gradcheck(torch.sin, point())

@pytest.mark.gradcheck_doctor(skip=True)
def test_left_out(): gradcheck(torch.sin, point())

@pytest.mark.gradcheck_doctor(modes="vamp")
def test_bad_name(): pass

@pytest.mark.gradcheck_doctor("skip")
def test_bad_form(): pass
"""


def test_options_and_markers_reach_the_plan(suite):
    flags = "--gradcheck-doctor-allow in-place --gradcheck-doctor-modes=vmap --gradcheck-doctor-explore"
    outcomes = suite.run(MARKED, *flags.split())
    assert [(plan.allow, plan.modes, plan.explore, plan.budget) for plan in suite.plans] == [
        (IN_PLACE, ("vmap",), True, 9),
        ((), MODES, True, 5),
    ]
    assert "--gradcheck-doctor-modes all" in suite.plans[1].reproduce
    assert list(outcomes.values()) == ["failed"] * 5
    assert "did you mean 'vmap'" in suite.output and "and skip, not 'skip'" in suite.output


def test_a_marker_alone_turns_nothing_on(suite):
    assert suite.run(MARKED)["bad_name"] == "passed" and not suite.plans


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("allow=inplace", "allow: unknown rule 'inplace'"),
        ("budget=0", "budget: give a positive number of seconds"),
        ("budget=soon", "not 'soon'"),
        ("max-error=-1", "max-error: give a relative error"),
        ("baseline=absent.json", "absent.json: No such file"),
        ("json=absent/report.json", "json: cannot write"),
    ],
)
def test_a_bad_option_is_refused(suite, flag, said):
    suite.run(MARKED, f"--gradcheck-doctor-{flag}")
    assert suite.code == pytest.ExitCode.USAGE_ERROR and said in suite.output


OLD = """
def test_failing(): gradcheck(torch.sin, point())
def test_hidden(): gradcheck(torch.exp, point(torch.float64))
def test_meant():
    with pytest.raises(RuntimeError): gradcheck(torch.sin, point())
"""


def test_a_baseline_fails_only_what_is_new(suite):
    suite.verdicts = {"exp": "memory/out-of-bounds"}
    first = suite.run(OLD, "--gradcheck-doctor-all", "--gradcheck-doctor-json=first.json")
    assert first == {"failing": "failed", "hidden": "failed", "meant": "passed"}

    suite.run("\n\n" + OLD, "--gradcheck-doctor-baseline=first.json", "--gradcheck-doctor-json=next.json")
    assert suite.code == 0 and "pass, allowing memory/out-of-bounds" in suite.output
    suite.run(OLD, "--gradcheck-doctor-baseline=next.json")
    assert suite.code == 0 and "In the baseline" not in suite.output

    suite.verdicts = {}
    second_check = OLD.replace("point())\n", "point()); gradcheck(torch.cos, point())\n", 1)
    outcomes = suite.run(
        second_check, "--gradcheck-doctor-baseline=next.json", "--gradcheck-doctor-json=last.json"
    )
    assert outcomes == {"failing": "failed", "hidden": "passed", "meant": "passed"}
    [gone] = json.loads(Path("last.json").read_text())["baseline"]["no_longer_found"]
    assert "test_hidden" in gone["op"] and "no longer found" in suite.output

    suite.verdicts = {"sin": "nondeterminism/race", "exp": "memory/uninitialized"}
    assert suite.run(OLD, "--gradcheck-doctor-baseline=next.json") == first


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_the_clock_of_pytest_timeout_stands_still_during_a_diagnosis(suite, monkeypatch, method):
    timeouts = pytest.importorskip("pytest_timeout")
    timers, armed, judge = [], [], suite.judge

    def is_armed():
        waiting = [thread for thread in threading.enumerate() if thread.name.startswith("pytest_timeout")]
        return bool(waiting or signal.getitimer(signal.ITIMER_REAL)[0])

    def slow_judge(*arguments, **more):
        armed.append(is_armed())
        clock.monotonic.return_value += 5000
        return judge(*arguments, **more)

    clock = mock.Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr(time_limit, "time", clock)
    monkeypatch.setattr(diagnoses, "judge", slow_judge)
    suite.pytest_timeout_set_timer = lambda settings: timers.append(settings.timeout)
    suite.pytest_runtest_teardown = lambda item: armed.append((item.name, is_armed()))
    suite.verdicts = {"sin": "precision/roundoff"}
    source = "def test_at_once(): gradcheck(torch.sin, point())\n"
    source += "def test_later(): gradcheck(torch.exp, point(torch.float64))\n"
    flags = ["--timeout=1000", f"--timeout-method={method}", "--gradcheck-doctor-allow-harmless"]
    suite.run(source, "-p", timeouts.__name__, *flags, "--gradcheck-doctor-all")
    assert suite.code == 0 and set(timers) == {1000} and not is_armed()
    assert armed == [False, ("test_at_once", True), False, ("test_later", True)]


SUBTEST = """
import unittest
class Case(unittest.TestCase):
    def test_it(self):
        passed = gradcheck(torch.sin, point(), raise_exception=False)
        with self.subTest():
            pass
        self.assertTrue(passed)
"""


def test_a_failed_check_before_a_passing_subtest_is_diagnosed(suite):
    suite.run(SUBTEST, "--gradcheck-doctor")
    assert len(suite.plans) == 1 and "wrong-gradient/value" in suite.output


KERNEL = """
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)

def test_kernel(): Twice.apply(point()).sum().backward()
"""


def test_without_all_a_passing_kernel_test_is_left_alone_and_the_summary_says_so(suite):
    assert suite.run(KERNEL, "--gradcheck-doctor") == {"kernel": "passed"}
    assert "Nothing was diagnosed.\nNot judged, 1 test: it passed, and only" in suite.output


def test_pytest_does_not_rewrite_our_asserts():
    assert "@pytest_ar" not in vars(plugin) and "@pytest_ar" in globals()
