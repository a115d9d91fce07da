"""Each rule that steers a verdict, with small cases on both sides of its limit."""

import math
from dataclasses import replace

import pytest

from gradcheck_cli.checks.contract.data import RuleTrial
from gradcheck_cli.checks.contract.judge import breaches
from gradcheck_cli.checks.derivative.confirmation import confirm
from gradcheck_cli.checks.derivative.data import Derivative, Discrepancy, InputResult
from gradcheck_cli.checks.facts import Arithmetic
from gradcheck_cli.checks.repeatability.data import Repeats
from gradcheck_cli.checks.repeatability.judge import Variation, needs_pinning
from gradcheck_cli.checks.repeatability.state import diagnose_state
from gradcheck_cli.checks.stock.data import Anatomy, read_stock_error
from gradcheck_cli.checks.stock.judge import cause_of
from gradcheck_cli.isolation.messages import Failure, Place, Point, Spread
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.rounding import tolerances
from gradcheck_cli.rounding.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

POINT, PLACE = Point(1, "float64", 0), Place("x", 0, [0])
UNDER, OVER = 0.99, 1.01
both_sides = pytest.mark.parametrize(("side", "beyond"), [(UNDER, False), (OVER, True)])


def spread(size, rounding=FLOAT64, noise=0.0):
    return Spread(size, 1.0, rounding, "backward", noise=noise)


def repeats(free, pinned, rounding=FLOAT64):
    return Repeats(POINT, 25, rounding, free, pinned, (), None, False, False, False)


@both_sides
@pytest.mark.parametrize(
    ("rounding", "max_error", "limit"),
    [(FLOAT64, 1e-5, 1e-5), (FLOAT64, 0, 2**-42), (FLOAT32, 1e-5, 2**-14), (BFLOAT16, 0.1, 0.1)],
)
def test_a_proven_error_convicts_past_max_error_and_rounding(rounding, max_error, limit, side, beyond):
    found = Discrepancy(PLACE, 0.0, 0, 0, 1.0, 1.0, 0.0, 1.0, side * limit, rounding)
    assert found.exceeds(max_error) == beyond


@both_sides
def test_noise_explains_six_deviations(side, beyond):
    assert bool(spread(side * 6e-3, noise=1e-3).beyond_noise) == beyond
    assert tolerances.noise_bound(1.0) == 2 * tolerances.error_bar(1.0)


@pytest.mark.parametrize(("value", "distance"), [(-1.5, 0.5), (-1, 0), (2, 0), (5, 0), (7, 2)])
def test_a_samples_range_is_padded_by_a_quarter(value, distance):
    assert tolerances.distance_from_range(value, 0, 4) == distance


@both_sides
@pytest.mark.parametrize(
    ("rounding", "max_error", "limit"), [(FLOAT64, 1e-5, 1e-3), (FLOAT64, 0.1, 0.1), (FLOAT16, 1e-5, 2**-6)]
)
def test_equivalent_calls_may_differ_up_to_the_breach_limit(rounding, max_error, limit, side, beyond):
    comparison = RuleTrial("input-layout", "", spread(side * limit, rounding))
    assert bool(breaches([comparison], POINT, rounding, max_error)) == beyond


@both_sides
def test_a_zero_cotangent_may_give_only_noise(side, beyond):
    assert (
        bool(breaches([RuleTrial("zero", "", spread(side * 1e-9, noise=1e-9))], POINT, FLOAT64, 1)) == beyond
    )


@pytest.mark.parametrize(
    ("rounding", "size", "expected"),
    [
        (FLOAT64, UNDER * 2**-40, "rounding"),
        (FLOAT64, OVER * 2**-40, "unclear"),
        (FLOAT64, UNDER * 2**-14, "unclear"),
        (FLOAT64, OVER * 2**-14, "gross"),
        (FLOAT32, UNDER * 2**-14, "rounding"),
        (FLOAT32, OVER * 2**-14, "gross"),
        (BFLOAT16, UNDER * 2**-3, "rounding"),
        (BFLOAT16, OVER * 2**-3, "gross"),
    ],
)
def test_repeats_reorder_or_race(rounding, size, expected):
    differ = spread(size, rounding)
    assert Variation(repeats(differ, differ, rounding), Arithmetic(rounding)).size(differ) == expected


