"""A claim says only what was measured, and advice fits the finding and the way in."""

from dataclasses import replace
from typing import get_args

import pytest

from gradcheck_cli.checks.contract.data import RuleTrial
from gradcheck_cli.checks.contract.judge import diagnose_breaches
from gradcheck_cli.checks.derivative.data import Discrepancy, ErrorPattern
from gradcheck_cli.checks.derivative.judge import diagnose_discrepancy
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.checks.intent import way_in_advice
from gradcheck_cli.isolation.messages import Failure, Place, Point, Spread
from gradcheck_cli.plans.plan import OpPlan, OpSource, WayIn
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.catalog import ENTRIES
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.rounding.formats import FLOAT64
from tests.report.samples import WRONG

POINT = Point(1, "float64", 0)
X = Place("x", 0, [2])


def claim(analytic, slope, pattern, bar=1e-9):
    proven = abs(analytic - slope) - bar
    found = Discrepancy(
        place=X, value=0.5, coordinate=2, output=0, analytic=analytic, slope=slope, bar=bar, scale=1.0,
        proven=proven, format=FLOAT64, pattern=pattern or ErrorPattern("other"),
    )  # fmt: skip
    return diagnose_discrepancy(POINT, found, 1e-5).summary


@pytest.mark.parametrize(
    ("analytic", "slope", "pattern", "words"),
    [
        (1.5, 1, ErrorPattern("factor", 1.5), "The gradient of x is 1.5 times too large."),
        (1.5, 1, ErrorPattern("factor", 1.5, scope="terms"), "A term of the gradient of x is 1.5 times"),
        (-1, 1, ErrorPattern("sign", -1.0, 1, 12, scope="elements"), "wrong sign in 1 of its 12 elements."),
        (0, 1, ErrorPattern("zero", 0.0), "The gradient of x is zero"),
        (0, 1, ErrorPattern("zero", 0.0, scope="terms"), "A term of the gradient of x is missing."),
        (0.84, 0.5, None, "The gradient of x is 68% off at x[2]."),
        (1, 1e-12, None, "The gradient of x is wrong at x[2]."),
    ],
)
def test_the_claim_follows_the_measurement(analytic, slope, pattern, words):
    assert words in claim(analytic, slope, pattern)


def test_wide_error_bars_make_the_figure_rough():
    assert claim(1.123, 1, None, bar=0.05).endswith("is about 12% off at x[2].")
    assert claim(1.234, 1, ErrorPattern("factor", 1.234), bar=0.05).endswith("is about 1.2 times too large.")


def advice_on_layout(**trial):
    found = diagnose_breaches(POINT, [RuleTrial("cotangent-layout", "", **trial)], FLOAT64, 1e-5)
    return advice_for(found).advice


def test_only_a_kernel_is_told_to_call_contiguous():
    spread = Spread(1.0, 1.0, FLOAT64, "backward", X)
    view = Failure("exception", "backward", "view size is not compatible with input", "RuntimeError")
    assert ".contiguous()" in advice_on_layout(spread=spread, in_kernel=True)
    assert ".contiguous()" not in advice_on_layout(spread=spread)
    assert advice_on_layout(failure=view).startswith("Use reshape in place of view")


@pytest.mark.parametrize("way_in", get_args(WayIn))
def test_only_a_spec_hears_of_spec_keys(way_in):
    plan = OpPlan("op", OpSource(), way_in=way_in)
    plain = [Finding(entry.verdict, entry.cause, entry.defect, "", input="x") for entry in ENTRIES]
    variants = {}, {"rule": "surrogate"}, {"size": Size(1e-3)}, {"conditions": {"too_noisy": True}}
    findings = [replace(found, **changes) for found in plain for changes in variants]
    text = " ".join(f"{advice_for(found).advice} {way_in_advice(plan, found)}" for found in findings)
    for words in ("spec", "checks: [", "max_error: ", "allow: [", "surrogate: ", "timeout: "):
        assert (words in text) == (way_in == "spec"), words
    assert ("No tolerance will help" in text) == (way_in != "scan")


def test_a_finding_in_a_scan_has_one_place_with_its_call():
    found = replace(WRONG.findings[0], code_at="ops.py:7", location="train.py:40", module="blocks.0")
    text = op_section(replace(WRONG, findings=[found]))
    assert "Where       ops.py:7, called at train.py:40, in module blocks.0\n" in text
