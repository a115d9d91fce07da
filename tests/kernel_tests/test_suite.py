"""Unchanged kernel tests, under the plugin and under watch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).with_name("suite.py")
# As kernel libraries set themselves up.
CONFTEST = """
import pytest, torch
from unittest import mock
torch.use_deterministic_algorithms(True)

@pytest.fixture(autouse=True)
def poisoned():
    empty = torch.empty
    with mock.patch("torch.empty", lambda *a, **k: empty(*a, **k).fill_(7)):
        print("set up", file=open("fixtures", "a"))
        yield
        print("torn down", file=open("fixtures", "a"))
"""


def run(folder, module, *words):
    shutil.copy(SUITE, folder)
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GITHUB_"))}
    command = [sys.executable, "-m", module, *words]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    done.ops = json.loads((folder / "report.json").read_text())["ops"]
    done.by_test = {(op["test"] or "").rpartition("::test_")[2]: op for op in done.ops}
    return done


def run_pytest(folder, *words):
    flags = ["-p", "no:hypothesispytest", "--gradcheck-doctor-json=report.json", "-rA", "--tb=short"]
    return run(folder, "pytest", *flags, "suite.py", *words)


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "conftest.py").write_text(CONFTEST)
    return run_pytest(folder, "--gradcheck-doctor-all")


def first_of(op):
    found = op["findings"][0]
    return f"{found['verdict']}/{found['cause']}", found["input"]


def test_right_kernels_pass(judged):
    passing = {name: op for name, op in judged.by_test.items() if name.startswith("passes")}
    assert [op["verdict"] for op in passing.values()] == ["pass"] * 8, judged.stdout
    unpaired = {name for name, op in passing.items() if "reference" not in op["checked"]}
    assert unpaired == {"passes_and_says_that_they_differ", "passes_with_one_side"}
    assert all({"memory", "repeatability", "contract"} <= set(op["checked"]) for op in passing.values())
    assert (
        sum("once for this kernel" not in str(op["notes"]) for op in passing.values()) == 3
    )  # by its arguments
    assert "Gate: pass in 9 tests" in judged.stdout
    assert judged.stdout.count("PASSED suite.py::test_") == 11


@pytest.mark.parametrize(
    ("test", "expected", "words"),
    [
        ("hides_with_one_side", ("wrong-gradient/value", "w"), ""),
        ("hides_under_a_loose_tolerance", ("wrong-gradient/value", "w"), "2% too large"),
        ("hides_in_a_compiled_pair_of_modules", ("wrong-gradient/value", "second"), ""),
        ("hides_behind_a_sum", ("wrong-gradient/value", "x"), "random grad_output"),
        ("hides_in_a_gradient_that_it_does_not_ask_for", ("wrong-gradient/value", "w"), "is zero"),
        ("fails_of_a_factor", ("wrong-gradient/value", "w"), "2% too large"),
        ("fails_in_a_class", ("wrong-gradient/value", "w"), "2% too large"),
        ("fails_before_any_backward", ("wrong-output/value", None), "last 3 columns"),
        ("fails_of_a_race", ("nondeterminism/state", None), "of 20 runs"),
        ("fails_of_an_overwritten_cotangent", ("wrong-gradient/contract", None), "overwrites-cotangent"),
        ("fails_of_an_error_in_backward", ("wrong-gradient/contract", None), "bad launch"),
        ("fails_of_rounding", ("precision/roundoff", "x"), "rtol=1e-4, atol=1e-4"),
        ("fails_of_rounding_in_a_helper", ("precision/roundoff", "w"), "assert_close(w.grad"),
        ("fails_of_something_else", ("inconclusive/None", None), "not about this kernel's"),
        ("fails_of_its_own_factor", ("inconclusive/None", None), "explains why the test failed"),
    ],
)
def test_each_failure_gets_its_cause(judged, test, expected, words):
    op = judged.by_test[test]
    assert first_of(op) == expected and words in str(op), op
    assert f"{test} - " in judged.stdout or f"{test}\n" in judged.stdout
    assert f"PASSED suite.py::test_{test}\n" not in judged.stdout


def test_a_seed_from_pythons_generator_is_replayed(judged):
    verdicts = [judged.by_test[f"draws_its_seed[{factor}]"]["verdict"] for factor in (1.0, 1.05)]
    assert verdicts == ["pass", "wrong-gradient"]


def test_sides_with_other_inputs_convict_nothing(judged):
    op = judged.by_test["gives_each_side_a_bias_of_its_own"]
    assert op["defect"] is not True and "given different tensors" in str(op["notes"])


def test_a_subtests_fault_is_reported_once(judged):
    verdicts = [op["verdict"] for op in judged.ops if op["test"].endswith("subtest")]
    assert sorted(verdicts) == ["pass", "wrong-gradient"]


def test_the_tolerances_to_paste_have_run(judged):
    fix = judged.by_test["fails_of_rounding"]["fix"]
    assert fix["passed"] == fix["tried"] >= 3 and len(fix["tolerances"]) == 3


def test_a_test_with_no_kernel_is_accounted_for(judged):
    assert "Not judged, 1 test: no custom op or compiled function took part" in judged.stdout


def test_a_baseline_knows_kernels_under_xdist(judged, tmp_path):
    (tmp_path / "known.json").write_text(
        json.dumps({"schema": 1, "exit_code": 1, "environment": {}, "ops": judged.ops})
    )
    selection = "loose_tolerance or fails_of_a_factor"
    done = run_pytest(tmp_path, "-n1", "--gradcheck-doctor-baseline=known.json", "-k", selection)
    assert done.returncode == 0 and "1 passed, 1 xfailed" in done.stdout, done.stdout
    assert "Gate: pass, allowing wrong-gradient/value in 2 tests" in done.stdout


def test_strength_is_what_the_tests_own_assertions_miss(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    done = run_pytest(tmp_path, "--gradcheck-doctor-strength", "-k", "passes and (dtype0 or by_sum)")
    assert done.returncode == 0 and "2 passed" in done.stdout
    assert [op["test_misses"] for op in done.ops] == [{"x": 0.1, "w": 0.1}, {"x": 0.0, "w": 1.0}]
    assert "It passes with the gradient of x 10% off and w 10% off." in done.stdout
    steps = (tmp_path / "fixtures").read_text().splitlines()
    assert len(steps) > 4 and steps == ["set up", "torn down"] * (len(steps) // 2)


def test_watch_explains_a_script_that_fails_of_rounding(tmp_path):
    done = run(tmp_path, "gradcheck_cli", "watch", "--json=report.json", "suite.py")
    assert first_of(done.ops[0]) == ("precision/roundoff", "x") and "memory" in done.ops[0]["checked"]
