"""Bugs that hide behind something harmless, and right gradients that rounding ruins."""

import pytest

from gradcheck_cli.results.model import label


def uniform(size, low, high):
    return {"shape": [size], "init": "uniform", "low": low, "high": high}


NORMAL = {"shape": [6]}
ZEROS = {"shape": [6], "init": "zeros"}


@pytest.mark.parametrize(
    ("name", "x", "dtype", "expected"),
    [
        ("sine_beside_an_unused_cast", NORMAL, "float64", "wrong-gradient/value"),
        ("sine_beside_an_unused_cast", NORMAL, "float32", "wrong-gradient/value"),
        ("wrong_series_near_zero", ZEROS, "float32", "wrong-gradient/value"),
        ("relu_with_a_spike", ZEROS, "float64", "inconclusive"),
        ("steep_log_clamped", uniform(20_000, 1e-4, 1), "float64", "wrong-gradient/value"),
        ("with_a_doubled_loss", {"shape": [20_000]}, "float64", "wrong-gradient/value"),
        ("random_backward", NORMAL, "float64", "wrong-gradient/value"),
        ("one_buffer_for_all_gradients", NORMAL, "float64", "nondeterminism/state"),
        ("loses_a_row_of_the_jacobian", NORMAL, "float64", "nondeterminism/race"),
        ("unwritten_index", NORMAL, "float64", "memory/uninitialized"),
        ("skips_a_zero_cotangent", NORMAL, "float64", "memory/uninitialized"),
        ("minimum_into_empty", NORMAL, "float64", "memory/uninitialized"),
    ],
)
def test_a_bug_is_not_excused(examine, plan_of, name, x, dtype, expected):
    assert label(examine(plan_of(name, inputs={"x": x}, dtypes=[dtype]))) == expected


@pytest.mark.parametrize(
    ("name", "x", "dtype"),
    [
        ("fine_staircase", {"shape": [200]}, "float64"),
        ("confident_cross_entropy", {"values": [[7.0, 0.0, 0.5]]}, "float16"),
        ("sigmoid", uniform(6, 6.5, 7.5), "float16"),
        ("gelu", uniform(40, -7.2, -6.8), "float32"),
        ("layer_norm", uniform(8, 9_998, 10_002), "float32"),
        ("subnormal_gradient", NORMAL, "float16"),
    ],
)
def test_torchs_own_operators_are_not_blamed(examine, plan_of, name, x, dtype):
    result = examine(plan_of(name, inputs={"x": x}, dtypes=[dtype]), settings=())
    assert not result.defect, result.findings
