from pathlib import Path

import pytest
import torch
import yaml

from gradcheck_cli.checks.base import Examination, Outcome, Scope
from gradcheck_cli.checks.facts import Arithmetic, Confirmed, WiderForward
from gradcheck_cli.checks.modes.check import MODE_CHECKS
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.spec import Overrides, load_specs
from tests.in_process import ThisProcess

OPS = Path(__file__).with_name("ops.py")
MATRIX_OPS = ("project", "under_own_autocast", "cancelling")


class CompilingThrough(ThisProcess):
    def __init__(self, plan, stages):
        super().__init__(plan)
        self.stages = stages

    def ask(self, request, *, fresh=False):
        if request.mode == "compile":
            request.options["stages"] = self.stages
        return super().ask(request)


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(name, fault, x=None, **keys):
        w = {"shape": [4, 5] if name in MATRIX_OPS else [4]}
        inputs = {"x": x or {"shape": [3, 4]}, "w": w, "fault": fault}
        op = {"name": name, "target": f"{OPS}:{name}", "inputs": inputs, "device": "cpu", "repeats": 1}
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"ops": [op | keys]}, sort_keys=False))
        return load_specs([tmp_path / "spec.yaml"], Overrides())[0]

    return plan_of


@pytest.fixture
def try_mode(plan_of):
    """Runs one mode's check in this process, as if the eager gradient had been confirmed."""

    def try_mode(mode, name, fault=None, dtype="float64", stages=("Dynamo", "AOTAutograd"), **keys):
        point = Point(keys.pop("order", 1), dtype, keys.pop("seed", 0)).wrapped(
            pinned=keys.pop("pinned", False)
        )
        plan = plan_of(name, fault, modes=[mode], **keys)
        facts = Outcome(facts=[Confirmed(), WiderForward(Arithmetic(format_of(dtype)), None, False)])
        exam = Examination(
            plan, CompilingThrough(plan, stages), plan.device, "fast", Scope([0], ()), point, (facts,)
        )
        check = next(check for check in MODE_CHECKS if check.name == mode)
        assert check.is_due(exam)
        return check.run(exam)

    threads = torch.get_num_threads()
    yield try_mode
    torch.set_num_threads(threads)
