"""From a test's tape to a draft verdict on each of its kernels."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch

from gradcheck_cli.capture.kernel_tests.assertion import Assertion
from gradcheck_cli.capture.kernel_tests.comparing import Comparing, Evidence
from gradcheck_cli.capture.kernel_tests.drafts import Draft
from gradcheck_cli.capture.kernel_tests.explaining import Explaining, complaint_about
from gradcheck_cli.capture.kernel_tests.layouts import layouts_of_twin
from gradcheck_cli.capture.kernel_tests.outputs import deepest_outputs
from gradcheck_cli.capture.kernel_tests.pairing import Pair, Pairing, Runnable, gives_its_own_gradients
from gradcheck_cli.capture.kernel_tests.sides import Side, sides_behind
from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.hook import LiveCall, unwatched
from gradcheck_cli.capture.live.torch_settings import tolerating_nondeterminism
from gradcheck_cli.checks.failures import own_failure
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.checks.intent import way_in_advice
from gradcheck_cli.isolation.messages import spoils_process
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.decision import decide, settle
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Status
from gradcheck_cli.results.phrases import listed, round_up_to_two_digits
from gradcheck_cli.rounding.tolerances import GROSS_ERROR
from gradcheck_cli.tape.entries import Kind, Value
from gradcheck_cli.tape.recording import Tape

MOST_SIDES = 12  # of one kernel in one test, apart from those that repeat another

PlanFor = Callable[[str], OpPlan | None]  # by the kernel's name; None for one that is not to be judged


@dataclass
class Examined:
    draft: Draft
    side: Side
    call: LiveCall | None  # the kernel's side as a function, for the probes


@dataclass
class _Judged:
    """One side of the test."""

    side: Side
    evidence: Evidence = field(default_factory=Evidence)
    call: LiveCall | None = None
    needs_gradient: bool = False
    fix: Fix | None = None
    explains_failure: bool = False
    changed_the_other_side: bool = False


def why_nothing_to_judge(tape: Tape) -> str:
    """Returns a clause about a test for which `examine` has nothing."""
    if tape.gave_up:
        return tape.gave_up
    if not tape.backwards:
        return "it ran no backward pass"
    return "no custom op or compiled function took part in its backward pass"


def examine(
    tape: Tape, error: BaseException | None, plan_for: PlanFor, *, all_of_it: bool, judged: int = 0
) -> list[Examined]:
    """Judges the kernels of a test that has passed, or has failed with `error`.

    Without `all_of_it`, only what may explain the failure is looked into. The first `judged` backward passes
    were those of an earlier subtest.
    """
    with _leaving_no_trace():
        return _Test(tape, Assertion.of(error) if error else None, plan_for, all_of_it).examine(judged)


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(restore_generators, save_generators())
        stack.enter_context(unwatched())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(tolerating_nondeterminism())
        yield


class _Test:
    def __init__(self, tape: Tape, failure: Assertion | None, plan_for: PlanFor, all_of_it: bool) -> None:
        self._tape, self._failure, self._plan_for, self._all_of_it = tape, failure, plan_for, all_of_it
        sides = [Side(backward.roots, backward.position, backward) for backward in tape.backwards]
        asserted = filter(None, map(tape.known_value, failure.tensors if failure else ()))
        self._unfinished = sides_behind(asserted, len(tape.calls))
        self._sides = [side for side in (*sides, *self._unfinished) if side.inputs]
        self._pairing = Pairing(self._sides)
        self._partners: set[Side] = set()

    def examine(self, judged: int) -> list[Examined]:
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
        """Returns those to judge: first any whose result the failed assertion names, and no repeat."""
        sides = sorted((side for side in among if side.kernels), key=lambda side: not self._is_named(side))
        with_backward = {call for side in sides if side.backward for call in side.kernels}
        distinct: list[Side] = []
        for side in sides:
            is_covered = (
                not side.backward and with_backward.issuperset(side.kernels) and self._has_two_backwards
            )
            if not is_covered and (
                self._is_named(side) or not any(_repeats(side, other) for other in distinct)
            ):
                distinct.append(side)
        return distinct

    @property
    def _has_two_backwards(self) -> bool:
        return len(self._tape.backwards) > 1

    def _is_named(self, side: Side) -> bool:
        """Whether the test failed of this side: its backward raised, or the assertion holds its results."""
        if self._failure is None or (side.backward and not side.backward.has_returned):
            return self._failure is not None
        operands = self._failure.tensors
        gradients = list(side.backward.gradients.values()) if side.backward else []
        is_output = any(
            root in side.made for other in self._unfinished for root in other.roots if other.kernels
        )
        return is_output or any(layouts_of_twin(g, t) for g in gradients if not g.is_sparse for t in operands)

    def _examine_kernel(self, name: str, sides: list[Side]) -> Examined | None:
        if (wanted := self._plan_for(name)) is None:
            return None
        plan, started = wanted.started(), time.monotonic()
        judged: list[_Judged] = []
        for side in sides[:MOST_SIDES]:
            if side not in self._partners and (each := self._judged(side, plan)):
                judged.append(each)
            is_settled = any(j.explains_failure or any(f.defect for f in j.evidence.findings) for j in judged)
            if is_settled and not self._all_of_it:
                break
        if not judged:
            return None
        if len(sides) > MOST_SIDES:
            why = f"only the first {MOST_SIDES} of its backward passes are judged"
            judged[0].evidence.obligations.append(Obligation("the later passes", Status.CURTAILED, why))
        result = replace(self._result(name, judged, plan), seconds=round(time.monotonic() - started, 2))
        chosen = max(judged, key=lambda each: (bool(each.evidence.findings), each.needs_gradient))
        is_named = any(self._is_named(each.side) for each in judged)
        draft = Draft(
            result,
            replace(
                wanted,
                device=str(result.device),
                dtypes=((chosen.call and own_dtype(chosen.call)) or "float64",),
            ),
            is_named,
            chosen.side.kernel_key,
            needs_probes=self._all_of_it or (is_named and not any(each.explains_failure for each in judged)),
            needs_gradient=chosen.needs_gradient and (is_named or not self._failure or self._all_of_it),
            minds_in_place=(self._all_of_it and not self._failure)
            or any(j.changed_the_other_side for j in judged),
        )
        return Examined(draft, chosen.side, chosen.call)

    def _judged(self, side: Side, plan: OpPlan) -> _Judged | None:
        judged = _Judged(side)
        try:
            has_returned = not side.backward or side.backward.has_returned
            if pair := has_returned and self._pairing.partner_of(side):
                self._partners.add(pair.plain)
                try:
                    if self._compare(judged, pair, plan):
                        return judged
                finally:
                    pair.restore()
            if side.is_plain:
                return None  # compiled, with nothing to compare it with
            self._prepare_finite_differences(judged)
        except OutOfTime:
            why = f"the budget of {plan.budget or 0:g} s ran out"
            judged.evidence.obligations.append(Obligation("reference", Status.CUT, why))
        except torch.cuda.OutOfMemoryError:
            judged.evidence.obligations.append(Obligation("reference", Status.FAILED, _TOO_LARGE))
        except Exception as error:
            if spoils_process(type(error).__name__, str(error)):
                raise
            judged.evidence.findings.append(own_failure("comparison of the test's two sides"))
        return judged

    def _compare(self, judged: _Judged, pair: Pair, plan: OpPlan) -> bool:
        """Returns False if the plain side cannot vouch for the kernel, and says why in a note."""
        comparing, notes = Comparing(pair, plan), judged.evidence.notes
        complaint = self._failure and complaint_about(pair, self._failure)
        judged.call = _as_call(judged.side, pair.whole_kernel)
        judged.changed_the_other_side = bool(self._failure) and (
            any(twin.has_changed for twin in pair.twins) or not all(m.has_one_cotangent for m in pair.outputs)
        )
        if pair.distance > GROSS_ERROR and not complaint and not self._found_close(pair):
            notes.append(
                "The test's plain side computes something else, and the test does not say they agree."
            )
            return False
        if not comparing.fits_in_memory:
            judged.evidence.obligations.append(Obligation("reference", Status.FAILED, _TOO_LARGE))
            return True
        if not attempt(pair.plain_side_repeats):
            notes.append("The test's plain side did not give the same numbers when it was run again.")
            return False
        evidence = comparing.evidence()
        if any(found.defect for found in evidence.findings) and pair.has_other_inputs:
            notes.append("The test's two sides were given different tensors.")
            return False
        judged.evidence = evidence
        if pair.unmatched:
            judged.needs_gradient = True
            evidence.notes.append(f"The plain side has no gradient for {listed(pair.unmatched, 3)}.")
        if self._failure and complaint and not evidence.findings and not judged.changed_the_other_side:
            found, judged.fix = Explaining(comparing, self._failure, complaint).explanation(evidence)
            evidence.findings.append(found)
            judged.explains_failure = True
        return True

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

    def _prepare_finite_differences(self, judged: _Judged) -> None:
        side, outputs = judged.side, deepest_outputs(self._pairing.stages_of(judged.side))
        kernel = Runnable(side, [stage.value for stage in outputs], {}, uncompiled=False)
        judged.call, judged.needs_gradient = _as_call(side, kernel), True
        has_returned = not side.backward or side.backward.has_returned
        try:
            if has_returned and not attempt(lambda: gives_its_own_gradients(side, kernel, outputs)):
                why = "the kernel did not give the test's numbers when it was run again"
                judged.evidence.obligations.append(Obligation("the test's own call", Status.FAILED, why))
        finally:
            kernel.restore()
        judged.evidence.notes.append("No plain side vouches for the kernel, so finite differences must.")

    def _result(self, name: str, judged: Sequence[_Judged], plan: OpPlan) -> OpResult:
        side = judged[0].side
        found = [
            replace(f, location=f.location or side.defined_at, seed=None)
            for j in judged
            for f in j.evidence.findings
        ]
        findings = settle([each for each in found if not plan.allows(each)])
        if (
            self._failure
            and not any(each.defect for each in findings)
            and not any(j.explains_failure for j in judged)
        ):
            findings.insert(0, self._unexplained(self._failure, any(self._is_named(j.side) for j in judged)))
        resolutions = [each.evidence.resolution for each in judged if each.evidence.resolution]
        is_compared = any(each.evidence.compared for each in judged)
        result = OpResult(
            name,
            "pass",
            None,
            False,
            findings,
            fix=_fix(findings, judged, plan),
            reproduce=plan.reproduce,
            device=str(side.tensors[0].device),
            notes=list(dict.fromkeys(note for each in judged for note in each.evidence.notes)),
            resolution=round_up_to_two_digits(max(resolutions)) if resolutions else None,
            declared_at=side.backward.location if side.backward else getattr(self._failure, "location", None),
            checked=["reference"] if is_compared else [],
            allowed=settle([each for each in found if plan.allows(each)]),
        )
        result = decide(result, (owed for each in judged for owed in each.evidence.obligations))
        return result if result.defect is False else replace(result, resolution=None)

    def _unexplained(self, failure: Assertion, is_named: bool) -> Finding:
        summary = "The test's failure is not about this kernel's outputs or gradients, so nothing is claimed."
        if is_named:
            summary = "Nothing that was found about this kernel explains why the test failed."
        evidence = [f"It failed with {failure.message}"]
        return Finding(
            "inconclusive",
            None,
            None,
            summary,
            evidence,
            location=failure.location,
            conditions={"subject": "failure"},
        )


_TOO_LARGE = "the test is too large to run again in float64"


def _fix(findings: list[Finding], judged: Sequence[_Judged], plan: OpPlan) -> Fix | None:
    if not findings or findings[0].defect is False:
        return next((each.fix for each in judged if each.fix), None)
    if findings[0].conditions.get("subject") == "failure":
        return Fix("Look at the test's own error.")
    return Fix(" ".join(filter(None, (advice_for(findings[0]).advice, way_in_advice(plan, findings[0])))))


def _as_call(side: Side, kernel: Runnable) -> LiveCall:
    kernel.replay.name_as(side.kernel_name, side.names)
    # The probes find out for themselves whether a backward fills `.grad`.
    return LiveCall.bind("gradcheck", (kernel.replay, tuple(side.tensors)), {})


def _repeats(side: Side, other: Side) -> bool:
    """Whether both make the same calls on the same tensors, with the same cotangents."""
    if not (side.backward and other.backward) or side.whole.sources != other.whole.sources:
        return False
    calls = [
        [(call.name, _plain_arguments(call.args)) for call in each.whole.calls] for each in (side, other)
    ]
    cotangents = zip(side.backward.cotangents, other.backward.cotangents, strict=False)
    return calls[0] == calls[1] and all(layouts_of_twin(first, second) for first, second in cotangents)


def _plain_arguments(args: Sequence[object]) -> list[object]:
    return [each for each in args if isinstance(each, int | float | str | torch.dtype)]
