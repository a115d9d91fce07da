"""Large sizes, frequent indices and streams at their real limits."""

from pathlib import Path

import pytest

from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import label
from gradcheck_cli.session import Session
from tests.large.conftest import OPS

pytestmark = pytest.mark.gpu

GPU_OPS = Path(__file__).with_name("gpu_ops.py")
BY_REFERENCE = {"device": "cuda", "dtypes": ["bfloat16"], "checks": ["reference"]}


def result_of(plan):
    with Session(jobs=1) as session:
        (result,) = session.run([plan]).ops
    return result


@pytest.fixture
def at_large_sizes(plan_of):
    def at_large_sizes(target, reference, fault=None):
        pytest.importorskip("triton")
        keys = BY_REFERENCE | {"reference": f"{GPU_OPS}:{reference}", "case": "large-index"}
        return result_of(plan_of(target, fault, {"x": {"shape": [8, 256]}}, ops=GPU_OPS, **keys))

    return at_large_sizes


@pytest.mark.parametrize(
    ("fault", "expected", "said"),
    [
        (None, "pass", "equal results"),
        ("forward", "memory/out-of-bounds", "the output"),
        ("backward", "memory/out-of-bounds", "the gradient of x"),
        ("grid", "memory/grid", "65,535"),
    ],
)
def test_a_silent_wrap_and_a_grid_that_is_too_large(at_large_sizes, fault, expected, said):
    result = at_large_sizes("Double", "plain", fault)
    if result.verdict == "skipped":
        pytest.skip(result.unchecked[0].why)
    lines = [line for found in result.findings for line in found.evidence] or result.notes
    assert label(result) == expected and said in " ".join(lines), op_section(result)


def test_an_op_that_needs_more_than_any_gpu_has_is_skipped(at_large_sizes):
    result = at_large_sizes("keeps_much", "keeps_much")
    assert result.verdict == "skipped" and "GiB of memory" in result.unchecked[0].why, op_section(result)


@pytest.mark.parametrize(("fault", "is_defect"), [(None, False), ("narrow-atomics", True)])
def test_frequent_indices_show_atomics_in_16_bits(plan_of, fault, is_defect):
    inputs = {"table": {"shape": [4096, 16]}, "index": {"shape": [2048], "dtype": "int64", "high": 4096}}
    keys = BY_REFERENCE | {"reference": f"{OPS}:lookup_plain", "case": "frequent:index"}
    result = result_of(plan_of("Lookup", fault, inputs, **keys))
    assert result.defect is is_defect, op_section(result)
