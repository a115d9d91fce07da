"""One op from its plan to its result."""

from __future__ import annotations

import itertools
import re
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from gradcheck_cli.checks import CHECKS, FIRST_CALL, MEMORY_ONLY, SUBJECTS
from gradcheck_cli.checks.base import Check, Examination, Scope
from gradcheck_cli.checks.facts import DeviceTooSmall, Rejection, Survey, Variable
from gradcheck_cli.checks.failures import headline, is_refusal
from gradcheck_cli.checks.findings import advice_for, another_reason, point_of
from gradcheck_cli.checks.intent import if_intended
from gradcheck_cli.isolation.crew import Workers
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.nursery import Stopped
from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.plans.plan import Engine, OpPlan, Setting
from gradcheck_cli.results.catalog import budget_advice, entry_for
from gradcheck_cli.results.decision import contradicted, decide, is_unearned, settle
from gradcheck_cli.results.model import ORDERS, Finding, Fix, Obligation, OpResult, Params, Status
from gradcheck_cli.results.phrases import count, round_up_to_two_digits
from gradcheck_cli.session.budget import CUTS, Budgeted
from gradcheck_cli.session.examination import Cut, Say, examine, guarded
from gradcheck_cli.session.exploration import Exploration
from gradcheck_cli.session.obligations import (
    BLOCKED,
    all_trials,
    checked,
    obligations_of,
    place_of,
    what_was_cut,
)
from gradcheck_cli.session.search import Shrinker, choices

OnVerdict = Callable[[OpResult], None]

_REJECTIONS_PER_CHOICE = 20
_SHRINK_BUDGET = 200
_NOT_ISOLATED = (
    "The op could not be sent to a worker process, so these were left out: the memory probe, "
    "the search for state in fresh processes, long steps, and protection from crashes and hangs."
)


def _rejection(exam: Examination) -> Failure | None:
    return next((rejection.failure for rejection in exam.facts(Rejection)), None)


def _refusal(exam: Examination) -> Failure | None:
    """Returns the error with which the op refused to run, unless a mode shows that error to be a defect."""
    failure = _rejection(exam) or next((survey.backward for survey in exam.facts(Survey)), None)
    return failure if failure and is_refusal(failure) and not any(f.mode for f in exam.findings) else None


def _was_cut(exam: Examination) -> bool:
    return bool(exam.facts(Cut))


def _stops_everything(exam: Examination) -> bool:
    unloadable = any(rejection.failure.stage == "load" for rejection in exam.facts(Rejection))
    return unloadable or any(finding.cause == "timeout" for finding in exam.findings)


