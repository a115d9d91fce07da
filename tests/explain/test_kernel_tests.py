"""Failed comparisons with a reference: torch's and NumPy's real messages, and other projects' formats."""

import numpy
import pytest
import torch

from gradcheck_cli.explain import explain_text
from gradcheck_cli.results.model import label
from tests.explain import logs
from tests.explain.failing import log_of

RIGHT, NOISE = torch.randn(2, 64, 512, generator=torch.Generator().manual_seed(0))
LOOSE = {"atol": 1e-2, "rtol": 1e-2}
WRONG = "wrong-gradient/value"


def changed(index, value):
    result = RIGHT.clone()
    result[index] = value
    return result


def by_torch(grad, expected, **tolerances):
    torch.testing.assert_close(grad, expected, **tolerances)


def by_numpy(grad, expected, **tolerances):
    numpy.testing.assert_allclose(grad.numpy(), expected.numpy(), **tolerances)


def by_listing(grad, expected, atol, rtol):
    """Prints the first failing entries, as Liger's tests do."""
    failing = (~torch.isclose(grad, expected, rtol, atol)).nonzero().tolist()
    lines = [f"assert_close(x.grad, plain, atol={atol}, rtol={rtol})"]
    lines += [f"AssertionError: Number of mismatched elements: {len(failing)}"]
    for at in map(tuple, failing[:5]):
        lines += [f"Mismatch at index {at}: tensor1[{at}] = {grad[at]}, tensor2[{at}] = {expected[at]}"]
    raise AssertionError("\n".join(lines))


GRADIENTS = {
    "another formula": (RIGHT + NOISE, LOOSE, WRONG),
    "doubled": (2 * RIGHT, LOOSE, WRONG),
    "never written": (0 * RIGHT, LOOSE, WRONG),
    "a quarter unwritten": (changed((slice(None), slice(128)), 0), LOOSE, WRONG),
    "one per cent, in float32": (1.01 * RIGHT, {"atol": 1e-5, "rtol": 1.3e-6}, WRONG),
    "last bits": (RIGHT * (1 + 4e-7), {"atol": 0, "rtol": 1e-7}, "precision/roundoff"),
    "the tail of the noise": (RIGHT + 3e-3 * NOISE, LOOSE, "precision"),
    "one element far off": (changed((40, 300), 4.7), LOOSE, "inconclusive"),
    "the last row": (changed(-1, 0), LOOSE, "inconclusive"),
    "nan": (changed((3, 3), torch.nan), LOOSE, "wrong-gradient/non-finite"),
    "stray bytes": (changed((3, 3), 3e30), LOOSE, "memory/uninitialized"),
}


