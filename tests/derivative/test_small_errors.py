"""A residue is no error, and an error too thin for one entry still is one."""

import pytest

from gradcheck_cli.results.model import label


@pytest.mark.parametrize(
    ("leak", "share", "verdict"),
    [(3e-9, 0.0, "pass"), (1e-3, 0.0, "wrong-gradient"), (3e-7, 1e-7, "wrong-gradient")],
)
def test_only_an_entry_that_should_be_zero_may_keep_a_residue(diagnosed, leak, share, verdict):
    inputs = {"x": {"shape": [3]}, "slack": {"shape": [3]}, "leak": leak, "share": share}
    assert diagnosed("Leaks", inputs=inputs).verdict == verdict


@pytest.mark.parametrize(
    ("width", "count", "verdict"),
    [(50, 50, "precision/roundoff"), (50, 64, "wrong-gradient/value"), (62, 64, "wrong-gradient/value")],
)
def test_a_bfloat16_norm_that_divides_by_its_padded_width(diagnosed, width, count, verdict):
    inputs = {"x": {"shape": [2, width]}, "count": count}
    assert label(diagnosed("NarrowNorm", inputs=inputs, dtypes=["bfloat16"])) == verdict


def test_a_nan_in_one_gradient_hides_no_fault_in_another(diagnosed):
    result = diagnosed("TwoFaults", inputs={"x": {"shape": [3]}, "y": {"shape": [3]}})
    found = {each.input: each for each in result.findings if each.cause in ("value", "non-finite")}
    assert (found["x"].cause, found["x"].size.extent) == ("non-finite", 1)
    assert (found["y"].size.error, found["y"].size.extent) == (pytest.approx(2), 1)
