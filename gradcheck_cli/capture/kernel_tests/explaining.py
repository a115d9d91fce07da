"""Says why a test fails although its kernel is right, how often it would, and which tolerances fit."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcheck_cli.capture.kernel_tests.assertion import Assertion
from gradcheck_cli.capture.kernel_tests.comparing import REPEATS, KernelComparison
from gradcheck_cli.capture.kernel_tests.layouts import closest_layout, equal_layouts
from gradcheck_cli.capture.kernel_tests.pairing import Pair
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.reference.assertions import assertion as line_to_paste
from gradcheck_cli.checks.reference.assertions import tightest_tolerance
from gradcheck_cli.checks.reference.data import Compared, Need, ResultReading
from gradcheck_cli.checks.reference.probes.tolerances import need_of
from gradcheck_cli.numerics.error_bars import NOISIER
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.ops.tensors import largest_gap
from gradcheck_cli.results.model import Finding, Fix, Tolerance, Verdict
from gradcheck_cli.results.phrases import number, percent
from gradcheck_cli.rounding.tolerances import FEW_ULPS, NOISE_MARGIN

# The first half of the draws sets the tolerances, and the second tries them. A slow test gets fewer.
_FEWEST_DRAWS, _MOST_DRAWS = 6, 20
_SECONDS_TO_DRAW = 10.0
_LEAST_MOVE = 0.01  # of each input, for a draw that is as valid as the test's and rounds differently


@dataclass(frozen=True)
class FailedComparison:
    """The result that the failed assertion compared."""

    position: int  # among the outputs and then the gradients
    own: Tensor
    expected: Tensor  # laid out as `own` is


def failed_comparison(pair: Pair, failure: Assertion) -> FailedComparison | None:
    """Returns what the assertion compared, if that is one result of both sides."""
    results = [*((match.kernel.numbers, match.plain.numbers) for match in pair.outputs), *pair.gradients]
    for operands in failure.operands:
        for position, (own, theirs) in enumerate(results):
            if own is None or theirs is None or not all(_holds(operands, each) for each in (own, theirs)):
                continue
            layout = closest_layout(theirs, own)
            expected = layout.keeping_dtype(theirs) if layout else theirs
            if (gap := largest_gap(own, expected)) and not _compares_something_else(failure.operands[0], gap):
                return FailedComparison(position, own, expected)
    return None


def _holds(operands: list[Tensor], result: Tensor) -> bool:
    return any(equal_layouts(result, operand) for operand in operands)


def _compares_something_else(innermost: list[Tensor], gap: float) -> bool:
    """Whether the helper's two tensors lie much further apart, as when the test has scaled one."""
    if len(innermost) != 2 or innermost[0].shape != innermost[1].shape:
        return False
    return largest_gap(innermost[0], innermost[1].to(innermost[0].device)) > NOISE_MARGIN * gap


