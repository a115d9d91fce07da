"""Tries an op on large and nearby sizes, hard values, frozen inputs and configs, and shrinks what fails."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from gradcheck_cli import checks
from gradcheck_cli.checks.base import Check, Examination, Outcome, Scope
from gradcheck_cli.checks.facts import Survey, Variable, WiderForward
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.cases import CASE, LARGE_INDEX, Case
from gradcheck_cli.results.decision import settle
from gradcheck_cli.results.model import Finding, Obligation, Status
from gradcheck_cli.results.phrases import count
from gradcheck_cli.session.budget import CUTS
from gradcheck_cli.session.examination import Cut, Examiner, examine
from gradcheck_cli.session.search import least_with
from gradcheck_cli.session.sizes import Dimension, dimensions
from gradcheck_cli.spec.sources import KernelSource

_MOST_CONFIGS = 64
_Skip = tuple[Status, str]  # and why


class Exploration:
    """Starts from an examination that confirmed the gradient."""

    def __init__(self, examiner: Examiner, base: Examination) -> None:
        self.examiner, self.base, self.variable = examiner, base, base.fact(Variable)
        self.tried: dict[Case, Finding | None] = {}
        self.skipped: dict[Case, Obligation] = {}
        self.largest_sizes: Sequence[str] = ()  # notes on how far the case large-index got
        self.has_finished = False

    def run(self) -> Finding | None:
        """Returns what the smallest failing case shows, and tells the examiner what was tried and skipped."""
        examiner, dtype = self.examiner, self.base.point.dtype
        try:
            defect = next(self._defects(), None)
            self.has_finished = True
        except CUTS:
            examiner.cut_short(f"further cases in {dtype}")
            defect = next((self._described(case) for case, found in self.tried.items() if found), None)
        ran = count(len(self.tried) - len(self.skipped), "case")
        skipped = f", and skipped {len(self.skipped):,}" if self.skipped else ""
        examiner.notes += [f"Explored {ran} in {dtype}{skipped}.", *self.largest_sizes]
        examiner.obligations += self.skipped.values()
        for kernel, configs in self.variable.configs.items():
            if len(configs) > _MOST_CONFIGS:
                why = f"only the first {_MOST_CONFIGS} are tried"
                examiner.obligations.append(Obligation(f"further autotune configs of {kernel}", why=why))
        return defect

    def _defects(self) -> Iterator[Finding]:
        """Tries one case after another, and yields the defect of each that fails."""
        if self._fails(Case(LARGE_INDEX)):
            yield self._described(Case(LARGE_INDEX))
        sizes = self._dimensions()
        yield from filter(None, (self._defect_along(moved, sizes) for moved in sizes))
        yield from map(self._described, filter(self._fails, self.variable.others))
        configs = self.variable.configs
        for index in range(min(_MOST_CONFIGS, max(map(len, configs.values()), default=0))):
            if self._fails(together := Case("config", str(index))):
                alone = (Case("config", f"{index}@{kernel}") for kernel in configs)
                yield self._described(next(filter(self._fails, alone), together))

    def _examine(self, case: Case, table: Sequence[Check], *known: object) -> Examination:
        """Runs a short table on the case. `known` are facts that carry over from the inputs as given."""
        point = replace(
            self.base.point, params={**self.base.point.params, CASE: str(case)}
        ).without_cuda_graph()
        scope = Scope([point.seed], (), thorough=case.kind == LARGE_INDEX)
        exam = replace(self.base, scope=scope, point=point, outcomes=(Outcome(facts=known),))
        exam = examine(exam, lambda activity: None, table)
        if exam.facts(Cut):
            raise OutOfTime
        return exam

    def _objection(self, case: Case) -> _Skip | None:
        """Returns why the case cannot be judged, if that is known beforehand."""
        if case.kind == LARGE_INDEX:
            why = "it is explored on a GPU, and runs here only if --case names it"
            return None if self.base.on_gpu else (Status.NOT_APPLICABLE, why)
        if case.kind in ("frozen", "config"):
            return None
        return _first_reason(self._examine(case, checks.VALIDITY).obligations)

    def _judge(self, case: Case, *, guarded: bool) -> tuple[Finding | None, _Skip | None]:
        """Returns the case's defect, and why it does not count as checked if it shows none."""
        if case.kind == LARGE_INDEX:
            exam = self._examine(case, checks.LARGE_SIZES, self.base.fact(Survey))
            self.largest_sizes = exam.notes
            return next((f for f in exam.findings if f.defect), None), _first_reason(exam.obligations)
        start = checks.MEMORY_ONLY if guarded else checks.FIRST_CALL
        values = checks.VALUES_BY_REFERENCE if self.base.point.by_reference else checks.VALUES_BY_SLOPES
        exam = self._examine(case, (*start, *values), self.base.fact(WiderForward))
        defect = next((f for f in settle(exam.findings) if f.defect or f.cause == "timeout"), None)
        return defect, None if defect else _why_unsettled(exam)

    def _fails(self, case: Case, *, guarded: bool = False) -> Finding | None:
        """Returns the defect that the case shows. With `guarded`, the memory check runs on it too."""
        if case not in self.tried:
            self.examiner.say(f"exploring {case}")
            skip = self._objection(case)
            self.tried[case], skip = (None, skip) if skip else self._judge(case, guarded=guarded)
            if skip:
                self.skipped[case] = Obligation(f"case {case} in {self.base.point.dtype}", *skip)
        return self.tried[case]

    def _dimensions(self) -> list[Dimension]:
        """Returns the sizes that can move, each in the first way that gives valid inputs."""
        if isinstance(self.base.plan.source, KernelSource):
            return []  # its sizes are params, which a range searches
        found = []
        for ways in dimensions(self.variable.shapes):
            if way := next(filter(None, map(self._with_step, ways)), None):
                found.append(way)
            else:
                self._fails(ways[0].at(ways[0].length + 1))  # which lists it with its reason
        return found

    def _with_step(self, way: Dimension) -> Dimension | None:
        """Returns the dimension with the smallest step by which it can grow, or None if it cannot."""

        def grows_by(step: int) -> bool:
            return not self._objection(way.at(way.length + step))

        if grows_by(1):
            return way
        if not grows_by(way.length):
            return None
        divisors = (step for step in range(2, way.length) if way.length % step == 0)
        return replace(way, step=next(filter(grows_by, divisors), way.length))

    def _defect_along(self, moved: Dimension, sizes: list[Dimension]) -> Finding | None:
        """Finds the least length at which one size fails, and then tries the other sizes at 1 or 2 steps."""
        lengths, step = moved.lengths_to_try(self.variable.shapes), moved.step
        # An overrun shows just past the size that the kernel was written for.
        defects = (self._fails(moved.at(new), guarded=new == moved.length + step) for new in lengths)
        if not (defect := next(filter(None, defects), None)):
            return None

        def fails_alike(case: Case) -> bool:
            found = self._fails(case, guarded=defect.verdict == "memory")
            return found is not None and found.verdict == defect.verdict

        steps = least_with(lambda new: fails_alike(moved.at(new * step)), [new // step for new in lengths])
        assert steps
        resizes = moved.resizes(steps * step)
        for other in sizes:
            if {each.old for each in resizes}.isdisjoint(each.old for each in other.resizes(1)):
                shorter = (new for new in (other.step, 2 * other.step) if new < other.length)
                smaller = ([*resizes, *other.resizes(new)] for new in shorter)
                resizes = next((r for r in smaller if fails_alike(Case.resizing(moved.kind, r))), resizes)
        return self._described(Case.resizing(moved.kind, resizes), trigger=moved.at(steps * step))

    def _described(self, case: Case, trigger: Case | None = None) -> Finding:
        """Returns the case's defect, or the memory error or race behind it, and says where it showed.

        For a case that was made small, `trigger` is the part that makes it fail.
        """
        found, trigger = self.tried[case], trigger or case
        assert found
        if case.kind != LARGE_INDEX:  # which the other probes cannot make
            with suppress(OutOfTime):
                causes = self._examine(case, checks.HIDDEN_CAUSES).findings
                found = settle([found, *(other for other in causes if other.defect)])[0]
        shrunk = "" if trigger == case else " Other sizes were then reduced, to give a small example."
        lines = [f"The inputs as given pass. It fails when {trigger.in_words()}.{shrunk}"]
        if case.kind == "config":
            index, _, only = case.subject.partition("@")
            chosen = {name: each[int(index) % len(each)] for name, each in self.variable.configs.items()}
            lines += [f"{name} then has {config}." for name, config in chosen.items() if only in ("", name)]
        return replace(found, evidence=[*lines, *found.evidence])


def _first_reason(obligations: Iterable[Obligation]) -> _Skip | None:
    return next(((each.status, each.why) for each in obligations), None)


def _why_unsettled(exam: Examination) -> _Skip | None:
    """Returns why a case that showed no defect does not count as checked, if it does not."""
    findings = settle(exam.findings)
    if ours := next((found for found in exam.findings if "ours" in found.conditions), None):
        return Status.OUR_BUG, f"gradcheck-doctor itself failed: {ours.evidence[-1]}"
    if not findings:
        return _first_reason(o for o in exam.obligations if o.what == "memory" and o.status.forbids_pass)
    first = findings[0]
    if first.verdict != "error" or first.cause == "domain":
        why = f"{first.summary} {first.evidence[0]}" if first.cause == "reference" else first.summary
        return Status.NOT_APPLICABLE, why[0].lower() + why[1:].removesuffix(".")
    if first.cause == "out-of-memory":
        return Status.NOT_APPLICABLE, "there is not enough memory for it"
    if first.cause == "unsupported" or first.conditions.get("stage") != "backward":
        return Status.REFUSED, f"the op refuses it: {first.evidence[0]}"
    return Status.FAILED, f"the backward failed: {first.evidence[0]}"
