"""Narrow arithmetic inside an op makes stairs, on which a short line looks flat and exact."""

from dataclasses import replace

import pytest

from gradcheck_cli.session.investigation import investigate
from tests.derivative.conftest import OPS
from tests.in_process import ThisProcess


@pytest.mark.parametrize(
    ("inner", "long_steps", "factor"),
    [
        ("float32", False, 1),
        ("float32", False, 1.05),
        ("bfloat16", False, 1),
        ("bfloat16", True, 1),
        ("bfloat16", True, 1.5),
    ],
)
def test_a_stair_is_no_flat_forward(plan_of, inner, long_steps, factor):
    inputs = {"x": {"shape": [32, 64]}, "inner": inner, "factor": factor}
    plan = plan_of("NarrowSoftmax", (3,), file=OPS, repeats=1, inputs=inputs, dtypes=["float32"])
    plan = replace(plan, only_checks=("gradient",), settings=())
    result = investigate(plan, ThisProcess(plan, isolated=long_steps), "cpu")
    assert (result.verdict == "wrong-gradient") == (factor != 1), result.findings
