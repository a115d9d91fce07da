"""What autograd leaves out by convention is not blamed, and hides no fault beside it."""

from pathlib import Path

import pytest

from gradcheck_cli.results.model import label

X_AND_Y = {"x": {"shape": [3]}, "y": {"shape": [3]}}


def line_at(location):
    file, _, line = location.rpartition(":")
    return Path(file).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(
    ("name", "factory", "dtype", "operator"),
    [
        ("behind_cholesky", "positive_definite", "float64", "cholesky"),
        ("before_eigvalsh", "positive_definite", "float32", "eigvalsh"),
        ("eigenvectors", "positive_definite", "complex128", "eigh"),
        ("singular_vectors", "positive_definite", "complex128", "svd"),
        ("inverse_from_factor", "lower_factor", "float64", "cholesky_inverse"),
    ],
)
def test_a_matrix_convention(diagnosed, name, factory, dtype, operator):
    right = diagnosed(name, factory=factory, dtypes=[dtype])
    assert label(right) == "precision/convention"
    assert operator in line_at(right.findings[0].location)
    assert (right.fix.call, right.fix.tried) == (None, 0)
    wrong = diagnosed(name, factory=factory, dtypes=[dtype], kwargs={"factor": 1.01})
    assert label(wrong) == "wrong-gradient/value"


def test_forward_mode_keeps_to_the_convention(diagnosed):
    result = diagnosed("eigenvectors_alone", factory="positive_definite", modes=["forward"])
    assert (label(result), result.checked[-1]) == ("precision/convention", "forward")


def test_an_op_that_makes_its_matrix_unsymmetric_is_convicted(diagnosed):
    result = diagnosed("half_a_matrix", factory="positive_definite")
    assert label(result) == "wrong-gradient/value"
    assert "not symmetric" in result.findings[0].evidence[0]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "precision/convention"), (1.01, "wrong-gradient/value")])
def test_a_padding_row_in_a_module(diagnosed, factor, verdict):
    assert label(diagnosed("Padded", [2], constructor={"factor": factor})) == verdict


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("by_detach", "y.detach()"),
        ("by_no_grad", "with torch.no_grad()"),
        ("by_data", ".data"),
        ("by_item", ".item()"),
    ],
)
def test_a_stop_gradient_is_a_defect_with_its_line(diagnosed, name, code):
    result = diagnosed(name, inputs=X_AND_Y)
    assert [(f.input, f.rule, f.defect) for f in result.findings] == [("y", "stop-gradient", True)]
    assert code in line_at(result.findings[0].location)
    assert "bug in the op" not in result.fix.advice


def test_an_allowed_stop_gradient_hides_nothing_else(diagnosed):
    keys = {"inputs": X_AND_Y, "allow": ["stop-gradient"]}
    right = diagnosed("by_detach", **keys)
    assert (right.verdict, [found.rule for found in right.allowed]) == ("pass", ["stop-gradient"])
    wrong = diagnosed("by_detach", kwargs={"factor": 1.01}, **keys)
    assert [(found.input, found.rule) for found in wrong.findings] == [("x", None)]
    assert label(diagnosed("by_detach", dtypes=["float32"], **keys)) == "precision/roundoff"


def test_a_stop_gradient_is_allowed_for_one_input(diagnosed):
    result = diagnosed("each_stops_the_other", inputs=X_AND_Y, allow=["stop-gradient:x"])
    assert ([f.input for f in result.allowed], [f.input for f in result.findings]) == (["x"], ["y"])


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_thousands_of_steps_are_no_slope(diagnosed, dtype):
    assert diagnosed("many_steps", [2], dtypes=[dtype]).defect is False
    assert diagnosed("many_steps", [2], dtypes=[dtype], kwargs={"factor": 1.5}).verdict == "wrong-gradient"
