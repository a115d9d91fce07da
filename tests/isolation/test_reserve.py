"""Workers that start CUDA ahead of need."""

import os
from contextlib import closing

import pytest
import yaml

from gradcheck_cli.evidence.base import Assignment
from gradcheck_cli.evidence.survey import DescribeMachine, Machine
from gradcheck_cli.isolation.nursery import Nursery
from gradcheck_cli.isolation.process import WorkerProcess
from gradcheck_cli.isolation.reserve import Reserve
from gradcheck_cli.plan import Source
from gradcheck_cli.session import run_plans
from gradcheck_cli.spec import Overrides, load_specs
from tests.processes import wait_until


@pytest.fixture(scope="module")
def shared_nursery():
    with closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def nursery(shared_nursery, monkeypatch):
    """Lists the workers that it has forked."""
    fork, shared_nursery.forked = shared_nursery.fork, []

    def listed():
        shared_nursery.forked.append(worker := fork())
        return worker

    monkeypatch.setattr(shared_nursery, "fork", listed)
    return shared_nursery


def is_alive(worker):
    try:
        os.kill(worker.pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_waiting_worker_serves_whether_or_not_its_gpu_opened_and_the_rest_are_ended(nursery):
    with closing(Reserve(nursery, 2)) as reserve:
        nursery.end(reserve.take("cuda:0"))
        wait_until(lambda: len(nursery.forked) == 3)
        taken = reserve.take("cuda")
        assert taken is nursery.forked[1]
        with closing(WorkerProcess(nursery, taken, Assignment(Source(), "cpu"), 60)) as worker:
            assert isinstance(worker.ask(DescribeMachine()), Machine)
    assert len(nursery.forked) <= 4
    wait_until(lambda: not any(map(is_alive, nursery.forked)))


@pytest.mark.parametrize(("device", "most"), [("cpu", 2), ("cuda", 0)])
def test_none_waits_on_the_cpu_or_with_one_job(nursery, device, most):
    with closing(Reserve(nursery, most)) as reserve:
        for _ in range(3):
            nursery.end(reserve.take(device))
    assert len(nursery.forked) == 3


@pytest.mark.parametrize(
    ("preamble", "size", "takes"),
    [("", 2, True), ("os.environ['CUDA_LAUNCH_BLOCKING'] = '1'", 2, False), ("", 10_000, False)],
    ids=["ordinary", "configures the driver", "large"],
)
def test_only_an_op_that_cannot_tell_the_difference_takes_one(tmp_path, monkeypatch, preamble, size, takes):
    (tmp_path / "op.py").write_text(f"import os\n{preamble}\ndef op(x): return x.sin()\n")
    op = {"name": "op", "target": "op.py:op", "inputs": [{"shape": [size]}], "device": "cpu", "repeats": 1}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op]}))
    taken, take = [], Reserve.take
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    monkeypatch.setattr(Reserve, "take", lambda self, device: taken.append(device) or take(self, device))
    (result,) = run_plans(load_specs([tmp_path / "spec.yaml"], Overrides())).ops
    assert (result.verdict, bool(taken)) == ("pass", takes)
