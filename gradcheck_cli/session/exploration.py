"""Tries an op on nearby sizes, hard values, frozen inputs and autotune configs, and shrinks what fails."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradcheck_cli.cases import CASE, Case, Resize
from gradcheck_cli.checks.arithmetic.check import ARITHMETIC
from gradcheck_cli.checks.arithmetic.data import Witnesses
from gradcheck_cli.checks.base import Examination, Outcome, Scope
from gradcheck_cli.checks.derivative.check import DERIVATIVE
from gradcheck_cli.checks.explore.data import AdmitCase, ToExplore
from gradcheck_cli.checks.explore.sizes import Dimension, dimensions
from gradcheck_cli.checks.memory.check import MEMORY
from gradcheck_cli.checks.reference.check import COMPARISON
from gradcheck_cli.checks.survey.check import SURVEY
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.messages import Point
from gradcheck_cli.model import Finding
from gradcheck_cli.phrases import count
from gradcheck_cli.session.coverage import Cut
from gradcheck_cli.session.examination import Say, examine
from gradcheck_cli.session.verdict import settle
from gradcheck_cli.spec.sources import KernelSource

_MOST_CONFIGS = 64
_MOST_NAMED = 4


class Exploration:
    """Starts from an examination that confirmed the gradient. A cut budget raises, as a worker does."""

    def __init__(self, base: Examination, say: Say) -> None:
        self.base, self.say, self.variable = base, say, base.fact(ToExplore).variable
        self.tried: dict[Case, Finding | None] = {}
        self.refused: dict[Case, str] = {}
        self.skipped = 0

    def _point(self, case: Case) -> Point:
        point = self.base.point
        return replace(point, params={**point.params, CASE: str(case)}, cuda_graph=False)

    def _is_valid(self, case: Case) -> bool:
        return self.base.workers.ask(AdmitCase(self._point(case), self.base.point)) is True

    def _examine(self, case: Case, *, guarded: bool) -> list[Finding]:
        base = self.base
        checks = [
            SURVEY,
            COMPARISON,
            *[MEMORY] * guarded,
            *[ARITHMETIC, DERIVATIVE] * (not base.point.by_reference),
        ]
        scope = Scope([base.point.seed], (), thorough=False, only={check.name for check in checks})
        known = (Outcome(facts=[base.fact(Witnesses)]),)
        exam = examine(replace(base, scope=scope, point=self._point(case), outcomes=known), lambda _: None)
        if exam.facts(Cut):
            raise OutOfTime
        return settle(exam.findings)

    def _fails(self, case: Case, *, guarded: bool = False) -> Finding | None:
        """Returns the defect that the case shows. One that the reference or the op rejects shows none."""
        if case in self.tried:
            return self.tried[case]
        self.say(f"exploring {case}")
        is_valid = case.kind in ("frozen", "config") or self._is_valid(case)
        found = self._examine(case, guarded=guarded) if is_valid else []
        self.tried[case] = next((f for f in found if f.defect or f.cause == "timeout"), None)
        if self.tried[case] is None and found and found[0].verdict == "error" and found[0].cause != "domain":
            self.refused[case] = found[0].evidence[0]
        elif self.tried[case] is None and (found or not is_valid):
            self.skipped += 1
        return self.tried[case]

    def _dimensions(self) -> list[Dimension]:
        if isinstance(self.base.plan.source, KernelSource):
            return []  # its sizes are params, which a range searches

        def moves(way: Dimension) -> bool:
            return any(self._is_valid(way.at(way.length + step)) for step in (1, way.length))

        return [way for ways in dimensions(self.variable.shapes) if (way := next(filter(moves, ways), None))]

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
        ran = len(self.tried) - self.skipped - len(self.refused)
        skipped = f", and skipped {self.skipped:,} that are invalid or too unstable to judge" * bool(
            self.skipped
        )
        notes = [f"Explored {count(ran, 'case')} in {self.base.point.dtype}{skipped}."]
        if self.refused:
            named = ", ".join(map(str, list(self.refused)[:_MOST_NAMED])) + ", ..." * (
                len(self.refused) > _MOST_NAMED
            )
            reason = next(iter(self.refused.values()))
            notes.append(f"The op refuses {count(len(self.refused), 'case')} ({named}): {reason}")
        if any(len(configs) > _MOST_CONFIGS for configs in self.variable.configs.values()):
            notes.append(f"Only the first {_MOST_CONFIGS} autotune configs of each kernel were tried.")
        return notes
