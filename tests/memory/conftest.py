from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from gradcheck_cli.checks.base import Examination, Scope
from gradcheck_cli.checks.memory.check import locate
from gradcheck_cli.checks.memory.inquiry import check_memory
from gradcheck_cli.isolation.fork_server import ForkServer
from gradcheck_cli.isolation.messages import Assignment, Point
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.spec import Overrides, load_specs

OPS = Path(__file__).with_name("ops.py")


@pytest.fixture(scope="session")
def fork_server():
    fork_server = ForkServer()
    yield fork_server
    fork_server.close()


@pytest.fixture
def hire(fork_server):
    groups = []

    def hire(source, device="cpu", fork_server=fork_server):
        groups.append(OpWorkers(fork_server, Assignment(source, device), timeout=120))
        return groups[-1]

    yield hire
    for workers in groups:
        workers.close()


@pytest.fixture
def locate_in(hire):
    """Traces the finding that a search would make in a source."""

    def locate_in(source, device="cpu", **changes):
        workers, point = hire(source, device), Point(1, "float64", 0)
        (quick,) = check_memory(workers, point, name_tensor=False).findings
        exam = Examination(OpPlan("op", source), workers, device, "fast", Scope([0], ()), point)
        return locate(replace(quick, **changes), [exam])

    return locate_in


@pytest.fixture
def source_of(tmp_path):
    """The source of an op in ops.py, called on x and w of `size` elements."""

    def source_of(name, size=7, inputs=None, **kwargs):
        inputs = {"x": {"shape": [size]}, "w": {"shape": [size]}, **(inputs or {})}
        op = {"name": name, "target": f"{OPS}:{name}", "inputs": inputs, "kwargs": kwargs}
        spec = tmp_path / "spec.yaml"
        spec.write_text(yaml.safe_dump({"ops": [op]}, sort_keys=False))
        return load_specs([spec], Overrides())[0].source

    return source_of