@pytest.mark.parametrize("compare", [by_torch, by_numpy, by_listing])
@pytest.mark.parametrize("name", GRADIENTS)
def test_the_share_and_the_size_of_the_errors_give_the_cause(name, compare):
    gradient, tolerances, expected = GRADIENTS[name]
    (failure,) = explain_text(log_of(lambda: compare(gradient, RIGHT, **tolerances)))
    assert (failure.symptom, label(failure), failure.count) == ("jacobian-mismatch", expected, 1)
    assert failure.setup.settings == tolerances
    assert "checks: [reference]" in failure.next_steps[-1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tolerances", [{}, {"atol": 1e-5, "rtol": 1e-5}, {"atol": 1e-3, "rtol": 0}])
def test_rounding_that_fails_most_elements_is_not_blamed(dtype, tolerances):
    left, right = RIGHT.to(dtype), NOISE.to(dtype)
    chained = (left * right + left).mul(3) - left
    exact = ((left.double() * right + left).mul(3) - left).to(dtype)
    (failure,) = explain_text(log_of(lambda: by_torch(chained, exact, **tolerances)))
    assert failure.verdict in ("precision", "inconclusive")


def test_the_very_last_element_may_be_a_bug_at_a_border():
    assert explain_text(log_of(lambda: by_torch(changed((-1, -1), 4.7), RIGHT)))[0].verdict == "inconclusive"


def test_default_tolerances_give_the_dtype():
    (failure,) = explain_text(log_of(lambda: by_torch(RIGHT.bfloat16(), NOISE.bfloat16())))
    assert failure.setup.dtype == "bfloat16"


FIGURES = logs.MOST_ELEMENTS.partition("\n")[2]
OUTPUT = ("output-mismatch", "wrong-output", "medium")
GRADIENT = ("jacobian-mismatch", "wrong-gradient", "medium")


@pytest.mark.parametrize(
    ("above", "expected"),
    [
        ("y.backward(dy)\nassert_close(out, ref_out)\nassert_close(tri_dq, ref_dq)", GRADIENT),
        ("y.backward(dy)\nassert_close(x.grad, plain)\nassert_close(out, ref_out)", OUTPUT),
        (
            "assert_close(out, ref)\ndef assert_close(actual, expected):\n  assert_allclose(actual, grads)",
            OUTPUT,
        ),
        ("FAIL: test_norm_forward\nassert_close(mine, plain)", OUTPUT),
        ("FAIL: test_norm_bwd\nassert_close(out, ref_out)", GRADIENT),
        ("assert_close(mine, plain)", ("jacobian-mismatch", "wrong-gradient", "low")),
    ],
)
def test_the_failing_statement_tells_an_output_from_a_gradient(above, expected):
    (failure,) = explain_text(f"{above}\nAssertionError: Tensor-likes are not close!\n{FIGURES}")
    assert (failure.symptom, failure.verdict, failure.confidence) == expected


def ratios(asserted=None, **values):
    rows = {name: f"{name:>16} diff: {7 * value:.6f} ratio: {value:.6f}" for name, value in values.items()}
    message = f"assert error_rate < ratio, msg\nAssertionError: {rows[asserted]}\n" if asserted else ""
    return message + "".join(f"INFO     kernels.utils:utils.py:80 {row}\n" for row in rows.values())


TABLES = {
    "one far worse": (logs.RATIOS, WRONG, "dk"),
    "one far worse, asserted": (ratios("dg", o=0.003, dq=0.004, dg=0.21), WRONG, "dg"),
    "most far worse": (ratios(o=0.003, dq=0.5, dk=0.6, dv=0.4), WRONG, "dk, dq and dv"),
    "small, but alone": (ratios("db", o=1e-6, dq=2e-6, db=0.01), WRONG, "db"),
    "the first row": (ratios("dq", dq=0.7), WRONG, "dq"),
    "the forward too": (ratios(o=0.3, ht=0.002, dq=0.4), "wrong-output/value", "computes o."),
    "all alike": (ratios("dk", o=0.004, dq=0.004, dk=0.0056), "precision/roundoff", "dk"),
    "somewhat worse": (ratios("dg", o=0.004, dq=0.005, dg=0.03), "inconclusive", "dg"),
    "nan": (ratios(o=0.003, dq=float("nan")), "wrong-gradient/non-finite", "dq"),
    "beside plain torch's": (
        "dQ max diff: 1.71875\ndK max diff: 0.0078\ndQ Pytorch max diff: 0.0156\ndK Pytorch max diff: 0.0078",
        WRONG, "dQ",
    ),
    "no colons": ("o rel err 0.003\ndq rel err 0.004\ndk rel err 0.51", WRONG, "dk"),
    "per cent": ("x.grad rel error: 0.02%\nweight.grad rel error: 38.1%", WRONG, "weight.grad"),
    "keywords": ("grad_q: max_err=1.2e-03, rel_err=3e-04\ngrad_k: max_err=2.3, rel_err=0.5", WRONG, "grad_k"),
    "name last": ("max diff dx: tensor(1.1e-06, device='cuda:0')\nmax diff in dw: tensor(3.7)", WRONG, "dw"),
}  # fmt: skip


@pytest.mark.parametrize(("text", "expected", "named"), TABLES.values(), ids=TABLES)
def test_each_tensor_is_weighed_against_its_siblings(text, expected, named):
    (failure,) = explain_text(text)
    assert (label(failure), failure.count) == (expected, 1)
    assert named in " ".join([failure.evidence[0].claim, *failure.next_steps])


@pytest.mark.parametrize(
    "text",
    [
        ratios(o=0.003, ht=0.0, dq=0.004, dg=0.019) * 3,
        "dx max diff: 0.0078125\ndw max diff: 2.0",
        "Output Max Relative Error: 9120.0\ndq Max Relative Error: 11.5",
        "dq ratio: 1.0003\ndk ratio: 0.9991",
        "epoch 3 train error: 0.002 val error: 0.41 grad norm: 1.3",
        'print(f"dQ max diff: {(dq - dq_ref).abs().max().item()}")',
        "assert elapsed < 2.0\nAssertionError: assert 31.5 < 2.0",
    ],
)
def test_figures_of_a_passing_test_are_no_failure(text):
    assert explain_text(text) == []


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("3.40625", WRONG),
        ("0.0390625", "precision/roundoff"),
        ("0.2", "inconclusive"),
        ("nan", "wrong-gradient/non-finite"),
    ],
)
def test_an_error_is_weighed_against_its_bound(error, expected):
    (failure,) = explain_text(logs.BOUND.replace("3.40625", error))
    assert label(failure) == expected


def test_the_tensors_that_pytest_shows_of_an_allclose_are_compared():
    (failure,) = explain_text(
        ">   assert torch.allclose(dq, ref_dq, atol=0.01)\nE   assert False\n"
        "E    +  where False = <built-in method allclose of type object at 0x7f10>("
        "tensor([0.4122, -1.0310, 0.0595, 0.7000, 0.1100, 0.3...2000]), "
        "tensor([-0.4122, 1.0310, -0.0595, -0.7000, -0.1...9000]), atol=0.01)\n"
        "E    +    where <built-in method allclose of type object at 0x7f10> = torch.allclose\n"
    )
    assert (label(failure), failure.count) == (WRONG, 1)
    assert "factor of -1" in failure.next_steps[0]


def test_each_test_of_a_run_keeps_its_own_failure():
    reports = {
        "a": logs.ONE_ELEMENT,
        "b": ratios("dg", o=0.003, dg=0.21),
        "c": logs.BOUND.replace("dk", "out"),
    }
    text = "".join(f"_____ test_{name} _____\n{report}" for name, report in reports.items())
    text += "FAILED test_k.py::test_c - AssertionError: assert 3.40625 <= ((2 * 0.015625) + 0.0001)\n"
    found = [(failure.verdict, failure.count) for failure in explain_text(text)]
    assert found == [("wrong-output", 1), ("precision", 1), ("wrong-gradient", 1)]


def test_a_tests_own_finite_differences_are_not_taken_for_a_reference():
    (failure,) = explain_text(f"assert_close(x.grad, numerical_grad)\n{FIGURES}")
    assert (failure.setup.check, failure.verdict) == ("gradcheck", "inconclusive")
