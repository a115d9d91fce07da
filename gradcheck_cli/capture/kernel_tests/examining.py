"""Judges each kernel on a test's tape, in the test's own process."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from gradcheck_cli.capture.call_log import KernelDraft
from gradcheck_cli.capture.kernel_tests.assertion import Assertion
from gradcheck_cli.capture.kernel_tests.comparing import OTHER_NUMBERS, JudgedSide, KernelComparison
from gradcheck_cli.capture.kernel_tests.explaining import RoundingExplanation, failed_comparison
from gradcheck_cli.capture.kernel_tests.layouts import equal_layouts
from gradcheck_cli.capture.kernel_tests.outputs import deepest_outputs, steps_of
from gradcheck_cli.capture.kernel_tests.pairing import Pair, best_pair, gives_its_own_gradients
from gradcheck_cli.capture.kernel_tests.sides import Side, sides_behind
from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.torch_settings import undisturbed
from gradcheck_cli.checks.failures import own_failure
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.checks.intent import way_in_advice
from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.decision import decide, settle
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Status
from gradcheck_cli.results.phrases import listed, round_up_to_two_digits
from gradcheck_cli.rounding.tolerances import GROSS_ERROR
from gradcheck_cli.tape.entries import Kind, Value
from gradcheck_cli.tape.recording import Tape
from gradcheck_cli.tape.replay import Replay

_MOST_SIDES = 12  # of one kernel in one test, apart from those that repeat another
_TOO_LARGE = Obligation("reference", Status.FAILED, "the test is too large to run again in float64")

# Gives a kernel's blank plan the user's options. Returns None for a kernel that is not to be judged.
Adapt = Callable[[OpPlan], OpPlan | None]


@dataclass
class Examined:
    """One kernel of a test."""

    draft: KernelDraft
    side: Side
    call: LiveCall | None  # the kernel's side as a function, for the probes


def why_nothing_to_judge(tape: Tape) -> str:
    """Returns why `examine` found no kernel in the test, as a clause."""
    if tape.gave_up:
        return tape.gave_up
    if not tape.backwards:
        return "it ran no backward pass"
    return "no custom op or compiled function took part in its backward pass"


def examine(
    tape: Tape, error: BaseException | None, adapt: Adapt, *, thorough: bool, judged: int = 0
) -> list[Examined]:
    """Judges the kernels of a test that has passed, or has failed with `error`.

    Without `thorough`, only what may explain the failure is looked into. The first `judged` backward passes
    were those of an earlier subtest.
    """
    with undisturbed():
        return _KernelTest(tape, Assertion.of(error) if error else None, adapt, thorough).examine(judged)


class _KernelTest:
    """A finished test, as the sides on its tape."""

    def __init__(self, tape: Tape, failure: Assertion | None, adapt: Adapt, thorough: bool) -> None:
        self._tape, self._failure, self._adapt, self._all_of_it = tape, failure, adapt, thorough
        sides = [Side(backward.roots, backward.position, backward) for backward in tape.backwards]
        asserted = filter(None, map(tape.known_value, failure.tensors if failure else ()))
        self._unfinished = sides_behind(asserted, len(tape.calls))
        self._sides = [side for side in (*sides, *self._unfinished) if side.inputs]
        self._steps_of = functools.cache(steps_of)
        self._partners: set[Side] = set()

    def examine(self, judged: int) -> list[Examined]:
        """Returns each kernel, or only those at fault if the test failed on comparing some."""
        by_kernel: dict[str, list[Side]] = {}
        earlier = self._tape.backwards[:judged]
        for side in self._kernel_sides([side for side in self._sides if side.backward not in earlier]):
            by_kernel.setdefault(side.kernel_name, []).append(side)
        # What is compiled may be another kernel's plain side.
        ordered = sorted(by_kernel.items(), key=lambda entry: not entry[1][0].calls_of(Kind.CUSTOM))
        examined = [found for name, sides in ordered if (found := self._examine_kernel(name, sides))]
        at_issue = [each for each in examined if each.draft.is_about_failure]
        return at_issue or examined

    def _kernel_sides(self, among: Sequence[Side]) -> list[Side]:
        """Returns the distinct sides with a kernel, led by any whose result the failed assertion names."""
        sides = [side for side in among if side.kernels]
        differentiated = {call for side in sides if side.backward for call in side.kernels}
        if len(self._tape.backwards) > 1:  # so the sides with a backward have their partners
            sides = [side for side in sides if side.backward or not differentiated.issuperset(side.kernels)]
        distinct = list(filter(self._is_in_failure, sides))
        for side in sides:
            if side not in distinct and not any(_repeats(side, other) for other in distinct):
                distinct.append(side)
        return distinct

    def _is_in_failure(self, side: Side) -> bool:
        """Whether the test failed on this side: its backward raised, or the assertion holds its results."""
        if self._failure is None or side.has_raised:
            return self._failure is not None
        operands = self._failure.tensors
        gradients = list(side.backward.gradients.values()) if side.backward else []
        asserted = (root for other in self._unfinished if other.kernels for root in other.roots)
        is_output = not side.made.isdisjoint(asserted)
        return is_output or any(equal_layouts(g, t) for g in gradients if not g.is_sparse for t in operands)

    def _examine_kernel(self, name: str, sides: list[Side]) -> Examined | None:
        if (wanted := self._adapt(OpPlan(name, OpSource(), op_names=(name, *name.split("+"))))) is None:
            return None
        plan, started = wanted.started(), time.monotonic()
        judged: list[JudgedSide] = []
        for side in sides[:_MOST_SIDES]:
            if side not in self._partners and (each := self._judge_side(side, plan)):
                judged.append(each)
                if not self._all_of_it and (each.explaining_fix or any(f.defect for f in each.findings)):
                    break
        if not judged:
            return None
        if len(sides) > _MOST_SIDES:
            why = f"only the first {_MOST_SIDES} in a test are checked"
            judged[0].obligations.append(Obligation("the later backward passes", Status.CURTAILED, why))
        is_in_failure = any(self._is_in_failure(each.side) for each in judged)
        result = self._result(judged, plan, is_in_failure)
        chosen = max(judged, key=lambda each: (bool(each.findings), each.needs_gradient))
        call = _as_call(chosen.side, chosen.replay) if chosen.replay else None
        is_unexplained = is_in_failure and not any(each.explaining_fix for each in judged)
        has_overwritten = any(each.changed_the_other_side for each in judged)
        draft = KernelDraft(
            replace(result, seconds=round(time.monotonic() - started, 2)),
            replace(wanted, device=str(result.device), dtypes=(own_dtype(call) if call else "float64",)),
            is_in_failure,
            chosen.side.kernel_key,
            needs_probes=self._all_of_it or is_unexplained,
            needs_gradient=chosen.needs_gradient and (is_in_failure or not self._failure or self._all_of_it),
            in_place_counts=has_overwritten if self._failure else self._all_of_it,
        )
        return Examined(draft, chosen.side, call)

    def _judge_side(self, side: Side, plan: OpPlan) -> JudgedSide | None:
        """Compares the side with its plain partner, or else readies it for finite differences."""
        judged = JudgedSide(side)
        try:
            if not side.has_raised and (pair := best_pair(side, self._sides, self._steps_of)):
                self._partners.add(pair.plain)
                if (no_reference := self._compare(judged, pair, plan)) is None:
                    return judged
                judged = JudgedSide(side, changed_the_other_side=judged.changed_the_other_side)
                judged.notes.append(no_reference)
            if side.is_plain:
                return None  # compiled, with nothing to compare it with
            self._prepare_finite_differences(judged)
        except OutOfTime:
            why = f"the budget of {plan.budget or 0:g} s ran out"
            judged.obligations.append(Obligation("reference", Status.CUT, why))
        except torch.cuda.OutOfMemoryError:
            judged.obligations.append(_TOO_LARGE)
        except Exception as error:
            if spoils_process(type(error).__name__, str(error)):
                raise
            judged.findings.append(own_failure("comparison of the test's two sides"))
        return judged

    def _compare(self, judged: JudgedSide, pair: Pair, plan: OpPlan) -> str | None:
        """Compares the pair. Returns why the plain side cannot serve as a reference, if so."""
        comparison, failure = KernelComparison(pair, plan), self._failure
        failed = failure and failed_comparison(pair, failure)
        judged.replay = pair.kernel_replay
        judged.changed_the_other_side = any(e.has_changed for e in pair.shared) or not pair.has_one_cotangent
        if pair.distance > GROSS_ERROR and not failed and not self._found_close(pair):
            return "The test's other side computes a different function, so it is no reference."
        if not comparison.fits_in_memory:
            judged.obligations.append(_TOO_LARGE)
            return None
        if not attempt(pair.plain_side_repeats):
            return "The plain version gave other numbers when it was run again, so it is no reference."
        comparison.judge(judged)
        if any(found.defect for found in judged.findings) and pair.has_other_inputs:
            return "The kernel and the plain version were given different tensors."
        if pair.unmatched:
            judged.needs_gradient = True
            judged.notes.append(f"The plain version has no gradient for {listed(pair.unmatched, 3)}.")
        if failure and failed and not (judged.findings or judged.changed_the_other_side):
            explanation = RoundingExplanation(comparison, failure, failed)
            found, judged.explaining_fix = explanation.explanation(judged.compared[0])
            judged.findings.append(found)
        return None

    def _found_close(self, pair: Pair) -> bool:
        """Whether the test has asked torch if the outputs are close, and was not told no."""

        def origins(value: Value) -> Iterator[Value]:
            yield value
            if value.producer and len(value.producer.inputs) == 1:
                yield from origins(value.producer.inputs[0])

        answers = [
            answer
            for match in pair.outputs
            for values, answer in self._tape.found_close
            if {match.kernel.value, match.plain.value} <= {o for value in values for o in origins(value)}
        ]
        return bool(answers) and all(answers)

    def _prepare_finite_differences(self, judged: JudgedSide) -> None:
        side, steps = judged.side, deepest_outputs(self._steps_of(judged.side))
        replay = Replay(side.inputs, [step.value for step in steps], side.end)
        judged.replay, judged.needs_gradient = replay, True
        if not (side.has_raised or attempt(lambda: gives_its_own_gradients(side, replay, steps))):
            judged.obligations.append(Obligation("the test's own call", Status.FAILED, OTHER_NUMBERS))
        judged.notes.append("No plain version confirms the gradient, so finite differences were used.")

    def _result(self, judged: Sequence[JudgedSide], plan: OpPlan, is_in_failure: bool) -> OpResult:
        side, fixes = judged[0].side, [each.explaining_fix for each in judged if each.explaining_fix]
        found = [
            replace(f, location=f.location or side.defined_at, seed=None) for j in judged for f in j.findings
        ]
        findings = settle([each for each in found if not plan.allows(each)])
        if self._failure and not (fixes or any(each.defect for each in findings)):
            findings.insert(0, _unexplained(self._failure, is_in_failure))
            fixes = [Fix("Start from the test's own error.")]
        elif findings and findings[0].defect is not False:
            advice = advice_for(findings[0]).advice, way_in_advice(plan, findings[0])
            fixes = [Fix(" ".join(filter(None, advice)))]
        resolutions = [each.resolution for each in judged if each.resolution]
        result = OpResult(
            side.kernel_name,
            "pass",
            None,
            False,
            findings,
            fix=next(iter(fixes), None),
            reproduce=plan.reproduce,
            device=str(side.tensors[0].device),
            notes=list(dict.fromkeys(note for each in judged for note in each.notes)),
            resolution=round_up_to_two_digits(max(resolutions)) if resolutions else None,
            declared_at=side.backward.location if side.backward else getattr(self._failure, "location", None),
            checked=["reference"] if any(each.compared for each in judged) else [],
            allowed=settle([each for each in found if plan.allows(each)]),
        )
        result = decide(result, (owed for each in judged for owed in each.obligations))
        return result if result.defect is False else replace(result, resolution=None)


def _unexplained(failure: Assertion, is_about_kernel: bool) -> Finding:
    summary = "The test's failure is not about this kernel's outputs or gradients."
    if is_about_kernel:
        summary = "Nothing that was found about this kernel explains why the test failed."
    found = Finding("inconclusive", None, None, summary, [f"It failed with {failure.message}"])
    return replace(found, location=failure.location, conditions={"subject": "failure"})


def _as_call(side: Side, replay: Replay) -> LiveCall:
    """Returns the kernel's side as a gradcheck call, which workers can take."""
    replay.name_as(side.kernel_name, side.names)
    # The probes find out for themselves whether a backward fills `.grad`.
    return LiveCall.bind("gradcheck", (replay, tuple(side.tensors)), {})


def _repeats(side: Side, other: Side) -> bool:
    """Whether both make the same calls on the same tensors, with the same cotangents."""
    if not (side.backward and other.backward) or side.whole.sources != other.whole.sources:
        return False
    calls = [
        [(call.name, _plain_arguments(call.args)) for call in each.whole.calls] for each in (side, other)
    ]
    cotangents = zip(side.backward.cotangents, other.backward.cotangents, strict=False)
    return calls[0] == calls[1] and all(equal_layouts(first, second) for first, second in cotangents)


def _plain_arguments(args: Sequence[object]) -> list[object]:
    return [each for each in args if isinstance(each, int | float | str | torch.dtype)]
