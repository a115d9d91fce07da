import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradcheck_cli import session
from gradcheck_cli.report import files
from tests.report.samples import ENVIRONMENT, result, run_of

SPEC = "defaults: {device: cpu, repeats: 2}\nops:\n" + "".join(
    f"  - {{name: {name}, target: 'ops.py:{name}', inputs: {{x: {{shape: [3]}}}}}}\n"
    for name in ("right", "wrong")
)
OPS = """
def right(x):
    print("chatter")
    return x.sin()

def wrong(x):
    return x * x.detach()
"""
WITHOUT_TORCH = """
import sys
from gradcheck_cli.cli import main

try:
    main()
finally:
    assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def spec(plain_surroundings):
    Path("spec.yaml").write_text(SPEC)
    Path("ops.py").write_text(OPS)


@pytest.fixture
def calls(monkeypatch):
    """Stands in for the workers: every op passes, and what was asked is recorded."""

    def run_plans(plans, *, progress, **options):
        recorded.append((plans, options))
        return run_of(*(result(name=plan.name) for plan in plans))

    recorded = []
    monkeypatch.setattr(session, "run_plans", run_plans)
    return recorded


def test_a_real_run_keeps_stdout_for_the_json_and_torch_out_of_this_process():
    command = [sys.executable, "-c", WITHOUT_TORCH, "run", "spec.yaml", "--json", "-"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "AssertionError" not in done.stderr
    assert [op["verdict"] for op in json.loads(done.stdout)["ops"]] == ["pass", "wrong-gradient"]
    assert done.returncode == 1
    assert "wrong: wrong-gradient/value" in done.stderr


def test_flags_reach_the_plans_and_the_session(doctor, calls):
    flags = ["--only", "wrong", "--seed", 7, "--repeats", 3, "--jobs", 2, "--engine", "stock"]
    assert doctor("run", "spec.yaml", *flags).exit_code == 0
    [([plan], options)] = calls
    assert options.pop("fork_server") is None  # only the program itself starts one early
    assert (plan.name, list(plan.seeds), options) == ("wrong", [7, 8, 9], {"jobs": 2, "engine": "stock"})


def test_shards_cover_each_op_once_and_an_empty_one_passes(doctor, calls):
    codes = [
        doctor("run", "spec.yaml", "--shard", f"{at}/3", "--json", f"{at}.json").exit_code for at in (1, 2, 3)
    ]
    assert codes == [0, 0, 0]
    assert [[plan.name for plan in plans] for plans, _ in calls] == [["right"], ["wrong"], []]
    assert "2 ops: 2 pass." in doctor("report", "1.json", "2.json", "3.json").stdout


@pytest.mark.parametrize(
    "flags",
    [
        ["--shard", "0/2"],
        ["--shard", "3/2"],
        ["--shard", "half"],
        ["--jobs", "0"],
        ["--engine", "quick"],
        ["--device", "gpu0"],
        ["--only", "absent"],
        ["--fail-on", "bad"],
        ["--json", "absent/out.json"],
        ["--json", "spec.yaml"],
        ["absent.yaml"],
    ],
    ids=" ".join,
)
def test_a_bad_command_line_runs_nothing(doctor, calls, flags):
    outcome = doctor("run", "spec.yaml", *flags)
    assert (outcome.exit_code, outcome.stdout, calls) == (2, "", [])
    assert flags[0] in outcome.stderr


def test_a_bad_spec_gets_every_problem_with_its_line(doctor, calls):
    Path("spec.yaml").write_text(SPEC.replace("inputs", "inptus"))
    outcome = doctor("run", "spec.yaml")
    assert (outcome.exit_code, calls) == (2, [])
    assert "spec.yaml:3:" in outcome.stderr
    assert "spec.yaml:4:" in outcome.stderr


def test_demo_runs_a_bundled_spec_from_any_directory(doctor, calls):
    assert doctor("demo", "--only", "dcn-atomics").exit_code == 0
    assert [plan.name for plan in calls[0][0]] == ["dcn-atomics"]
    assert calls[0][0][0].reproduce == "gradcheck-doctor demo --only dcn-atomics"
    assert "Choose from demo, kernels" in doctor("demo", "absent").stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_repeated_signals_lose_no_finished_op(doctor, monkeypatch, number):
    def run_plans(plans, *, progress, **options):
        progress.finished(result(name="right", device="cpu"))
        signal.raise_signal(number)

    def write_under_fire(path, text, write=files.write_atomically):
        signal.raise_signal(number)
        write(path, text)

    monkeypatch.setattr(session, "run_plans", run_plans)
    monkeypatch.setattr(files, "write_atomically", write_under_fire)
    handler = signal.getsignal(number)
    outcome = doctor("run", "spec.yaml", "--json", "out.json")
    saved = json.loads(Path("out.json").read_bytes())
    assert outcome.exit_code == saved["exit_code"] == 130
    assert [op["name"] for op in saved["ops"]] == ["right"]
    assert saved["environment"].keys() == ENVIRONMENT.keys()
    assert "unknown" not in saved["environment"].values()
    assert "interrupted" in outcome.stdout
    assert signal.getsignal(number) is handler
