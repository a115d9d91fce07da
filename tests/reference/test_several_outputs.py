from pathlib import Path

import pytest
import torch

from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import label
from tests.reference import several_outputs

OPS = Path(several_outputs.__file__)


@pytest.fixture
def judged(diagnosis):
    def judged(op, plain, fault=None, **keys):
        keys = {"repeats": 1, "target": f"{OPS}:{op}", "reference": f"{OPS}:{plain}"} | keys
        return diagnosis("Norm", "norm_plain", fault, (16, 32), overrides=keys)

    return judged


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_small_outputs_gradient_does_not_drown(judged, dtype):
    assert judged("Penalised", "penalised_plain", dtypes=[dtype]).verdict == "pass"
    result = judged("Penalised", "penalised_plain", "scaled", dtypes=[dtype])
    assert result.findings[0].summary == "The gradient of x through output 1 is 5% too large."


def test_a_detached_output_is_a_defect_unless_it_is_meant(judged):
    result = judged("penalty_detached", "penalised_plain")
    assert (label(result), result.findings[0].rule) == ("wrong-gradient/value", "stop-gradient")
    assert judged("penalty_detached", "penalised_plain", allow=["stop-gradient"]).verdict == "pass"
    assert judged("penalty_detached", "penalty_detached").verdict == "pass"


@pytest.mark.parametrize(
    ("op", "plain", "fault", "name"),
    [
        ("Penalised", "activation_alone", None, "output 1"),
        ("keyed", "keyed_plain", "extra", "output ['difference']"),
    ],
)
def test_an_output_that_the_reference_lacks_earns_no_pass(judged, op, plain, fault, name):
    result = judged(op, plain, fault)
    assert result.verdict == "inconclusive", op_section(result)
    assert f"the {name}" in [each.what for each in result.unchecked]


def test_an_output_that_only_the_reference_has_is_a_note(judged):
    result = judged("activation_alone", "penalised_plain")
    assert result.verdict == "pass" and "1 output that the reference has" in " ".join(result.notes)


def test_outputs_are_paired_by_key(judged):
    assert judged("with_fields", "keyed_plain").verdict == "pass"
    assert judged("keyed", "keyed_plain").verdict == "pass"
    result = judged("keyed", "keyed_plain", "swapped")
    assert result.verdict == "wrong-output" and "output ['product']" in result.findings[0].summary


def test_a_float8_copy_widens_no_other_bar(judged):
    assert judged("with_copy", "with_copy_plain", "scaled", dtypes=["float32"]).verdict == "wrong-gradient"
    assert judged("with_copy", "with_copy_plain", dtypes=["float32"]).verdict == "pass"


@pytest.mark.parametrize(("op", "plain"), [("keyed", "keyed_plain"), ("with_copy", "with_copy_plain")])
def test_the_printed_tolerances_run_on_any_outputs(judged, op, plain):
    fix = judged(op, plain).fix
    torch.manual_seed(5)
    x, w = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((16, 32), (32,)))
    x_ref, w_ref = (tensor.detach().float().requires_grad_() for tensor in (x, w))
    out, out_ref = getattr(several_outputs, op)(x, w), getattr(several_outputs, plain)(x_ref, w_ref)
    keys = list(out) if isinstance(out, dict) else [0]
    pulls = [torch.randn(16, 32).bfloat16() for _ in keys]
    for side in (out, out_ref):
        torch.autograd.backward([side[key] for key in keys], [u.to(side[keys[0]].dtype) for u in pulls])
    assert fix.call.count("assert_close(") == 4
    exec(fix.call, {"x": x, "w": w, "x_ref": x_ref, "w_ref": w_ref, "out": out, "out_ref": out_ref})
