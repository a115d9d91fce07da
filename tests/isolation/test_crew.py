"""Which requests get a new worker, and which one that has waited."""

import os
from contextlib import ExitStack, closing

import pytest
import yaml

from gradcheck_cli.checks.derivative.data import FindWiderForward
from gradcheck_cli.checks.memory.data import Damage, Sweep, SweepMemory
from gradcheck_cli.checks.repeatability.data import Trace
from gradcheck_cli.checks.stock.data import TryCudaGraph
from gradcheck_cli.checks.survey.data import TakeSurvey
from gradcheck_cli.isolation.crew import Crew
from gradcheck_cli.isolation.messages import Assignment, Failure, Point
from gradcheck_cli.isolation.nursery import Nursery
from gradcheck_cli.spec import Overrides, load_specs
from tests.processes import wait_until

POINT = Point(1, "float32", 0)
TRACE = Trace(POINT, "AB")


@pytest.fixture(scope="module")
def nursery():
    with closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def forked(nursery, monkeypatch):
    workers, fork = [], nursery.fork
    monkeypatch.setattr(nursery, "fork", lambda op: workers.append(fork(op)) or workers[-1])
    return workers


@pytest.fixture
def crew_for(nursery, tmp_path):
    def make(most_waiting, preamble="", spare_cores=0):
        (tmp_path / "op.py").write_text(f"import os\n{preamble}\ndef op(x): return x.sin()\n")
        op = {"name": "op", "target": "op.py:op", "inputs": [{"shape": [2]}]}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op]}))
        (plan,) = load_specs([tmp_path / "spec.yaml"], Overrides())
        crew = Crew(
            nursery, Assignment(plan.source, "cpu"), 60, most_waiting=most_waiting, spare_cores=spare_cores
        )
        return crews.enter_context(closing(crew))

    with ExitStack() as crews:
        yield make


def is_alive(worker):
    try:
        os.kill(worker.pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize(
    ("most_waiting", "requests", "workers"),
    [
        (2, [TRACE, TRACE, SweepMemory(POINT)], 3),
        (2, [TRACE, FindWiderForward(POINT)], 1),
        (2, [SweepMemory(POINT), FindWiderForward(POINT), FindWiderForward(POINT)], 2),
        (2, [TRACE, TryCudaGraph(POINT), FindWiderForward(POINT)], 2),
        (0, [TRACE, FindWiderForward(POINT)], 2),
    ],
    ids=["first calls", "reuse", "after a risky call", "after no CUDA graph", "no room"],
)
def test_a_worker_serves_again_only_where_that_is_safe(crew_for, forked, most_waiting, requests, workers):
    crew = crew_for(most_waiting)
    assert not any(isinstance(crew.ask(request, fresh=True), Failure) for request in requests)
    assert len(forked) == workers


@pytest.mark.parametrize("sweep", [Sweep(symptom=Damage), Sweep(keeps_tensors=True)])
def test_a_worker_with_damaged_or_guarded_tensors_is_not_kept(sweep):
    assert not SweepMemory(POINT).leaves_worker_fit(sweep)


def test_workers_hired_ahead_serve_even_with_no_gpu_and_finish_their_imports(crew_for, forked, tmp_path):
    # A file that stays open keeps the import from being shared.
    crew = crew_for(2, f"held = open({str(tmp_path)!r} + f'/loaded-{{os.getpid()}}', 'w')")
    crew.hire_ahead(3)
    assert not isinstance(crew.ask(TRACE, fresh=True), Failure)
    crew.close()
    wait_until(lambda: not any(map(is_alive, forked)))
    assert len(forked) == 2
    assert {path.name for path in tmp_path.glob("loaded-*")} == {f"loaded-{each.pid}" for each in forked}


@pytest.mark.parametrize(
    ("most_waiting", "spare_cores", "ahead"), [(0, 0, 0), (0, 2, 2), (1, 2, 2), (0, 9, 3)]
)
def test_spare_cores_import_ahead_where_the_gpu_has_no_room(
    crew_for, forked, most_waiting, spare_cores, ahead
):
    crew = crew_for(most_waiting, spare_cores=spare_cores)
    crew.hire_ahead(3)
    crew.hire_ahead(2)
    assert len(forked) == ahead
    assert not any(isinstance(crew.ask(TRACE, fresh=True), Failure) for _ in range(2))
    crew.close()
    wait_until(lambda: not any(map(is_alive, forked)))
    assert len(forked) == max(ahead, 2)


def test_an_environment_without_the_nurserys_defaults_configures_nothing(crew_for):
    assert not crew_for(0, "del os.environ['CUDA_MODULE_LOADING']").ask(TakeSurvey(POINT)).configures_driver


@pytest.mark.parametrize(("name", "configures"), [("CUDA_LAUNCH_BLOCKING", True), ("OP_DEBUG", False)])
def test_an_op_that_configures_the_driver_is_noticed(crew_for, name, configures):
    crew = crew_for(0, f"os.environ[{name!r}] = os.environ.get({name!r}, '') + '1'")
    assert crew.ask(TakeSurvey(POINT)).configures_driver == configures
