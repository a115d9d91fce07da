import pytest
import torch

from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import label
from tests.reference import kernels

IN_PLACE = {"allow": ["in-place"]}


@pytest.mark.parametrize(
    ("target", "plain", "fault", "keys"),
    [
        ("Norm", "norm_plain", None, {"dtypes": ["bfloat16", "float16", "float32"]}),
        ("Norm", "norm_plain", "rounds-often", {"shape": (1, 512)}),
        ("Attention", "attention_plain", None, {"shape": (2, 4, 32, 24)}),
        ("Loss", "loss_plain", None, IN_PLACE),
        ("pooled", "pooled_plain", None, {"shape": (64, 512)}),
        ("decay", "decay_plain", None, {"shape": (512, 16)}),
    ],
)
def test_a_kernel_that_only_rounds_differently_is_cleared(diagnosis, target, plain, fault, keys):
    result = diagnosis(target, plain, fault, **keys)
    assert result.verdict == "pass", op_section(result)
    assert {(trial.check, trial.outcome) for trial in result.trials} == {("reference", "pass")}
    assert {"reference", "gradient"} <= set(result.checked)


@pytest.mark.parametrize(
    ("target", "plain", "fault", "shape", "says"),
    [
        ("Norm", "norm_plain", "one-percent", (48, 64), "gradient of x is 1% too large."),
        ("Norm", "norm_plain", "last-columns", (48, 70), "gradient of x is zero in the last 6 columns"),
        ("Norm", "norm_plain", "late-rows", (200, 64), "2% too large in every row from 128 on"),
        ("Norm", "norm_plain", "one-entry", (256, 256), "in 1 of its 65,536 entries"),
        ("Norm", "norm_plain", "long-sum", (512, 64), "gradient of w is off all over"),
        ("Norm", "norm_plain", "padding-lanes", (48, 10), "The output is 1.26 times"),
        ("Norm", "norm_plain", "shape", (4, 8), "do not have the reference's shapes"),
        ("Attention", "attention_plain", "one-head", (2, 4, 32, 24), "in index 2 of dim 1"),
        ("Loss", "loss_plain", "one-percent", (48, 64), "gradient of logits is 1% too large"),
        ("decay", "decay_plain", "last-row", (512, 16), "output differs from the reference's"),
    ],
)
def test_a_fault_is_found_and_placed(diagnosis, target, plain, fault, shape, says):
    result = diagnosis(target, plain, fault, shape, **IN_PLACE)
    assert result.defect and says in result.findings[0].summary, op_section(result)
    assert [trial.outcome for trial in result.trials] == ["mismatch"] * 2


def test_the_wrong_entries_are_drawn(diagnosis):
    result = diagnosis("Norm", "norm_plain", "last-columns", (8, 24))
    assert [cell > 0 for cell in result.findings[0].input_map.cells[0]] == [False] * 18 + [True] * 6
    assert "x[:, 18:]" in result.findings[0].evidence[0] and "where the errors lie" in op_section(
        result, verbose=True
    )


def test_a_wrong_output_is_found_whatever_the_checks(diagnosis):
    keys = {"checks": ["gradcheck"], "dtypes": ["float32"], "repeats": 1}
    assert label(diagnosis("Norm", "norm_plain", "padding-lanes", (2, 10), **keys)) == "wrong-output/value"


@pytest.mark.parametrize(
    ("plain", "says"),
    [
        ("norm_detached", "reference's own gradient of x is not the derivative"),
        ("norm_unstable", "reference gives NaN or infinity"),
        ("norm_raising", "reference raised an exception"),
    ],
)
def test_a_faulty_reference_is_named(diagnosis, plain, says):
    result = diagnosis("Norm", plain, None, (3, 8))
    assert label(result) == "inconclusive/reference" and says in result.findings[0].summary


def test_an_op_that_shares_its_references_mistake_is_still_convicted(diagnosis):
    result = diagnosis("norm_detached", "norm_detached", None, (3, 8))
    assert list(map(label, result.findings)) == ["wrong-gradient/value", "inconclusive/reference"]


def test_the_tolerances_pass_a_users_test_and_catch_what_they_claim(diagnosis):
    fix = diagnosis("Norm", "norm_plain").fix
    assert [each.tensor for each in fix.tolerances] == ["output", "gradient of x", "gradient of w"]
    assert fix.passed == fix.tried == 5 and fix.detects <= 0.02
    torch.manual_seed(99)
    x, w, u = (torch.randn(shape).bfloat16() for shape in ((48, 64), (64,), (48, 64)))
    names = {"x": x, "w": w, "x_ref": x.float(), "w_ref": w.float()}
    for tensor in names.values():
        tensor.requires_grad_()
    names |= {
        "out": kernels.Norm.apply(x, w, None),
        "out_ref": kernels.norm_plain(names["x_ref"], names["w_ref"]),
    }
    torch.autograd.backward([names["out"], names["out_ref"]], [u, u.float()])
    exec(fix.call, names)
    x.grad = (x.grad.float() * (1 + fix.detects)).bfloat16()
    with pytest.raises(AssertionError):
        exec(fix.call, names)


@pytest.mark.parametrize("op", ["looked_up", "factored"])
def test_a_reference_may_rest_on_torchs_conventions(diagnosis, op):
    keys = {"shape": (4, 4), "dtypes": ["float32"], "repeats": 1}
    result = diagnosis(op, f"{op}_plain", **keys)
    assert result.verdict == "pass", op_section(result)
    assert "2% too large" in diagnosis(op, f"{op}_plain", "tilted", **keys).findings[0].summary


@pytest.mark.parametrize(("allow", "passes"), [("stop-gradient:x", True), ("stop-gradient:w", False)])
def test_a_reference_may_stop_a_gradient_where_that_is_allowed(diagnosis, allow, passes):
    result = diagnosis("norm_detached", "norm_detached", None, (3, 8), allow=[allow], repeats=1)
    assert (result.verdict == "pass") is passes