class _Investigation:
    def __init__(self, plan: OpPlan, workers: Budgeted, device: str, engine: Engine, say: Say) -> None:
        self.plan, self.workers, self.engine, self.say = plan, workers, engine, say
        self.begin = partial(Examination, plan, workers, device, engine)
        left_out = set(SUBJECTS).difference(plan.only_checks or SUBJECTS)
        self.checks = [check for check in CHECKS if check.name not in left_out]
        self.examined: list[Examination] = []
        self.counted: list[Examination] = []  # those of a dtype that the op does not refuse
        self.notes = [*plan.notes, *([] if workers.isolated else [_NOT_ISOLATED])]
        self.shrunk: list[Finding] = []
        self.explored = False
        self.obligations: list[Obligation] = []  # those outside any examination
        self.cut: list[str] = []  # phrases for the work outside any examination that was cut

    @property
    def why_cut(self) -> str:
        if self.workers.interrupted:
            return "the run was interrupted"
        return f"the budget of {self.plan.budget or 0:g} s ran out"

    def examine_at(self, point: Point, scope: Scope, checks: Sequence[Check]) -> Examination:
        # In the caller's own process, nothing is tried that the op might not survive.
        isolated = self.workers.isolated
        may_batch = isolated and self.engine == "fast" and not point.wrappers.shielded
        point = point.executed(batching="vmap" if may_batch else "none", short_steps=not isolated)
        return examine(self.begin(scope, point), self.say, checks)

    def examine(self, dtype: str, params: Params, scope: Scope) -> list[Examination]:
        results: list[Examination] = []
        # gradgradcheck passes when the first derivative is wrong, so the first order is always probed.
        first_order = "reference" if self.plan.is_held_to_reference else "gradcheck"
        for name, order in ORDERS.items():
            if (listed := name in self.plan.checks) or name == first_order:
                own = scope if listed else replace(scope, settings=())
                point = Point(order, dtype, self.plan.seed, params, by_reference=name == "reference")
                results.append(self.examine_at(point, own, self.checks))
                if _stops_everything(results[-1]):
                    break
        return results

    def search(self, dtype: str, fixed: Params) -> Iterator[Examination]:
        quick = Scope(self.plan.seeds[:1], self.plan.settings, thorough=False)
        accepted: list[Params] = []
        rejected, last, defect = 0, [], None
        for choice in itertools.islice(
            choices(self.plan.ranges, self.plan.seed), self.plan.search_budget * _REJECTIONS_PER_CHOICE
        ):
            self.say(f"searching {len(accepted) + 1}/{self.plan.search_budget}")
            last = self.examine(dtype, {**fixed, **choice}, quick)
            if any(map(_was_cut, last)):
                self.cut.append(
                    f"the search in {dtype}, after {count(len(accepted), 'choice')} of parameters"
                )
                yield from last
                return
            if _rejection(last[0]) and not _stops_everything(last[0]):
                rejected += 1
                continue
            accepted.append(last[0].point.params)
            yield from last
            defect = next((f for f in settle([f for e in last for f in e.findings]) if f.defect), None)
            if defect or len(accepted) == self.plan.search_budget or _stops_everything(last[-1]):
                break
        if not accepted:
            yield from last
            return
        skipped = f", and skipped {rejected:,} that the op rejects" if rejected else ""
        self.notes.append(
            f"The search in {dtype} tried {count(len(accepted), 'choice')} of parameters{skipped}."
        )
        if not _stops_everything(last[-1]):
            params = self.shrink(defect).params if defect else accepted[0]
            yield from self.examine(dtype, params, Scope(self.plan.seeds, self.plan.settings))

    def shrink(self, defect: Finding) -> Finding:
        self.say("shrinking")
        point = point_of(defect)
        checks = MEMORY_ONLY if defect.verdict == "memory" else self.checks
        scope = Scope([point.seed], (), thorough=False)
        seen, cuts = [defect], []

        def fails(params: Params) -> bool | None:
            examination = self.examine_at(replace(point, params=params), scope, checks)
            same = [f for f in examination.findings if (f.verdict, f.cause) == (defect.verdict, defect.cause)]
            seen.extend(same)
            cuts.extend(examination.facts(Cut))
            return bool(same) or (
                None
                if cuts or _rejection(examination) or any(f.defect is not False for f in examination.findings)
                else False
            )

        shrinker = Shrinker(self.plan.ranges, fails, _SHRINK_BUDGET)
        params = shrinker.shrink(defect.params)
        smallest = next(finding for finding in seen if finding.params == params)
        boundary = shrinker.boundary(params)
        self.cut += ["shrinking the failing choice"] if cuts else []
        self.shrunk.append(replace(smallest, boundary=[] if cuts else boundary))
        return self.shrunk[-1]

    def gather(self) -> None:
        scope = Scope(self.plan.seeds, self.plan.settings)
        variants = list(itertools.product(self.plan.dtypes, self.plan.swept_choices()))
        stops: list[int] = []

        def work(index: int) -> list[Examination]:
            if index > min(stops, default=index):
                return []
            variant = variants[index]
            examined = list(self.search(*variant)) if self.plan.ranges else self.examine(*variant, scope)
            stops.extend([index] if any(map(_stops_everything, examined)) else [])
            return examined

        results = list((self.workers.map if self.can_share(variants) else map)(work, range(len(variants))))
        for examined in results[: min(stops, default=len(results)) + 1]:
            self.examined += examined
        reached = {exam.point.dtype for exam in self.examined}
        self.obligations += [
            Obligation(d, Status.BLOCKED, BLOCKED) for d in self.plan.dtypes if d not in reached
        ]

    def explore(self) -> None:
        """Explores each dtype, from its first choice of parameters, as far as the first defect."""
        ready = sorted(
            (e for e in self.examined if e.facts(Variable)), key=lambda e: not e.point.by_reference
        )
        dtypes = dict.fromkeys(exam.point.dtype for exam in self.counted)
        for dtype in dtypes if self.plan.explore and CASE not in self.plan.sweeps else ():
            if (base := next((exam for exam in ready if exam.point.dtype == dtype), None)) is None:
                why = "the gradient is not confirmed on the inputs as given"
                self.obligations.append(Obligation(f"explore in {dtype}", Status.BLOCKED, why))
                continue
            exploration = Exploration(base, self.say)
            try:
                failing = exploration.first_defect()
            except CUTS:
                self.cut.append(f"exploring in {dtype}, after {count(len(exploration.tried), 'case')}")
                self.obligations.append(
                    Obligation(f"further cases in {dtype}", Status.CURTAILED, self.why_cut)
                )
                failing = exploration.defect_so_far()
            else:
                self.explored = True
            self.notes += exploration.notes()
            self.obligations += exploration.obligations()
            if failing:
                self.shrunk.append(failing)
                return

    def can_share(self, variants: list[tuple[str, Params]]) -> bool:
        """Whether variants may run side by side. The first call here also has the op compiled only once."""
        if len(variants) == 1 or self.plan.ranges:
            return False
        points = [Point(1, variants[0][0], self.plan.seed, p) for p in self.plan.swept_choices()]
        scope = Scope([self.plan.seed], (), thorough=False)
        surveys = (self.examine_at(point, scope, FIRST_CALL).facts(Survey) for point in points)
        return all(survey and survey[0].cost.method == "whole" for survey in surveys)

    def set_aside_refused_dtypes(self) -> None:
        """A dtype that the op refuses is only listed, as long as another one runs."""
        refusals = [_refusal(exam) for exam in self.examined]
        pairs = list(zip(self.examined, refusals, strict=True))
        running = {e.point.dtype for e, refusal in pairs if not refusal and (e.facts(Survey) or _was_cut(e))}
        for exam, refusal in pairs:
            if refusal and running - {exam.point.dtype}:
                reason = f"the op refuses it: {headline(refusal)}"
                self.notes.append(f"{exam.point.dtype} was not checked, since {reason}")
                what = place_of(exam) if exam.point.dtype in running else exam.point.dtype
                self.obligations.append(Obligation(what, Status.REFUSED, "the op refuses it"))
            else:
                self.counted.append(exam)

    def findings(self) -> list[Finding]:
        smallest_first = sorted(
            self.counted,
            key=lambda e: (e.point.order, sum(s.cost.inputs + s.cost.outputs for s in e.facts(Survey))),
        )
        findings = settle([*self.shrunk, *(finding for exam in smallest_first for finding in exam.findings)])
        demoted = contradicted(findings)
        self.notes += map(another_reason, demoted)
        code_at = next((survey.defined_at for exam in self.counted for survey in exam.facts(Survey)), None)
        return [
            replace(found, code_at=code_at)
            if found.defect and not (found.location or found.code_at)
            else found
            for found in findings
            if found not in demoted
        ]

    def refined(self, findings: list[Finding]) -> list[Finding]:
        self.say("tracing the finding")
        offers = (check.refine(findings[0], self.examined) for check in CHECKS if check.refine)
        # Tracing a memory error may start a sanitizer, which is no worker and so would not be refused.
        if not (self.workers.is_over and findings[0].verdict == "memory"):
            with suppress(*CUTS):
                return settle([next(filter(None, offers), findings[0]), *findings[1:]])
        self.cut.append("tracing the finding to its line")
        return findings

    def fix(self, findings: list[Finding]) -> Fix:
        self.say("running the fix")
        offers = (check.fix(findings, self.examined) for check in CHECKS if check.fix)
        try:
            fix = next(filter(None, offers), None) or advice_for(findings[0])
        except CUTS:
            self.cut.append("the fix")
            return Fix(f"The fix was not run, so this is general advice. {advice_for(findings[0]).advice}")
        harmless = [
            another_reason(found) for found in findings if findings[0].defect and found.defect is False
        ]
        sentences = [fix.advice, if_intended(self.plan, findings[0]), *harmless[:1]]
        return replace(fix, advice=" ".join(filter(None, sentences)))

    def conclude(self, on_verdict: OnVerdict) -> OpResult:
        self.gather()
        self.set_aside_refused_dtypes()
        self.explore()
        findings, fix = self.findings(), None
        so_far = self.result(findings, None)
        if so_far.verdict == "inconclusive" and any(each.status is Status.CUT for each in so_far.unchecked):
            if self.workers.interrupted:
                raise Stopped
            return replace(so_far, fix=Fix(budget_advice(self.plan.budget)))
        if so_far.findings != findings:  # no fix or tolerance may say that the gradient is right
            return so_far
        if findings:
            on_verdict(so_far)
            refined = guarded("tracing", partial(self.refined, findings))
            findings = settle([*findings, refined]) if isinstance(refined, Finding) else refined
            found = guarded("search for a fix", partial(self.fix, findings))
            findings, fix = (
                (settle([*findings, found]), None) if isinstance(found, Finding) else (findings, found)
            )
            return self.result(findings, fix)
        offered = guarded("search for a fix", self.recommendation)
        return self.result([offered], None) if isinstance(offered, Finding) else self.result([], offered)

    def recommendation(self) -> Fix | None:
        offers = (check.recommend(self.examined) for check in CHECKS if check.recommend)
        try:
            return next(filter(None, offers), None)
        except CUTS:
            self.cut.append("the tolerances for your test")
            return None

    def notes_on_cuts(self) -> list[str]:
        cut = [*what_was_cut(self.examined), *self.cut]
        if not cut:
            return []
        why = "Interrupted" if self.workers.interrupted else f"The budget of {self.plan.budget:g} s ran out"
        return [f"{why}. Cut: {'; '.join(cut)}."]

    def result(self, findings: list[Finding], fix: Fix | None) -> OpResult:
        entry = entry_for(findings[0].verdict, findings[0].cause) if findings else entry_for("pass", None)
        resolutions = [exam.resolution for exam in self.examined if exam.resolution is not None]
        # A search examines one choice twice, and the first result of each trial stands.
        trials = {
            (t.check, t.dtype, Setting.of(t), t.seed, repr(t.params)): t
            for exam in reversed(self.examined)
            for t in reversed(all_trials(exam))
        }
        notes = [*self.notes, *(note for exam in self.examined for note in exam.notes)]
        result = OpResult(
            self.plan.name,
            entry.verdict,
            entry.cause,
            entry.defect,
            findings,
            list(trials.values())[::-1],
            fix,
            notes=[*_distinct(notes), *self.notes_on_cuts()],
            resolution=round_up_to_two_digits(max(resolutions))
            if resolutions and entry.defect is False
            else None,
            checked=[*checked(self.counted), "explore"] if self.explored else checked(self.counted),
            allowed=settle([found for exam in self.examined for found in exam.allowed]),
        )
        left_out = obligations_of(self.counted, self.why_cut, would_pass=not findings)
        if not findings and self.counted and all(exam.facts(DeviceTooSmall) for exam in self.counted):
            result = replace(result, verdict="skipped")
        result = decide(result, [*self.obligations, *left_out])
        # The script for a finding needs some inputs to call the op on.
        point = self.counted[0].point
        where: dict[str, Any] = {name: getattr(point, name) for name in ("check", "dtype", "seed", "params")}
        return replace(
            result, findings=[replace(f, **where) if is_unearned(f) else f for f in result.findings]
        )


