"""The benchmark's bugs and twins. The C++ extension is left to the benchmark: it compiles slowly."""

import platform
import shutil
from pathlib import Path

import pytest

from gradcheck_cli.checks.memory.inquiry import check_memory
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.native.sanitizer import find_sanitizer
from gradcheck_cli.spec import Overrides, load_specs

FOLDER = Path(__file__).parents[2] / "benchmarks" / "memory"
PLANS = {plan.name: plan for plan in load_specs([FOLDER / "spec.yaml"], Overrides())}
POINT = Point(1, "float64", 0)
MARKS = {
    "cpu": [pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels use SSE")],
    "cuda": [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")],
}


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(plan, id=name, marks=MARKS[plan.device])
        for name, plan in PLANS.items()
        if not name.startswith("extension")
    ],
)
def test_bugs_are_found_and_twins_are_not_blamed(hire, plan):
    check = check_memory(hire(plan.source, plan.device), POINT, name_tensor=False)
    assert [f"memory/{found.cause}" for found in check.findings] == [plan.expect] * (plan.expect != "pass")
    assert not any("not checked" in note for note in check.notes)


@pytest.mark.gpu
@pytest.mark.skipif(not find_sanitizer() or not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    ("name", "summary", "source"),
    [
        ("cuda-left-halo", "Forward reads before the start of its input 'x'.", "x[left]"),
        (
            "cuda-expanded-cotangent",
            "Backward reads past the end of the grad_output for the output.",
            "g[i] * cos",
        ),
        ("triton-unmasked-store", "Forward writes past the end of the output.", "tl.store"),
    ],
)
def test_locate_gives_the_tensor_and_the_line(locate_in, name, summary, source):
    found = locate_in(PLANS[name].source, "cuda")
    file, line = found.location.rsplit(":", 1)
    assert found.summary == summary
    assert source in Path(file).read_text().splitlines()[int(line) - 1]
