"""One op from its plan to its result."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from gradcheck_cli.checks import CHECKS, FIRST_CALL
from gradcheck_cli.checks.base import Examination, Scope
from gradcheck_cli.checks.facts import DeviceTooSmall, Rejection, Survey, Variable
from gradcheck_cli.checks.failures import headline, is_refusal, own_failure
from gradcheck_cli.checks.findings import advice_for, another_reason
from gradcheck_cli.checks.intent import way_in_advice
from gradcheck_cli.isolation.fork_server import ForkServerError, Stopped
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.op_workers import Workers
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.plans.plan import Engine, OpPlan, Setting
from gradcheck_cli.results.catalog import budget_advice
from gradcheck_cli.results.decision import contradicted, decide, is_unearned, settle
from gradcheck_cli.results.model import Finding, Fix, Obligation, OpResult, Status, Trial
from gradcheck_cli.results.phrases import round_up_to_two_digits
from gradcheck_cli.results.quoting import shell_command
from gradcheck_cli.session.budget import CUTS, Budgeted
from gradcheck_cli.session.examination import Cut, Examiner, Say, is_last
from gradcheck_cli.session.exploration import Exploration
from gradcheck_cli.session.obligations import BLOCKED, all_trials, checked, obligations_of, place_of
from gradcheck_cli.session.search import search

OnVerdict = Callable[[OpResult], None]

_NOT_ISOLATED = (
    "The op could not be sent to a worker process, so these were left out: the memory check, "
    "the search for state in fresh processes, large finite-difference steps, "
    "and protection from crashes and hangs."
)
_THE_FIX = "the fix"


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

    def timed(result: OpResult) -> OpResult:
        return replace(labelled(result, plan), device=device, seconds=round(time.monotonic() - started, 2))

    notes = [*plan.notes] if workers.isolated else [*plan.notes, _NOT_ISOLATED]
    investigation = _Investigation(Examiner(plan, Budgeted(workers, plan), device, engine, say, notes=notes))
    try:
        return timed(investigation.conclude(lambda result: on_verdict(timed(result))))
    except (Stopped, ForkServerError):
        raise
    except Exception:  # our bug, which must cost no other op its result
        result = OpResult(plan.name, "inconclusive", None, None, [own_failure("work on this op")])
        owed = Obligation("the op", Status.OUR_BUG, "gradcheck-doctor itself failed")
        return timed(decide(result, [owed]))


def labelled(result: OpResult, plan: OpPlan) -> OpResult:
    """Returns the result with what the plan says of it, and the command that shows its first finding."""
    case = result.findings[0].params.get(CASE) if result.findings and plan.reproduce_case else None
    command = f"{plan.reproduce_case} {shell_command(case)}" if case else plan.reproduce
    return replace(result, reproduce=command, expect=plan.expect, declared_at=plan.declared_at)


class _Investigation:
    def __init__(self, examiner: Examiner) -> None:
        self.examiner, self.plan, self.workers = examiner, examiner.plan, examiner.workers
        self.examined: list[Examination] = []
        self.counted: list[Examination] = []  # those of a dtype that the op does not refuse
        self.explored = False
        self.findings: list[Finding] = []
        self.fix: Fix | None = None

    def conclude(self, on_verdict: OnVerdict) -> OpResult:
        self.examine_variants()
        self.set_aside_refused_dtypes()
        if self.plan.explore and CASE not in self.plan.sweeps:
            self.explore()
        self.collect_findings()
        so_far = self.result()
        if so_far.verdict == "inconclusive" and any(each.status is Status.CUT for each in so_far.unchecked):
            if self.workers.interrupted:
                raise Stopped
            return replace(so_far, fix=Fix(budget_advice(self.plan.budget)))
        if any(map(is_unearned, so_far.findings)):  # no fix or tolerance may say that the gradient is right
            return so_far
        if self.findings:
            on_verdict(so_far)
            self.trace_first_finding()
            self.find_fix()
        else:
            with self.optional("the tolerances for your test"):
                offers = (check.recommend(self.examined) for check in CHECKS if check.recommend)
                self.fix = next(filter(None, offers), None)
        return self.result()

    def examine_variants(self) -> None:
        """Examines each dtype with each swept choice of parameters, until the op proves unable to run."""
        plan, examiner = self.plan, self.examiner
        variants = list(itertools.product(plan.dtypes, plan.swept_choices()))
        lasts = [len(variants)]  # no variant after the least of these counts

        def work(index: int) -> list[Examination]:
            if index > min(lasts):
                return []
            if plan.ranges:
                examined = search(examiner, *variants[index])
            else:
                examined = examiner.at_each_order(*variants[index], Scope(plan.seeds, plan.settings))
            if any(map(is_last, examined)):
                lasts.append(index)
            return examined

        side_by_side = len(variants) > 1 and not plan.ranges and self.is_small_everywhere()
        results = list((self.workers.map if side_by_side else map)(work, range(len(variants))))
        self.examined = [exam for examined in results[: min(lasts) + 1] for exam in examined]
        reached = {exam.point.dtype for exam in self.examined}
        examiner.obligations += [
            Obligation(d, Status.BLOCKED, BLOCKED) for d in plan.dtypes if d not in reached
        ]

    def is_small_everywhere(self) -> bool:
        """Whether several variants fit in memory at once. Its calls also have the op compiled only once."""
        plan, scope = self.plan, Scope([self.plan.seed], (), thorough=False)
        points = (Point(1, plan.dtypes[0], plan.seed, params) for params in plan.swept_choices())
        surveys = (self.examiner.at(point, scope, FIRST_CALL).facts(Survey) for point in points)
        return all(survey and survey[0].cost.method == "whole" for survey in surveys)

    def set_aside_refused_dtypes(self) -> None:
        """Only lists a dtype that the op refuses, as long as another one runs."""
        started = (exam for exam in self.examined if any((exam.facts(Survey), exam.facts(Cut))))
        running = {exam.point.dtype for exam in started if not _refusal(exam)}
        for exam in self.examined:
            dtype = exam.point.dtype
            if (refusal := _refusal(exam)) and running - {dtype}:
                note = f"{dtype} was not checked, since the op refuses it: {headline(refusal)}"
                what = place_of(exam) if dtype in running else dtype
                self.examiner.notes.append(note)
                self.examiner.obligations.append(Obligation(what, Status.REFUSED, "the op refuses it"))
            else:
                self.counted.append(exam)

    def explore(self) -> None:
        """Explores each dtype, from its first choice of parameters, as far as the first defect."""
        for dtype in dict.fromkeys(exam.point.dtype for exam in self.counted):
            ready = [exam for exam in self.examined if exam.point.dtype == dtype and exam.facts(Variable)]
            if not ready:
                why = "the gradient is not confirmed on the inputs as given"
                self.examiner.obligations.append(Obligation(f"explore in {dtype}", Status.BLOCKED, why))
                continue
            base = next((exam for exam in ready if exam.point.by_reference), ready[0])
            exploration = Exploration(self.examiner, base)
            defect = exploration.run()
            self.explored |= exploration.has_finished
            if defect:
                self.examiner.findings.append(defect)
                return

    def collect_findings(self) -> None:
        """Keeps each finding from the lowest order and the smallest inputs that show it."""
        smallest_first = sorted(
            self.counted,
            key=lambda e: (e.point.order, sum(s.cost.inputs + s.cost.outputs for s in e.facts(Survey))),
        )
        findings = settle([*self.examiner.findings, *(f for exam in smallest_first for f in exam.findings)])
        demoted = contradicted(findings)
        self.examiner.notes += map(another_reason, demoted)
        self.findings = [found for found in findings if found not in demoted]

    @contextmanager
    def optional(self, work: str) -> Iterator[None]:
        """Surrounds work that only adds to a verdict, which neither a cut nor our bug may then take away."""
        try:
            yield
        except CUTS:
            self.examiner.cut_short(work)
        except ForkServerError:
            raise
        except Exception:
            self.findings = settle([*self.findings, own_failure(work.removeprefix("the "))])

    def trace_first_finding(self) -> None:
        self.examiner.say("tracing the finding")
        first, *others = self.findings
        with self.optional("the search for the line at fault"):
            if self.workers.is_over and first.verdict == "memory":
                raise OutOfTime  # a sanitizer is no worker, and so would not be refused
            offers = (check.refine(first, self.examined) for check in CHECKS if check.refine)
            self.findings = settle([next(filter(None, offers), first), *others])

    def find_fix(self) -> None:
        self.examiner.say("running the fix")
        first = self.findings[0]
        with self.optional(_THE_FIX):
            offers = (check.fix(self.findings, self.examined) for check in CHECKS if check.fix)
            fix = next(filter(None, offers), None) or advice_for(first)
            harmless = [another_reason(f) for f in self.findings if first.defect and f.defect is False]
            sentences = [fix.advice, way_in_advice(self.plan, first), *harmless[:1]]
            self.fix = replace(fix, advice=" ".join(filter(None, sentences)))
        if any(each.what == _THE_FIX for each in self.examiner.obligations):
            self.fix = Fix(f"The fix was not run, so this is general advice. {advice_for(first).advice}")

    def trials(self) -> list[Trial]:
        """Returns each trial once. A search examines one choice twice, and the first result stands."""
        trials: dict[object, Trial] = {}
        for t in (trial for exam in self.examined for trial in all_trials(exam)):
            key = t.check, t.dtype, Setting.of(t), t.seed, repr(t.params)
            trials[key] = trials.pop(key, t)  # beside the other seeds of that choice
        return list(trials.values())

    def placed(self, found: Finding) -> Finding:
        """Gives a defect with no line that of the op, and `decide`'s own finding inputs for its script."""
        if is_unearned(found):
            point = self.counted[0].point
            return replace(found, check=point.check, dtype=point.dtype, seed=point.seed, params=point.params)
        if not found.defect or found.location or found.code_at:
            return found
        surveys = (survey for exam in self.counted for survey in exam.facts(Survey))
        return replace(found, code_at=next((survey.defined_at for survey in surveys), None))

    def result(self) -> OpResult:
        """Returns the result of the work so far."""
        lacks_device = not self.findings and all(exam.facts(DeviceTooSmall) for exam in self.counted)
        is_right = not self.findings or self.findings[0].defect is False
        resolutions = [exam.resolution for exam in self.examined if exam.resolution is not None]
        undecided = OpResult(
            self.plan.name,
            "skipped" if lacks_device else "pass",
            None,
            False,
            self.findings,
            self.trials(),
            self.fix,
            notes=_distinct([*self.examiner.notes, *(note for exam in self.examined for note in exam.notes)]),
            resolution=round_up_to_two_digits(max(resolutions)) if resolutions and is_right else None,
            checked=[*checked(self.counted), "explore"] if self.explored else checked(self.counted),
            allowed=settle([found for exam in self.examined for found in exam.allowed]),
        )
        left_out = obligations_of(self.counted, self.workers.why_cut, would_pass=not self.findings)
        result = decide(undecided, [*self.examiner.obligations, *left_out])
        return replace(result, findings=list(map(self.placed, result.findings)))


def _refusal(exam: Examination) -> Failure | None:
    """Returns the error with which the op refused to run, unless a mode shows that error to be a defect."""
    rejections = [rejection.failure for rejection in exam.facts(Rejection)]
    failure = next(filter(None, [*rejections, *(survey.backward for survey in exam.facts(Survey))]), None)
    return failure if failure and is_refusal(failure) and not any(f.mode for f in exam.findings) else None


def _distinct(notes: list[str]) -> list[str]:
    """Returns one of each note, where others differ from it only in their figures."""
    by_wording: dict[str, str] = {}
    for note in notes:
        by_wording.setdefault(re.sub(r"(?<![a-z\d])[\d.,e+-]*\d", "", note), note)
    return list(by_wording.values())
