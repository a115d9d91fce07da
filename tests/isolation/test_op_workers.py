"""Which requests get a new worker, and which one that has waited."""

import math
import os
from contextlib import ExitStack, closing
from functools import partial

import pytest
import yaml

from gradcheck_cli.checks.derivative.data import FindWiderForward
from gradcheck_cli.checks.memory.data import MemoryReport, SweepMemory
from gradcheck_cli.checks.repeatability.data import Trace
from gradcheck_cli.checks.stock.data import TryCudaGraph
from gradcheck_cli.checks.survey.check import TakeSurvey
from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.isolation.gpu_workers import GpuWorkers, WarmPool
from gradcheck_cli.isolation.messages import Assignment, Failure, Point
from gradcheck_cli.isolation.op_workers import OpWorkers, Share
from gradcheck_cli.spec import Overrides, load_specs
from tests.processes import wait_until

POINT = Point(1, "float32", 0)
TRACE = Trace(POINT, "AB")
COUNTS = "calls = []\ndef first(x): return calls.append(1) or True"


@pytest.fixture(scope="module")
def fork_server():
    with closing(ForkServer()) as fork_server:
        yield fork_server


@pytest.fixture
def forked(fork_server, monkeypatch):
    workers, fork = [], fork_server.fork
    monkeypatch.setattr(fork_server, "fork", lambda op: workers.append(fork(op)) or workers[-1])
    return workers


@pytest.fixture
def workers_for(fork_server, tmp_path):
    def make(most_waiting, preamble="", spare_cores=None):
        """With `spare_cores`, they are those of an op on a GPU."""
        (tmp_path / "op.py").write_text(
            f"import os\nfirst = id\n{preamble}\ndef op(x): return first(x) and x.sin()\n"
        )
        op = {"name": "op", "target": "op.py:op", "inputs": [{"shape": [2]}]}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op]}))
        (plan,) = load_specs([tmp_path / "spec.yaml"], Overrides())
        kind = OpWorkers if spare_cores is None else partial(GpuWorkers, WarmPool())
        share = Share(most_waiting=most_waiting, spare_cores=spare_cores or 0)
        workers = kind(fork_server, Assignment(plan.source, "cpu"), 60, math.inf, share)
        return groups.enter_context(closing(workers))

    with ExitStack() as groups:
        yield make


def is_alive(worker):
    try:
        os.kill(worker.pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize(
    ("most_waiting", "requests", "started"),
    [
        (2, [TRACE, TRACE, SweepMemory(POINT)], 3),
        (2, [TRACE, FindWiderForward(POINT)], 1),
        (2, [SweepMemory(POINT), FindWiderForward(POINT), FindWiderForward(POINT)], 2),
        (2, [TRACE, TryCudaGraph(POINT), FindWiderForward(POINT)], 2),
        (0, [TRACE, FindWiderForward(POINT)], 2),
    ],
    ids=["first calls", "reuse", "after a risky call", "after no CUDA graph", "no room"],
)
def test_a_worker_serves_again_only_where_that_is_safe(workers_for, forked, most_waiting, requests, started):
    workers = workers_for(most_waiting)
    assert not any(isinstance(workers.ask(request, fresh=True), Failure) for request in requests)
    assert len(forked) == started


@pytest.mark.parametrize("sweep", [MemoryReport(["a finding"]), MemoryReport(keeps_tensors=True), None])
def test_a_worker_with_damaged_or_guarded_tensors_is_not_kept(sweep):
    assert not SweepMemory(POINT).leaves_worker_fit(sweep)


def test_workers_started_together_finish_their_imports_even_if_unused(workers_for, forked, tmp_path):
    # A file that stays open keeps the import from being shared.
    workers = workers_for(
        1, f"held = open({str(tmp_path)!r} + f'/loaded-{{os.getpid()}}', 'w')\n{COUNTS}", spare_cores=0
    )
    assert not isinstance(workers.ask(TRACE, fresh=True), Failure)
    workers.close()
    wait_until(lambda: not any(map(is_alive, forked)))
    assert len(forked) == 3
    assert {path.name for path in tmp_path.glob("loaded-*")} == {f"loaded-{each.pid}" for each in forked}


@pytest.mark.parametrize(
    ("most_waiting", "spare_cores", "together"), [(0, 0, 1), (0, 1, 2), (1, 0, 2), (0, 9, 3)]
)
def test_spare_cores_import_ahead_where_the_gpu_has_no_room(
    workers_for, forked, most_waiting, spare_cores, together
):
    workers = workers_for(most_waiting, spare_cores=spare_cores)
    for _ in range(together):
        assert not isinstance(workers.ask(TRACE, fresh=True), Failure)
        assert len(forked) == 1 + together


def test_what_an_op_imports_as_it_runs_is_imported_ahead(workers_for, forked, tmp_path):
    (tmp_path / "late.py").write_text("import os\nopen(f'{__file__}-{os.getpid()}', 'w').close()")
    workers = workers_for(0, "first = lambda x: __import__('late')", spare_cores=3)
    workers.ask(TakeSurvey(POINT))
    workers.ask(TRACE, fresh=True)
    workers.close()
    assert len(list(tmp_path.glob("late.py-*"))) == len(forked) == 5