class RoundingExplanation:
    """Measures how often a right kernel fails its test, and which tolerances would fit."""

    def __init__(self, comparison: KernelComparison, failure: Assertion, failed: FailedComparison) -> None:
        self._comparison, self._failed = comparison, failed
        self._sides = comparison.call.sides()
        self._failures: list[bool] = []  # whether each nearby draw fails the test
        self._tolerances: list[Tolerance] = []  # that fit each result
        self._tried: list[list[Need]] = []  # how each result fared with those, on each fresh draw
        self._tolerance = failure.tolerance
        if self._tolerance and not self._fails(failed.own, failed.expected):
            self._tolerance = None  # so the test's rule is another

    def _fails(self, own: Tensor, expected: Tensor) -> bool:
        """Whether these break the test's tolerances, or where those are unknown, differ as much as it saw."""
        if self._tolerance is None:
            return largest_gap(own, expected) >= largest_gap(self._failed.own, self._failed.expected)
        return not bool(torch.isclose(own.double(), expected.double(), *self._tolerance).all())

    def _try_nearby_draws(self) -> None:
        """Runs both sides on inputs moved slightly, counts the failures, and fits and tries tolerances."""
        comparison, sides, at = self._comparison, self._sides, self._failed.position
        move, needs = max(_LEAST_MOVE, FEW_ULPS * comparison.rounding.eps), list[list[Need]]()
        draws, started = _MOST_DRAWS, time.monotonic()
        for draw in range(_MOST_DRAWS + 1):
            tensors = nudged(sides.tensors, move, 1009 * draw) if draw else sides.tensors
            if draw > draws or (own := comparison.rerun(replace(comparison.call, tensors=tensors))) is None:
                return
            expected = sides.plain.results(tensors, sides.cotangents)
            if draw:
                self._failures.append(self._fails(own[at], expected[at]))
            else:
                own[at], expected[at] = self._failed.own, self._failed.expected
                draws = min(draws, max(_FEWEST_DRAWS, int(_SECONDS_TO_DRAW / (time.monotonic() - started))))
            rows = [
                (name, a, b) for (name, _), a, b in zip(sides.labels, own, expected, strict=True) if a.numel()
            ]
            if draw <= draws // 2:
                needs.append([need_of(*row) for row in rows])
                self._tolerances = [tightest_tolerance(column) for column in zip(*needs, strict=True)]
            else:
                pairs = zip(rows, self._tolerances, strict=True)
                self._tried.append([need_of(*row, (fit.rtol, fit.atol)) for row, fit in pairs])

    def explanation(self, compared: Compared) -> tuple[Finding, Fix]:
        comparison, failed = self._comparison, self._failed
        name, place = self._sides.labels[failed.position]
        reading = next(each for each in compared.readings if each.name == name)
        self._try_nearby_draws()
        failing, drawn = sum(self._failures), len(self._failures)
        rule = "the test fails" if self._tolerance else "the difference is as large"
        lines = [self._difference(name), self._errors(reading)]
        if drawn > 0:
            luck = ", so these inputs were unlucky" if 2 * failing < drawn else ""
            lines.append(f"On inputs moved slightly at random, {rule} in {failing} of {drawn} tries{luck}.")
        cause, reason = self._cause(reading, lines)
        verdict: Verdict = "nondeterminism" if cause == "reordering" else "precision"
        summary = f"The kernel's {name} is right. {reason}"
        return finding(verdict, cause, summary, lines, comparison.point, place), self._fix(cause)

    def _difference(self, name: str) -> str:
        gap = number(largest_gap(self._failed.own, self._failed.expected), 2)
        said = f"The kernel and the plain version differ by up to {gap} in the {name}"
        if self._tolerance is None:
            return f"{said}."
        rtol, atol = map(number, self._tolerance)
        return f"{said}, and the test allows rtol={rtol}, atol={atol}."

    def _errors(self, reading: ResultReading) -> str:
        if reading.resolution is None:
            return "In float64 it is zero, so each side holds only its own rounding."
        own, plain = percent(reading.relative_error), percent(reading.native_relative_error)
        return (
            f"Against float64, the kernel is {own} off and the plain version {plain}. Rounding explains that."
        )

    def _cause(self, reading: ResultReading, lines: list[str]) -> tuple[str, str]:
        """Returns the cause and the reason in words. For sums that reorder it adds a line of evidence."""
        comparison, failed = self._comparison, self._failed
        failing = REPEATS
        if len(comparison.repeats) > 1:
            failing = comparison.count_repeats(lambda run: self._fails(run[failed.position], failed.expected))
        if failing < REPEATS:
            lines.insert(1, f"On the same inputs its last bits change, and {failing} of {REPEATS} runs fail.")
            return "reordering", "Its sums change their order, and the test is too tight for that."
        if reading.on_jumps:
            return "kink", "Some entries lie on a kink or a tie, where either value is valid."
        if reading.native_relative_error > NOISIER * reading.relative_error:
            return "roundoff", "The plain version is the noisier one."
        cause = "roundoff" if reading.format == comparison.rounding else "downcast"
        return cause, f"The test asks for more than {reading.format.name} can give."

    def _fix(self, cause: str) -> Fix:
        if not self._tried:
            return Fix(
                "Compute the plain version in float32, and loosen the tolerance to the difference found."
            )
        columns = list(zip(*self._tried, strict=True))
        tolerances = [
            replace(tolerance, detects=max((need.detects for need in column if need.detects), default=None))
            for tolerance, column in zip(self._tolerances, columns, strict=True)
        ]
        lines = [
            line_to_paste(tolerance, column[0]) for tolerance, column in zip(tolerances, columns, strict=True)
        ]
        kinks = " Better still, keep the inputs away from the kinks." if cause == "kink" else ""
        return Fix(
            f"Compare with these tolerances.{kinks}",
            passed=sum(all(need.passed for need in draw) for draw in self._tried),
            tried=len(self._tried),
            call="\n".join(lines),
            tolerances=tolerances,
        )
