"""Says why a test fails although its kernel is right, how often it would, and which tolerances fit."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcheck_cli.capture.kernel_tests.assertion import Assertion
from gradcheck_cli.capture.kernel_tests.comparing import REPEATS, Comparing, Evidence
from gradcheck_cli.capture.kernel_tests.layouts import layouts_of_twin
from gradcheck_cli.capture.kernel_tests.pairing import Pair
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.reference.assertions import assertion as line_to_paste
from gradcheck_cli.checks.reference.assertions import tightest_tolerance
from gradcheck_cli.checks.reference.data import Need, ResultReading
from gradcheck_cli.checks.reference.probes.tolerances import need_of
from gradcheck_cli.numerics.error_bars import NOISIER
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.ops.tensors import largest_gap
from gradcheck_cli.results.model import Finding, Fix, Tolerance
from gradcheck_cli.results.phrases import number, percent
from gradcheck_cli.rounding.tolerances import FEW

# The first half of the draws sets the tolerances, and the second tries them. A slow test gets fewer.
_FEWEST_DRAWS, _MOST_DRAWS = 6, 20
_SECONDS_TO_DRAW = 10.0
_LEAST_MOVE = 0.01  # of each input, for a draw that is as valid as the test's and rounds differently


@dataclass(frozen=True)
class Complaint:
    """The result that the failed assertion compared."""

    position: int  # among the outputs and then the gradients
    own: Tensor
    expected: Tensor  # laid out as `own` is


def complaint_about(pair: Pair, failure: Assertion) -> Complaint | None:
    """Returns what the assertion compared, if that is one result of both sides."""
    results: list[tuple[Tensor | None, Tensor | None]] = [
        *((match.kernel.numbers, match.plain.numbers) for match in pair.outputs),
        *((pair.kernel.gradients[twin.kernel], pair.plain.gradients[twin.plain]) for twin in pair.twins),
    ]
    for operands in failure.operands:
        for position, (own, theirs) in enumerate(results):
            if own is None or theirs is None or not all(_holds(operands, each) for each in (own, theirs)):
                continue
            if position < len(pair.outputs):
                theirs = pair.outputs[position].layout.keeping_dtype(theirs)
            else:
                theirs = pair.twins[position - len(pair.outputs)].layout.undone(theirs, own)
            if (gap := largest_gap(own, theirs)) and not _compares_something_else(failure.operands[0], gap):
                return Complaint(position, own, theirs)
    return None


def _holds(operands: list[Tensor], result: Tensor) -> bool:
    return any(layouts_of_twin(result, operand) for operand in operands)


def _compares_something_else(innermost: list[Tensor], gap: float) -> bool:
    """Whether the helper's two tensors lie much further apart, as when the test has scaled one."""
    if len(innermost) != 2 or innermost[0].shape != innermost[1].shape:
        return False
    return largest_gap(innermost[0], innermost[1].to(innermost[0].device)) > FEW * gap


class Explaining:
    def __init__(self, comparing: Comparing, failure: Assertion, complaint: Complaint) -> None:
        self._comparing, self._complaint = comparing, complaint
        self._sides = comparing.call.sides()
        self._failures: list[bool] = []  # whether each nearby draw fails the test
        self._tolerances: list[Tolerance] = []  # that fit each result
        self._tried: list[list[Need]] = []  # how each result fared with those, on each fresh draw
        self._tolerance = failure.tolerance
        if self._tolerance and not self._fails(complaint.own, complaint.expected):
            self._tolerance = None  # so the test's rule is another

    def _fails(self, own: Tensor, expected: Tensor) -> bool:
        """By the test's own tolerances, or else by an error as large as the one that failed it."""
        if self._tolerance is None:
            return largest_gap(own, expected) >= largest_gap(self._complaint.own, self._complaint.expected)
        return not bool(torch.isclose(own.double(), expected.double(), *self._tolerance).all())

    def _try_nearby_draws(self) -> None:
        comparing, sides, at = self._comparing, self._sides, self._complaint.position
        move, needs = max(_LEAST_MOVE, FEW * comparing.rounding.eps), list[list[Need]]()
        draws, started = _MOST_DRAWS, time.monotonic()
        for draw in range(_MOST_DRAWS + 1):
            tensors = nudged(sides.tensors, move, 1009 * draw) if draw else sides.tensors
            if draw > draws or (own := comparing.rerun(replace(comparing.call, tensors=tensors))) is None:
                return
            expected = sides.plain.results(tensors, sides.cotangents)
            if draw:
                self._failures.append(self._fails(own[at], expected[at]))
            else:
                own[at], expected[at] = self._complaint.own, self._complaint.expected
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

    def explanation(self, evidence: Evidence) -> tuple[Finding, Fix]:
        comparing, complaint = self._comparing, self._complaint
        name, place = self._sides.labels[complaint.position]
        reading = next(each for each in evidence.compared[0].readings if each.name == name)
        self._try_nearby_draws()
        failing, drawn = sum(self._failures), len(self._failures)
        rule = "fails the test" if self._tolerance else "is as large"
        lines = [self._difference(name), self._errors(reading)]
        if drawn > 0:
            luck = ", so this was an unlucky draw" if 2 * failing < drawn else ""
            lines.append(
                f"On inputs moved slightly at random, it {rule} in {failing} of {drawn} draws{luck}."
            )
        verdict, cause, summary = self._cause(name, reading, lines)
        found = finding(verdict, cause, summary, lines, comparing.point, place)  # type: ignore[arg-type]
        return found, self._fix(cause)

    def _difference(self, name: str) -> str:
        gap = number(largest_gap(self._complaint.own, self._complaint.expected), 2)
        asked = ""
        if self._tolerance:
            asked = (
                f", and the test allows rtol={number(self._tolerance[0])}, atol={number(self._tolerance[1])}"
            )
        return f"The two sides differ by up to {gap} in the {name}{asked}."

    def _errors(self, reading: ResultReading) -> str:
        if reading.resolution is None:
            return "In float64 it is zero, so each side holds only its own rounding."
        own, plain = percent(reading.relative_error), percent(reading.native_relative_error)
        return (
            f"Against float64, the kernel is {own} off and the plain version {plain}. Rounding explains that."
        )

    def _cause(self, name: str, reading: ResultReading, lines: list[str]) -> tuple[str, str, str]:
        runs, at = self._comparing.repeats, self._complaint.position
        outcomes = [self._fails(run[at], self._complaint.expected) for run in runs]
        if len(runs) > 1 and not all(outcomes):
            failing = sum(outcomes[1:]) + outcomes[0] * (REPEATS - len(runs) + 1)
            lines.append(
                f"On the same inputs its last bits change, and it fails in {failing} of {REPEATS} runs."
            )
            return (
                "nondeterminism",
                "reordering",
                f"The {name} is right. Its sums change their order, and the test is too tight for that.",
            )
        if reading.on_jumps:
            return (
                "precision",
                "kink",
                f"The {name} is right. Some entries lie on a kink or a tie, where either value is.",
            )
        if reading.native_relative_error > NOISIER * reading.relative_error:
            return (
                "precision",
                "roundoff",
                f"The kernel's {name} is right. The plain version is the noisier one.",
            )
        cause = "roundoff" if reading.format == self._comparing.rounding else "downcast"
        return (
            "precision",
            cause,
            f"The kernel's {name} is right. The test asks for more than {reading.format.name} can give.",
        )

    def _fix(self, cause: str) -> Fix:
        if not self._tried:
            return Fix(
                "Compute the plain version in float32, and loosen the tolerance to the difference above."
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
