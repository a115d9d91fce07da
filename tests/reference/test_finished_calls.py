"""The comparison by itself, on calls that have been made already."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from gradcheck_cli.checks.reference.assertions import assertion, tightest_tolerance
from gradcheck_cli.checks.reference.judge import confirm, convictions
from gradcheck_cli.checks.reference.probes.finished_call import (
    FinishedCall,
    compare_call,
)
from gradcheck_cli.checks.reference.probes.sides import Sides
from gradcheck_cli.checks.reference.probes.tolerances import need_of
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.results.model import label
from gradcheck_cli.torch_internals import intercepting_operators, run_operator
from tests.reference import kernels
from tests.reference import noisy_kernels as noisy

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
POINT = Point(1, "bfloat16", 0, by_reference=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def call_of(kernel, plain, tensors, dtype=torch.bfloat16, pull=torch.randn_like, device="cpu"):
    leaves = [tensor.to(device, dtype).requires_grad_() for tensor in tensors.values()]
    out = kernel(*leaves)
    u = pull(out)
    results = [out.detach(), *torch.autograd.grad(out, leaves, u)]
    return FinishedCall(
        lambda *t: (plain(*t),), leaves, list(tensors), [u], results, lambda *t: (kernel(*t),)
    )


def findings_of(call):
    compared = compare_call(call, POINT, 1e-5)
    return convictions(POINT, compared) or confirm(POINT, [compared]).findings


def summaries(call):
    return [found.summary for found in findings_of(call)]


def flash(factor, plain=noisy.attention_plain, dtype=torch.float16, length=256, **keys):
    tensors = {name: torch.rand(2, length, 32) for name in "qkv"}
    return call_of(lambda *t: noisy.Flash.apply(*t, factor), plain, tensors, dtype, **keys)


def chunked(factor):
    tensors = {name: torch.randn(24, 8, 8) for name in "qkv"} | {"gate": F.logsigmoid(torch.randn(24, 8) - 2)}
    return call_of(lambda *t: noisy.Chunked.apply(*t, factor), noisy.recurrence, tensors, torch.float16)


def linear(formats, factors=(1, 1), dtype=torch.bfloat16, **keys):
    tensors = {"x": torch.randn(48, 64), "w": torch.randn(32, 64), "bias": torch.randn(32)}
    return call_of(
        lambda *t: noisy.NarrowLinear.apply(*t, formats, factors), F.linear, tensors, dtype, **keys
    )


def norm(fault=None, rows=48, **keys):
    tensors = {"x": torch.randn(rows, 64), "w": torch.randn(64)}
    return call_of(lambda *t: kernels.Norm.apply(*t, fault), kernels.norm_plain, tensors, **keys)


@pytest.mark.parametrize("pull", [torch.randn_like, torch.ones_like])
@pytest.mark.parametrize("plain", [noisy.attention_plain, noisy.attention_spelt_out])
def test_the_bars_allow_a_backward_to_reuse_its_rounded_output(plain, pull):
    assert summaries(replace(flash(1, plain, pull=pull), kernel=None)) == []


def test_two_per_cent_shows_beside_a_reused_output():
    assert summaries(flash(1.02)) == ["The gradient of q is 2% too large."]


@pytest.mark.parametrize(("factor", "found"), [(1, []), (1.02, ["The gradient of gate is 2% too large."])])
def test_rounding_that_always_errs_one_way_is_allowed_where_terms_cancel(factor, found):
    tensors = {name: torch.randn(128, 8, 8) for name in "qkv"} | {"gate": F.logsigmoid(torch.randn(128, 8))}
    call = call_of(lambda *t: noisy.Truncating.apply(*t, factor), noisy.recurrence, tensors, torch.float16)
    assert summaries(call) == found


def test_a_kernels_own_rounding_is_measured_and_allowed():
    call = chunked(1)
    compared = compare_call(call, POINT, 1e-5)
    assert [r.name for r in compared.readings if r.disagreement] == []
    assert "gradient of gate is noisier" in " ".join(confirm(POINT, [compared]).notes)
    assert [label(found) for found in findings_of(replace(call, kernel=None))] == ["inconclusive/reference"]


def test_two_per_cent_shows_through_a_kernels_own_rounding():
    (found,) = findings_of(chunked(1.02))
    assert found.defect and found.input == "gate" and found.size.error == pytest.approx(0.02, rel=0.25)


def test_a_long_sum_in_16_bits_is_not_taken_for_such_rounding():
    assert summaries(norm("long-sum", 512)) == [
        "The gradient of w is off all over, by more than rounding explains."
    ]


def test_an_error_that_a_rerun_does_not_repeat_is_not_taken_for_it_either():
    call = norm()
    call.results[1][5, 7] += 3
    (found,) = findings_of(call)
    assert found.defect and found.element == [5, 7] and found.size.extent == 1 / (48 * 64)


@pytest.mark.parametrize(
    ("formats", "dtype", "factors", "wrong"),
    [
        (FLOAT8, torch.bfloat16, (1, 1), []),
        (FLOAT8, torch.float32, (1, 1), []),
        (FLOAT8, torch.bfloat16, (1.15, 1), ["x"]),
        (FLOAT8, torch.bfloat16, (1, 1.03), ["bias"]),
        ((torch.float16, torch.float16), torch.float32, (1, 1), []),
        ((torch.float16, torch.float16), torch.float32, (1.006, 1.0005), ["x", "bias"]),
    ],
)
def test_only_results_that_pass_through_a_narrower_format_get_its_bars(formats, dtype, factors, wrong):
    findings = findings_of(linear(formats, factors, dtype))
    assert [(found.input, found.defect) for found in findings] == [(name, True) for name in wrong]


def test_float8_is_seen_inside_a_registered_operator():
    library = torch.library.Library("narrow_inside", "DEF")
    library.define("rounded(Tensor x) -> Tensor")
    library.impl("rounded", lambda x: x.to(FLOAT8[0]).to(x.dtype), "CPU")

    def kernel(x, w):
        return (x + (torch.ops.narrow_inside.rounded(x.detach()) - x.detach())) @ w

    assert summaries(call_of(kernel, torch.mm, {"x": torch.randn(32, 32), "w": torch.randn(32, 32)})) == []


@pytest.mark.parametrize(("own", "control", "verdict"), [(3, 0, "wrong-gradient"), (3, -2, "inconclusive")])
def test_bars_that_the_plain_version_leaves_too_convict_nothing(monkeypatch, own, control, verdict):
    call = norm()
    plain_results = [result.clone() for result in call.results]
    call.results[1][5, 7] += own
    plain_results[1][9, 9] += control
    monkeypatch.setattr(Sides, "native", [result.double() for result in plain_results])
    assert [found.verdict for found in findings_of(call)] == [verdict]


def test_a_fault_that_repeats_is_not_excused_by_a_plain_version_that_is_off_elsewhere(monkeypatch):
    call = norm("one-entry")
    plain_results = call.sides().plain.results(call.tensors, call.cotangents)
    plain_results[1][9, 9] += 8
    monkeypatch.setattr(Sides, "native", [result.double() for result in plain_results])
    assert [found.defect for found in findings_of(call)] == [True]


@pytest.mark.parametrize("scale", [1, 2.0**-20])
@pytest.mark.parametrize(("fault", "wrong"), [(None, []), ("one-percent", ["x"])])
def test_results_alone_are_enough_at_any_scale_of_the_cotangent(fault, wrong, scale):
    call = norm(fault, pull=lambda out: scale * torch.randn_like(out))
    call = replace(call, kernel=None, results=[None, *call.results[1:]])
    assert [found.input for found in findings_of(call)] == wrong


def test_a_nan_in_one_gradient_hides_no_fault_in_another():
    call = norm("one-percent")
    call.results[2][0] = torch.nan
    assert [(f.input, f.cause) for f in findings_of(call)] == [("x", "value"), ("w", "non-finite")]


def tolerances_for(call, expected):
    found = []
    for (name, _), own, theirs in zip(call.sides().labels, call.results, expected, strict=True):
        tolerance = tightest_tolerance([need_of(name, own, theirs)])
        tried = need_of(name, own, theirs, (tolerance.rtol, tolerance.atol))
        assert tried.passed
        found.append((replace(tolerance, detects=tried.detects), assertion(tolerance, tried)))
    return found


def test_the_printed_tolerances_pass_as_they_stand():
    call = norm()
    x, w = (tensor.detach().float().requires_grad_() for tensor in call.tensors)
    out_ref = kernels.norm_plain(x, w)
    out_ref.backward(call.cotangents[0].float())
    expected = [out_ref.bfloat16(), x.grad, w.grad]
    names = {"assert_close": torch.testing.assert_close, "out": call.results[0], "x_ref": x, "w_ref": w}
    names |= {"out_ref": expected[0], "x": call.tensors[0], "w": call.tensors[1]}
    names["x"].grad, names["w"].grad = call.results[1:]
    tolerances, lines = zip(*tolerances_for(call, expected), strict=True)
    exec("\n".join(lines), names)
    names["x"].grad *= 1 + 2 * tolerances[1].detects
    with pytest.raises(AssertionError):
        exec(lines[1], names)


def test_it_calls_nothing_that_deterministic_mode_refuses_on_a_gpu():
    calls, used = [norm("last-columns"), norm("late-rows", 200), linear(FLOAT8)], set()

    def note(func, args, kwargs):
        used.add(func.name().removeprefix("aten::").removesuffix("_"))
        return run_operator(func, args, kwargs)

    with intercepting_operators(note):
        for call in calls:
            compare_call(call, POINT, 1e-5)
            tolerances_for(call, call.results)
    assert "median" in used
    assert not used & {"median.dim", "nanmedian.dim", "kthvalue", "cumsum", "histc", "bincount", "put"}


@pytest.mark.gpu
def test_it_works_in_deterministic_mode_on_a_gpu():
    torch.use_deterministic_algorithms(True)
    try:
        assert [f.input for f in findings_of(norm("last-columns", device="cuda"))] == ["x"]
        assert findings_of(norm(device="cuda")) == []
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_index_is_right_or_wrong():
    x = torch.randn(8, 300).bfloat16().requires_grad_()
    results = [x.detach().sin(), (x > 0) + 1000]
    call = FinishedCall(lambda x: (x.sin(), (x > 0) + 1000), [x], ["x"], [None, None], results)
    assert summaries(call) == []
    call.results[1][3, 4] += 1
    assert summaries(call) == ["The output 1 differs from the reference's in 1 of its 2,400 entries."]


def test_without_the_kernel_rounded_runs_tell_a_shared_rounding_from_a_bias():
    tensors = {"x": torch.randn(64, 512), "w": torch.randn(512)}
    call = call_of(lambda *t: kernels.Norm.apply(*t, "rounds-often"), kernels.norm_plain, tensors)
    call = replace(call, kernel=None, results=[None, call.results[1].float(), None])
    call.results[1][5] *= 1.009
    assert summaries(call) == []
    call.results[1][5] *= 1.03
    assert [found.input for found in findings_of(call)] == ["x"]
