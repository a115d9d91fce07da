"""Compares a kernel's results in a test with its plain side, computed again in float64 with error bars."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradcheck_cli.capture.kernel_tests.pairing import Pair, gives_its_own_gradients
from gradcheck_cli.capture.kernel_tests.sides import Side
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.reference import judge
from gradcheck_cli.checks.reference.data import Compared
from gradcheck_cli.checks.reference.probes.finished_call import FinishedCall, compare_call
from gradcheck_cli.checks.reference.probes.sides import working_format
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.closeness import equal_up_to_rounding, relative_difference
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.ops.tensors import as_real, dtype_name, signed_like
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.model import Finding, Fix, Obligation, Status
from gradcheck_cli.tape.copies import memory_of
from gradcheck_cli.tape.replay import Replay

REPEATS = 20
OTHER_NUMBERS = "the kernel did not give the test's numbers when it was run again"
_RANDOM = "a random grad_output"
_UNLIKE = "Run again on the same numbers, the kernel did not give what it gave in the test."
_COPIES_OF_A_RESULT = 16  # in float64, that a comparison holds
_LEAST_OF_EACH_SIGN = 0.25  # a cotangent with this share is as good as a random one


@dataclass
class JudgedSide:
    """What was found on one kernel side of a test."""

    side: Side
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    obligations: list[Obligation] = field(default_factory=list)
    compared: list[Compared] = field(default_factory=list)  # the test's own values first
    resolution: float | None = None
    replay: Replay | None = None  # for the probes
    needs_gradient: bool = False  # no plain version confirms all of it
    explaining_fix: Fix | None = None  # if the kernel is right, and rounding explains the test's failure
    changed_the_other_side: bool = False


class KernelComparison:
    def __init__(self, pair: Pair, plan: OpPlan) -> None:
        self.pair, self.plan, kernel = pair, plan, pair.kernel
        tensors = [kernel.tensors[common.kernel] for common in pair.shared]
        outputs = [match.kernel.numbers for match in pair.outputs]
        self.rounding = working_format([*tensors, *outputs])
        narrowest = max((*tensors, *outputs), key=lambda tensor: torch.finfo(tensor.dtype).eps)
        self.point = Point(1, dtype_name(narrowest.dtype), 0, by_reference=True)
        cotangents = [match.kernel.cotangent for match in pair.outputs]
        names = [kernel.names[common.kernel] for common in pair.shared]
        results = [*outputs, *(own for own, _ in pair.gradients if kernel.backward)]
        self.call = FinishedCall(self._plain_in_time, tensors, names, cotangents, results, pair.run_kernel)

    def _plain_in_time(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self.plan.seconds_left <= 0:
            raise OutOfTime
        return self.pair.run_plain(*tensors)

    @property
    def fits_in_memory(self) -> bool:
        """Whether the float64 run has room. The host needs a margin, since it kills a process that is out."""
        made = sum(value.shape.numel() for value in self.pair.plain.made if value.shape and not value.base)
        ends = sum(each.numel() for each in (*self.call.tensors, *self.call.results) if each is not None)
        needed = torch.float64.itemsize * (made + _COPIES_OF_A_RESULT * ends)
        return needed < memory_of(device := self.call.tensors[0].device) / (1 if device.type == "cuda" else 2)

    def rerun(self, call: FinishedCall) -> list[Tensor] | None:
        """Returns the kernel's outputs and gradients for this call, or None if it raises."""
        sides = call.sides()
        assert sides.rerun is not None
        return attempt(functools.partial(sides.rerun, call.tensors, sides.cotangents))

    @functools.cached_property
    def repeats(self) -> list[list[Tensor]]:
        """The kernel's results on the test's own tensors: the first, and each that differs from that."""
        generators, found = save_generators(), list[list[Tensor]]()
        for _ in range(REPEATS):
            restore_generators(generators)
            if (results := self.rerun(self.call)) is None:
                break
            if not found or relative_difference(found[0], results):
                found.append(results)
        return found

    def count_repeats(self, holds: Callable[[list[Tensor]], bool]) -> int:
        """Returns for how many of the REPEATS runs something holds."""
        first, *others = self.repeats
        return sum(map(holds, others)) + (REPEATS - len(others) if holds(first) else 0)

    def _defects(self, call: FinishedCall, judged: JudgedSide) -> list[Finding]:
        """Returns the defects that this call shows, and adds its readings to the side's."""
        compared = compare_call(call, self.point, self.plan.max_error)
        judged.compared.append(compared)
        judged.obligations += judge.obligations(compared)
        return judge.convictions(self.point, compared)

    def judge(self, judged: JudgedSide) -> None:
        """Compares the test's results, and those for random cotangents if its own may hide a fault."""
        pair, steps = self.pair, [match.kernel for match in self.pair.outputs]
        replays = attempt(lambda: gives_its_own_gradients(pair.kernel, pair.kernel_replay, steps))
        found = self._defects(self.call if replays else replace(self.call, kernel=None), judged)
        if (found or not replays) and (race := self._race(found)):
            found = [race]
        elif not replays:
            found = _led_by(_UNLIKE, found)
            judged.obligations.append(Obligation(_RANDOM, Status.FAILED, OTHER_NUMBERS))
        elif not found and not _is_random(self.call):
            found = self._on_random_cotangents(judged)
        judged.findings = found
        if not found:
            right = judge.confirm(self.point, judged.compared)
            judged.findings, judged.notes = list(right.findings), list(right.notes)
            judged.resolution = right.resolution

    def _on_random_cotangents(self, judged: JudgedSide) -> list[Finding]:
        cotangents = signed_like([match.kernel.numbers for match in self.pair.outputs], 0)
        call = replace(self.call, cotangents=cotangents)
        if (results := self.rerun(call)) is None:
            judged.obligations.append(Obligation(_RANDOM, Status.FAILED, "the kernel raised an error on it"))
            return []
        why = "The test's own hides it" if judged.side.backward else "The test failed before its backward"
        found = self._defects(replace(call, results=results), judged)
        return _led_by(f"This shows with {_RANDOM}. {why}.", found)

    def _race(self, in_test: list[Finding]) -> Finding | None:
        """Returns the finding that equal calls differ by more than rounding, and that some are wrong."""
        runs = self.repeats
        if all(equal_up_to_rounding(runs[0], other, self.rounding) for other in runs[1:]):
            return None
        sides = self.call.sides()
        expected = sides.plain.results(sides.tensors, sides.cotangents)
        worst = max(runs, key=lambda results: relative_difference(results, expected))
        wrong = self._defects(replace(self.call, results=worst, kernel=None), JudgedSide(self.pair.kernel))
        if not (proven := next((found for found in (*wrong, *in_test) if found.defect), None)):
            return None
        off = self.count_repeats(lambda results: not equal_up_to_rounding(results, expected, self.rounding))
        rate = f"It is wrong in {off} of {REPEATS} runs on the test's own tensors, each with the same seed."
        summary = "The kernel's results change from run to run, by more than rounding explains."
        found = finding(
            "nondeterminism", "race", summary, [rate, proven.summary], self.point, conditions={"rate": rate}
        )
        return replace(found, input=proven.input, element=proven.element)


def _led_by(said: str, findings: list[Finding]) -> list[Finding]:
    return [replace(found, evidence=[said, *found.evidence]) for found in findings]


def _is_random(call: FinishedCall) -> bool:
    """Whether the test has asked for every gradient, with cotangents that hide no more than random ones."""
    return all(result is not None for result in call.results) and all(
        u is not None
        and bool((u != 0).float().mean() > 1 - _LEAST_OF_EACH_SIGN**3)
        and _LEAST_OF_EACH_SIGN < float((as_real(u) < 0).float().mean()) < 1 - _LEAST_OF_EACH_SIGN
        for u in call.cotangents
    )
