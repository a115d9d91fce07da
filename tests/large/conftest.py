from pathlib import Path

import pytest
import torch
import yaml

from gradcheck_cli.checks.large import check
from gradcheck_cli.checks.large.data import SizeLimits
from gradcheck_cli.checks.large.probes import room
from gradcheck_cli.spec import Overrides, load_specs
from tests.large.ops import GRID_LIMIT, OFFSET_LIMIT

OPS = Path(__file__).with_name("ops.py")


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, request):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(check, "LIMITS", SizeLimits(OFFSET_LIMIT, GRID_LIMIT))
        monkeypatch.setattr(room, "_POLL_SECONDS", 0.01)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(target=None, fault=None, inputs=None, ops=OPS, **keys):
        op = {"name": "op", "device": "cpu", "repeats": 1}
        if "factory" in keys:
            op["target"] = f"{ops}:{target}"
        elif target:
            inputs = inputs or {"x": {"shape": [4, 32]}, "w": {"shape": [32]}}
            op |= {"target": f"{ops}:{target}", "inputs": inputs | {"fault": {"literal": fault}}}
        elif fault:
            op["fault"] = fault
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op | keys]}, sort_keys=False))
        return load_specs([tmp_path / "spec.yaml"], Overrides())[0]

    return plan_of
