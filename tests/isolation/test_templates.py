"""An op's imports are made once where forking after them is safe, and in each worker where it is not."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing

import psutil
import pytest
import yaml

from gradcheck_cli.checks.facts import Survey
from gradcheck_cli.checks.survey.check import TakeSurvey
from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.isolation.messages import Assignment, Failure, Point
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.session import Session
from gradcheck_cli.spec import Overrides, load_specs
from tests.processes import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell that a fork is safe")

SURVEY = TakeSurvey(Point(1, "float64", 0))
NOTES = """
import os, torch
def note(kind, value=""):
    folder = os.path.join(os.path.dirname(__file__), "__pycache__")  # which any import may write in
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, kind), "a") as file:
        print(value, file=file)
note("imports", os.getpid())
"""
SINE = "def op(x): return x.sin()\n"


@pytest.fixture(scope="module")
def fork_server():
    with closing(ForkServer()) as fork_server:
        yield fork_server


@pytest.fixture
def plans(tmp_path):
    def make(source, *targets):
        (tmp_path / "op.py").write_text(NOTES + source)
        ops = [
            {"name": f"op{index}", "target": target, "inputs": [{"shape": [3]}]}
            for index, target in enumerate(targets or ["op.py:op"])
        ]
        spec = {"defaults": {"device": "cpu", "repeats": 2}, "ops": ops}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
        return load_specs([tmp_path / "spec.yaml"], Overrides())

    return make


@pytest.fixture
def surveys(fork_server):
    """Surveys an op in three workers, one after another."""

    def take(plan):
        workers = groups.enter_context(closing(OpWorkers(fork_server, Assignment(plan.source, "cpu"), 60)))
        return [workers.ask(SURVEY, fresh=True) for _ in range(3)]

    with ExitStack() as groups:
        yield take


@pytest.fixture
def noted(tmp_path):
    return lambda kind: (tmp_path / "__pycache__" / kind).read_text().splitlines()


def all_ran(replies):
    return all(isinstance(reply, Survey) for reply in replies)


def test_a_file_is_imported_once_for_all_its_ops(fork_server, plans, noted):
    run = Session(jobs=1, fork_server=fork_server).run(plans(SINE + "other = op", "op.py:op", "op.py:other"))
    assert [op.verdict for op in run.ops] == ["pass", "pass"]
    assert len(noted("imports")) == 1


def test_no_worker_inherits_a_call(plans, surveys, noted):
    source = "calls = []\ndef op(x):\n    note('calls', len(calls))\n    calls.append(1)\n    return x.sin()"
    for plan in plans(source, "op.py:op", "op.py:op"):
        assert all_ran(surveys(plan))
    assert noted("calls") == ["0"] * 6


def test_an_op_sees_nothing_of_another_files_imports(plans, surveys, tmp_path):
    (tmp_path / "other.py").write_text(
        "import os, sys\ndef op(x):\n    assert 'OP_MODE' not in os.environ and 'op' not in sys.modules\n"
        "    return x.sin()"
    )
    for plan in plans("os.environ['OP_MODE'] = '1'\n" + SINE, "op.py:op", "other.py:op"):
        assert all_ran(surveys(plan))


def test_what_an_import_sets_holds_in_every_worker(plans, surveys, noted):
    source = (
        "os.environ['CUDA_OP'] = os.environ.get('CUDA_OP', '') + '1'\n"
        "def op(x):\n    note('values', os.environ['CUDA_OP'])\n    return x.sin()"
    )
    assert all_ran(surveys(*plans(source)))
    assert noted("values") == ["1"] * 3


@pytest.mark.parametrize(
    "preamble",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "torch.set_num_threads(2); torch.ones(2**20).sin()",
        "held = open(__file__)",
        "import mmap; held = mmap.mmap(-1, 8)",
    ],
    ids=["thread", "native threads", "open file", "shared memory"],
)
def test_an_import_that_is_unsafe_to_fork_is_made_in_each_worker(plans, surveys, noted, preamble):
    assert all_ran(surveys(*plans(f"{preamble}\n{SINE}")))
    assert len(set(noted("imports"))) == 3


@pytest.mark.gpu
def test_an_import_that_starts_cuda_is_made_in_each_worker(plans, surveys, noted):
    assert all_ran(surveys(*plans("torch.cuda.is_available()\ndef op(x): return x.cuda().sin().cpu()")))
    assert len(noted("imports")) == 3


@pytest.mark.parametrize(
    ("line", "kind"), [("raise ValueError", "exception"), ("os.abort()", "signal"), ("os._exit(3)", "exit")]
)
def test_a_failing_import_is_reported_with_what_it_printed(plans, surveys, line, kind):
    for reply in surveys(*plans(f"print('about to', flush=True)\n{line}\n{SINE}")):
        assert isinstance(reply, Failure)
        assert (reply.kind, reply.stage, "about to" in reply.output) == (kind, "load", True)


def test_a_later_workers_crash_has_its_line(plans, surveys):
    assert all("op.py:" in reply.location for reply in surveys(*plans("def op(x): os.abort()")))


def test_a_generator_made_by_the_import_can_still_be_pinned(fork_server, plans):
    source = "import random\nown = random.Random()\ndef op(x): return x.sin() * own.random()"
    run = Session(jobs=1, fork_server=fork_server).run(plans(source, "op.py:op", "op.py:op"))
    assert [(op.cause, op.defect) for op in run.ops] == [("randomness", False)] * 2


def test_a_template_that_is_killed_is_replaced(plans, surveys, noted):
    (plan,) = plans(SINE)
    before = set(psutil.Process().children(recursive=True))
    surveys(plan)
    workers = lambda: set(psutil.Process().children(recursive=True)) - before  # noqa: E731
    wait_until(lambda: len(workers()) == 1)
    (template,) = workers()
    template.kill()
    wait_until(lambda: not template.is_running())
    assert all_ran(surveys(plan))
    assert len(noted("imports")) == 2


def test_no_template_outlives_its_session(plans):
    before = set(psutil.Process().children(recursive=True))
    with Session(jobs=1) as session:
        session.run(plans(SINE))
        started = set(psutil.Process().children(recursive=True)) - before
    assert len(started) >= 2
    wait_until(lambda: not any(map(_lives, started)))


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


TESTS = """
import torch, library
def check(function):
    assert torch.autograd.gradcheck(function, torch.ones(2, dtype=torch.float64, requires_grad=True))
def test_by_name():
    check(library.op)
def test_by_value():
    check(lambda x: library.op(x) * 2)
def test_in_another_environment(monkeypatch):
    monkeypatch.setenv("OP_MODE", "1")
    check(lambda x: library.op(x) * 3)
"""


def test_captured_calls_share_a_library_where_their_surroundings_agree(tmp_path, noted):
    (tmp_path / "library.py").write_text(NOTES + "def op(x): return x.sin()")
    (tmp_path / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "--gradcheck-doctor-all", "-q"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["GRADCHECK_DOCTOR_CACHE"] = str(tmp_path / "__pycache__")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.count(": pass") == 3, done.stdout
    assert len(noted("imports")) == 3  # by pytest itself, and once for each environment