@pytest.mark.parametrize(("how", "expected"), [("cast", "rounding"), ("noise", "gross")])
def test_only_a_seen_cast_widens_what_repeats_may_differ_by(how, expected):
    differ = spread(0.01)
    assert Variation(repeats(differ, differ), Arithmetic(FLOAT16, how)).size(differ) == expected


@both_sides
def test_generators_are_the_cause_if_pinning_them_helps_a_hundredfold(side, beyond):
    assert needs_pinning(repeats(spread(side * 100), spread(1))) == beyond


@both_sides
def test_a_random_backward_is_wrong_past_one_percent(side, beyond):
    variation = Variation(repeats(spread(side * 0.01), None), Arithmetic(FLOAT64))
    assert bool(variation.random_backward()) == beyond


@pytest.mark.parametrize(("chance", "is_state"), [(0.0, True), (1e-3 * UNDER, True), (1e-3 * OVER, False)])
def test_state_must_dwarf_what_changes_between_processes(chance, is_state):
    def traces(after_other):
        return [((1.0,),), ((after_other,),), ((1.0,),), ((1.0,),)]

    found = diagnose_state(POINT, traces(0.9), traces(0.9 * (1 - chance)), FLOAT32)
    assert bool(found) == is_state


@both_sides
def test_nothing_is_cleared_unless_a_gross_error_would_show(side, beyond):
    outcome = confirm(
        [Derivative(0, (InputResult(PLACE, 1.0, 1e-9, resolution=side * 0.2),))],
        POINT,
        1e-5,
        FLOAT64,
    )
    assert [found.verdict for found in outcome.findings] == ["inconclusive"] * beyond


SMOOTH = Anatomy(
    POINT, Setting(eps=1e-3), PLACE, 0, 0, 0.0, 1.0, 1.1, 1.0, scale=1.0, noise=1e-9, sigma=1e-12
)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, None),
        ({"vanished": True}, "roundoff"),
        ({"numerical": math.nan}, "truncation"),
        ({"noise": OVER * 0.1 / 4}, "roundoff"),
        ({"noise": UNDER * 0.1 / 4}, None),
        ({"mean_slope": 1.1}, "truncation"),
        ({"mean_slope": 1.1, "bend": (0.0, 1.0, 1 + OVER * 0.05)}, "kink"),
        ({"mean_slope": 1.1, "bend": (0.0, 1.0, 1 + UNDER * 0.05)}, "truncation"),
        ({"mean_slope": 1.1, "bend": (0.0, 1.0, 2.0), "stray": True}, None),
        ({"jump": (0.0, OVER * 5e-5)}, "kink"),
        ({"jump": (0.0, UNDER * 5e-5)}, None),
        ({"jump": (0.0, 1e-3), "sigma": OVER * 1e-3 / 12}, None),
        ({"steep": True}, "truncation"),
        ({"numerical": 1 + UNDER * 2e-5}, "approximation"),
        ({"numerical": 1 + OVER * 2e-5}, None),
    ],
)
def test_the_cause_of_a_failing_entry(changes, cause):
    assert cause_of(replace(SMOOTH, **changes), Arithmetic(FLOAT64), 1e-5) == cause


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        ("Jacobian mismatch for output 0 with respect to input 0,\nnumerical:", "mismatch"),
        ("Jacobian computed with forward mode mismatch for output 0 with respect to input 0,", "other-check"),
        ("Numerical gradient for function expected to be zero", "mismatch"),
        ("Backward is not reentrant, i.e., running backward with same input", "not-reentrant"),
        ("backward not multiplied by grad_output", "other-check"),
    ],
)
def test_stocks_messages(message, outcome):
    assert read_stock_error(message).outcome == outcome


@pytest.mark.parametrize(
    ("kind", "name", "message", "spoils"),
    [
        ("exception", "ValueError", "bad shape", False),
        ("exception", "MemoryError", "", True),
        ("exception", "RuntimeError", "CUDA error: misaligned address", True),
        ("signal", "SIGABRT", "", True),
    ],
)
def test_what_spoils_a_worker(kind, name, message, spoils):
    assert Failure(kind, "forward", message, name).spoils_worker == spoils
