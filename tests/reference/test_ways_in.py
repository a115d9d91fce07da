import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradcheck_cli import assert_gradients, diagnose
from gradcheck_cli.session.investigation import investigate
from gradcheck_cli.spec import Overrides, SpecError, load_specs
from gradcheck_cli.spec.starter import starter_spec
from tests.in_process import ThisProcess
from tests.reference import kernels
from tests.reference.conftest import KERNELS
from tests.repro.writing import scripts_for


def inputs(fault):
    torch.manual_seed(0)
    return *(torch.randn(shape).bfloat16().requires_grad_() for shape in ((48, 64), (64,))), fault


def test_assert_gradients_takes_a_reference_and_rules():
    options = {"reference": kernels.norm_plain, "allow": "in-place"}
    assert assert_gradients(kernels.Norm.apply, inputs("in-place"), **options).fix.tolerances
    with pytest.raises(AssertionError, match="2% too large"):
        assert_gradients(kernels.Norm.apply, inputs("in-place-wrong"), **options)


def test_a_module_lends_its_parameters_to_a_reference_module():
    op, plain = (torch.nn.Linear(8, 4).bfloat16() for _ in range(2))
    result = diagnose(op, torch.randn(5, 8).bfloat16(), reference=plain)
    assert result.verdict == "pass" and len(result.fix.tolerances) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surrogate": True}, "pass reference="),
        ({"checks": ["referee"]}, "not 'referee'"),
        ({"allow": ["inplace"]}, "did you mean 'in-place'"),
        ({"modes": "eager"}, "unknown mode 'eager'"),
    ],
)
def test_bad_keywords_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        diagnose(torch.sin, torch.ones(1, requires_grad=True), **options)


def test_a_spec_that_compares_needs_a_reference(plan_of):
    with pytest.raises(SpecError, match="checks: there is nothing to compare with"):
        plan_of("Norm", checks=["reference"])


def test_init_writes_a_spec_with_the_reference(tmp_path):
    spec = tmp_path / "starter.yaml"
    spec.write_text(starter_spec(f"{KERNELS}:decay", f"{KERNELS}:decay_plain"))
    (plan,) = load_specs([spec], Overrides())
    assert (plan.checks, plan.dtypes, plan.has_reference) == (("reference",), ("bfloat16",), True)


def test_a_script_reproduces_an_explored_case_of_an_op_in_place(plan_of, tmp_path):
    plan = plan_of("Loss", "loss_plain", "counts-ignored", case="ignored:labels", allow=["in-place"])
    result = investigate(plan, ThisProcess(plan), "cpu")
    script = tmp_path / "repro.py"
    script.write_text(scripts_for(plan, result.findings[0], script)[0])
    assert "gradcheck_cli" not in Path(script).read_text()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 1 and "The output is" in done.stdout, done.stderr
