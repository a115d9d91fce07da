"""An op of each kind in the accuracy benchmark gets its verdict, its cause and its input."""

from pathlib import Path

import pytest
import yaml

from gradcheck_cli.model import label
from gradcheck_cli.spec import Overrides, load_specs

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def suite(name, *marks):
    spec = BENCHMARKS / "accuracy" / name / "spec.yaml"
    at_fault = yaml.safe_load(spec.read_bytes()).get("x-at-fault", {})
    plans = load_specs([spec], Overrides())
    kinds = [(plan.expect, plan.dtypes) for plan in plans]
    plans = [plan for at, plan in enumerate(plans) if marks or kinds.index(kinds[at]) == at]
    return [pytest.param(plan, at_fault.get(plan.name), id=plan.name, marks=marks) for plan in plans]


@pytest.mark.parametrize(("plan", "at_fault"), [*suite("development"), *suite("gpu", pytest.mark.gpu)])
def test_known_answers(examine, plan, at_fault):
    result = examine(plan)
    assert label(result) == plan.expect, result.findings
    assert at_fault is None or result.findings[0].input == at_fault


def test_float32_alone_tells_a_one_percent_error_from_dcns_kinks(examine):
    right, wrong = load_specs([BENCHMARKS / "dcn_float32" / "spec.yaml"], Overrides())
    assert examine(right, settings=()).verdict == "pass"
    (found,) = examine(wrong, settings=()).findings
    assert (found.verdict, found.input) == ("wrong-gradient", "offset")
