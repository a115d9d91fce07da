"""Tries an op on large and nearby sizes, hard values, frozen inputs and configs, and shrinks what fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcheck_cli.checks.arithmetic.check import ARITHMETIC
from gradcheck_cli.checks.base import Examination, Outcome, Scope
from gradcheck_cli.checks.derivative.check import DERIVATIVE
from gradcheck_cli.checks.explore.data import AdmitCase, Invalid, ToExplore
from gradcheck_cli.checks.explore.sizes import Dimension, dimensions
from gradcheck_cli.checks.facts import WiderForward
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.large.check import try_large_sizes
from gradcheck_cli.checks.memory.check import MEMORY
from gradcheck_cli.checks.reference.check import COMPARISON
from gradcheck_cli.checks.survey.check import SURVEY
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.cases import CASE, LARGE_INDEX, Case, Resize
from gradcheck_cli.results.model import Finding, Obligation, Status
from gradcheck_cli.results.phrases import count
from gradcheck_cli.session.coverage import Cut
from gradcheck_cli.session.examination import Say, examine
from gradcheck_cli.session.verdict import settle
from gradcheck_cli.spec.sources import KernelSource

_MOST_CONFIGS = 64
_Skip = tuple[Status, str]  # and why


class Exploration:
    """Starts from an examination that confirmed the gradient. A cut budget raises, as a worker does."""

    def __init__(self, base: Examination, say: Say) -> None:
        self.base, self.say, self.variable = base, say, base.fact(ToExplore).variable
        self.tried: dict[Case, Finding | None] = {}
        self.skipped: dict[Case, Obligation] = {}
        self.largest_sizes: Sequence[str] = ()  # notes on how far the case large-index got

    def _point(self, case: Case) -> Point:
        point = self.base.point
        return replace(point, params={**point.params, CASE: str(case)}).without_graph()

    def _objection(self, case: Case) -> _Skip | None:
        """Returns why the case cannot be judged, as far as one call of the reference or the op tells."""
        reply = self.base.workers.ask(AdmitCase(self._point(case), self.base.point))
        if isinstance(reply, Invalid):
            return Status.NOT_APPLICABLE, reply.why
        if not isinstance(reply, Failure):
            return None
        # With no line of the user's in it, an exception while the inputs were varied is ours too.
        in_varying = reply.stage == "inputs" and not reply.location and reply.name != "SetupError"
        if (reply.is_ours or in_varying) and not reply.spoils_worker:
            return Status.OUR_BUG, f"gradcheck-doctor itself failed: {headline(reply)}"
        if reply.stage == "forward" and reply.kind == "exception":
            return Status.REFUSED, f"the op refuses it: {headline(reply)}"
        return Status.NOT_APPLICABLE, f"those inputs may not be valid: {headline(reply)}"

    def _examine(self, case: Case, *, guarded: bool) -> Examination:
        base = self.base
        checks = [SURVEY, COMPARISON]
        checks += [MEMORY] if guarded else []
        checks += [] if base.point.by_reference else [ARITHMETIC, DERIVATIVE]
        scope = Scope([base.point.seed], (), thorough=False, only={check.name for check in checks})
        known = (Outcome(facts=[base.fact(WiderForward)]),)
        exam = examine(replace(base, scope=scope, point=self._point(case), outcomes=known), lambda _: None)
        if exam.facts(Cut):
            raise OutOfTime
        return exam

    def _fails(self, case: Case, *, guarded: bool = False) -> Finding | None:
        """Returns the defect that the case shows. One that the reference or the op rejects shows none."""
        if case in self.tried:
            return self.tried[case]
        self.say(f"exploring {case}")
        defect, skip = None, None if case.kind in ("frozen", "config") else self._objection(case)
        if skip is None:
            exam = self._examine(case, guarded=guarded)
            defect = next((f for f in settle(exam.findings) if f.defect or f.cause == "timeout"), None)
            skip = None if defect else _why_unsettled(exam)
        if skip:
            self.skipped[case] = Obligation(f"case {case} in {self.base.point.dtype}", *skip)
        self.tried[case] = defect
        return defect

    def _failing_large(self) -> Iterator[Case]:
        case, what = Case(LARGE_INDEX), f"case {LARGE_INDEX} in {self.base.point.dtype}"
        if not self.base.on_gpu:
            why = "it is explored on a GPU, and runs here only if --case names it"
            self.tried[case], self.skipped[case] = None, Obligation(what, Status.NOT_APPLICABLE, why)
            return
        self.say(f"exploring {case}")
        outcome = try_large_sizes(replace(self.base, point=self._point(case)))
        self.tried[case], self.largest_sizes = next(iter(outcome.findings), None), outcome.notes
        if outcome.obligations:
            self.skipped[case] = replace(outcome.obligations[0], what=what)
        if outcome.findings:
            yield case

    def _dimensions(self) -> list[Dimension]:
        if isinstance(self.base.plan.source, KernelSource):
            return []  # its sizes are params, which a range searches

        def moves(way: Dimension) -> bool:
            return not all(self._objection(way.at(way.length + step)) for step in (1, way.length))

        found = []
        for ways in dimensions(self.variable.shapes):
            if way := next(filter(moves, ways), None):
                found.append(way)
            else:
                self._fails(ways[0].at(ways[0].length + 1))  # which lists it with its reason
        return found

    def _smallest(self, moved: Dimension, length: int, passing: int, others: list[Dimension]) -> Case:
        """Halves the gap down to a length that does not fail, and then tries the other sizes at 1 or 2."""
        failure = self.tried[moved.at(length)]
        assert failure

        def fails_alike(case: Case) -> bool:
            found = self._fails(case, guarded=failure.verdict == "memory")
            return found is not None and found.verdict == failure.verdict

        while length - passing > 1:
            middle = (length + passing) // 2
            length, passing = (middle, passing) if fails_alike(moved.at(middle)) else (length, middle)
        resizes: list[Resize] = moved.resizes(length)
        for other in others:
            if {each.old for each in resizes}.isdisjoint(each.old for each in other.resizes(1)):
                smaller = ([*resizes, *other.resizes(new)] for new in (1, 2) if new < other.length)
                resizes = next((r for r in smaller if fails_alike(Case.resizing(moved.kind, r))), resizes)
        return Case.resizing(moved.kind, resizes)

    def _failing_sizes(self) -> Iterator[Case]:
        ways = self._dimensions()
        for way in ways:
            passing = 0
            for length in way.lengths_to_try(self.variable.shapes):
                # An overrun shows just past the size that the kernel was written for.
                if self._fails(way.at(length), guarded=length == way.length + 1):
                    yield self._smallest(way, length, passing, ways)
                passing = length

    def _failing_configs(self) -> Iterator[Case]:
        configs = self.variable.configs
        for index in range(min(_MOST_CONFIGS, max(map(len, configs.values()), default=0))):
            if self._fails(together := Case("config", str(index))):
                alone = (Case("config", f"{index}@{kernel}") for kernel in configs)
                yield next(filter(self._fails, alone), together)

    def failing_case(self) -> tuple[Case, Finding] | None:
        for cases in (
            self._failing_large(),
            self._failing_sizes(),
            filter(self._fails, self.variable.others),
            self._failing_configs(),
        ):
            if (case := next(cases, None)) and (found := self.tried[case]):
                return case, found
        return None

    def described(self, case: Case, found: Finding) -> Finding:
        lines = [f"Exploring found this when {case.in_words()}. The inputs as given pass."]
        if case.kind == "config":
            index, _, only = case.subject.partition("@")
            chosen = {name: each[int(index) % len(each)] for name, each in self.variable.configs.items()}
            lines += [f"{name} then has {config}." for name, config in chosen.items() if only in ("", name)]
        return replace(found, evidence=[*lines, *found.evidence])

    def notes(self) -> list[str]:
        ran = count(len(self.tried) - len(self.skipped), "case")
        skipped = f", and skipped {len(self.skipped):,}" if self.skipped else ""
        return [f"Explored {ran} in {self.base.point.dtype}{skipped}.", *self.largest_sizes]

    def obligations(self) -> Iterator[Obligation]:
        yield from self.skipped.values()
        for kernel, configs in self.variable.configs.items():
            if len(configs) > _MOST_CONFIGS:
                why = f"only the first {_MOST_CONFIGS} are tried"
                yield Obligation(f"further autotune configs of {kernel}", Status.NOT_APPLICABLE, why)


def _why_unsettled(exam: Examination) -> _Skip | None:
    """Returns why a case that showed no defect does not count as checked, if it does not."""
    findings = settle(exam.findings)
    if ours := next((found for found in exam.findings if "ours" in found.conditions), None):
        return Status.OUR_BUG, f"gradcheck-doctor itself failed: {ours.evidence[-1]}"
    if not findings:
        probes = (each for each in exam.obligations if each.what == MEMORY.name and each.status.forbids_pass)
        return next(((each.status, each.why) for each in probes), None)
    first = findings[0]
    if first.verdict != "error" or first.cause == "domain":
        return Status.NOT_APPLICABLE, "the op or the reference is too unstable there to judge"
    if first.cause == "out-of-memory":
        return Status.NOT_APPLICABLE, "there is not enough memory for it"
    if first.cause == "unsupported" or first.conditions.get("stage") != "backward":
        return Status.REFUSED, f"the op refuses it: {first.evidence[0]}"
    return Status.FAILED, f"the backward failed: {first.evidence[0]}"
