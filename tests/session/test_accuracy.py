"""Known answers that benchmarks/pin.py does not hold: those on a GPU, and DCN's in float32."""

from pathlib import Path

import pytest

from gradcheck_cli.results.model import label
from gradcheck_cli.spec import Overrides, load_specs

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
GPU_SPEC = BENCHMARKS / "accuracy" / "gpu" / "spec.yaml"


@pytest.mark.gpu
@pytest.mark.parametrize("plan", load_specs([GPU_SPEC], Overrides()), ids=lambda plan: plan.name)
def test_known_answers(examine, plan):
    result = examine(plan)
    assert label(result) == plan.expect, result.findings


def test_float32_alone_tells_a_one_percent_error_from_dcns_kinks(examine):
    right, wrong = load_specs([BENCHMARKS / "dcn_float32" / "spec.yaml"], Overrides())
    assert examine(right, settings=()).verdict == "pass"
    (found,) = examine(wrong, settings=()).findings
    assert (found.verdict, found.input) == ("wrong-gradient", "offset")