def investigate(
    plan: OpPlan,
    workers: Workers,
    device: str,
    engine: Engine = "fast",
    say: Say = lambda activity: None,
    on_verdict: OnVerdict = lambda result: None,
) -> OpResult:
    """Returns the op's result. Raises Stopped if it is interrupted before it has earned a verdict.

    If there are findings, `on_verdict` gets the result first, before they are traced and the fix is run.
    """
    started, plan = time.monotonic(), plan.started()

    def labelled(result: OpResult) -> OpResult:
        case = result.findings[0].params.get(CASE) if result.findings and plan.reproduce_case else None
        return replace(
            result,
            reproduce=f"{plan.reproduce_case} {shlex.quote(case)}" if case else plan.reproduce,
            expect=plan.expect,
            device=device,
            declared_at=plan.declared_at,
            seconds=round(time.monotonic() - started, 2),
        )

    investigation = _Investigation(plan, Budgeted(workers, plan.deadline), device, engine, say)
    result = guarded("work on this op", lambda: investigation.conclude(lambda r: on_verdict(labelled(r))))
    if isinstance(result, Finding):
        ours = Obligation("the op", Status.OUR_BUG, "gradcheck-doctor itself failed")
        result = decide(OpResult(plan.name, result.verdict, None, None, [result]), [ours])
    return labelled(result)


def _distinct(notes: list[str]) -> list[str]:
    """One of each note, where others differ from it only in their figures."""
    by_wording: dict[str, str] = {}
    for note in notes:
        by_wording.setdefault(re.sub(r"(?<![a-z\d])[\d.,e+-]*\d", "", note), note)
    return list(by_wording.values())
