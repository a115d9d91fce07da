"""The one loop over the checks. It alone decides what runs side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from gradcheck_cli.checks import CHECKS, SUBJECTS
from gradcheck_cli.checks.base import Check, Examination, Outcome, Schedule, Scope
from gradcheck_cli.checks.facts import Rejection
from gradcheck_cli.checks.failures import own_failure
from gradcheck_cli.isolation.fork_server import ForkServerError
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.plans.plan import Engine, OpPlan
from gradcheck_cli.results.model import ORDERS, Finding, Obligation, Params, Status
from gradcheck_cli.session.budget import CUTS, Budgeted

Say = Callable[[str], None]


@dataclass(frozen=True)
class Finished:
    """A fact: this check ran to its end."""

    check: Check


@dataclass(frozen=True)
class Cut:
    """A fact: time ran out before this check's end, on one seed or altogether."""

    check: Check
    seed: int | None = None


@dataclass
class Examiner:
    """Starts the examinations of one op, and collects what the work around them, such as a search, adds."""

    plan: OpPlan
    workers: Budgeted
    device: str
    engine: Engine
    say: Say
    findings: list[Finding] = field(default_factory=list)  # on the smallest inputs that show them
    notes: list[str] = field(default_factory=list)
    obligations: list[Obligation] = field(default_factory=list)

    def cut_short(self, work: str, status: Status = Status.CURTAILED) -> None:
        """Lists work as unchecked, since there was no time for it."""
        self.obligations.append(Obligation(work, status, self.workers.why_cut))

    def at(self, point: Point, scope: Scope, checks: Sequence[Check] = CHECKS) -> Examination:
        """Runs the checks on one set of inputs."""
        # In the caller's own process, nothing is tried that the op might not survive.
        isolated = self.workers.isolated
        may_batch = isolated and self.engine == "fast" and not point.wrappers.shielded
        point = point.executed(batching="vmap" if may_batch else "none", short_steps=not isolated)
        unwanted = set(SUBJECTS).difference(self.plan.only_checks or SUBJECTS)
        exam = Examination(self.plan, self.workers, self.device, self.engine, scope, point)
        return examine(exam, self.say, [check for check in checks if check.name not in unwanted])

    def at_each_order(self, dtype: str, params: Params, scope: Scope) -> list[Examination]:
        """Examines the first derivative always, since gradgradcheck can pass when that one is wrong."""
        examined: list[Examination] = []
        first_order = "reference" if self.plan.is_held_to_reference else "gradcheck"
        for name, order in ORDERS.items():
            if (name in self.plan.checks or name == first_order) and not any(map(is_last, examined)):
                point = Point(order, dtype, self.plan.seed, params, by_reference=name == "reference")
                examined.append(
                    self.at(point, scope if name in self.plan.checks else replace(scope, settings=()))
                )
        return examined


def is_last(exam: Examination) -> bool:
    """Whether the op does not load or has hung, so that no other examination is worth making."""
    unloadable = any(rejection.failure.stage == "load" for rejection in exam.facts(Rejection))
    return unloadable or any(found.cause == "timeout" for found in exam.findings)


def examine(exam: Examination, say: Say, checks: Sequence[Check] = CHECKS) -> Examination:
    """Runs the checks that are due, in their order, and returns the examination with their outcomes."""
    for group in _groups(checks):
        run = _RUNNERS.get(group[0].schedule, _one_after_another)
        exam = run(group, exam, say)
        # Each check relies on those before it. Only a cut of some seeds leaves the others to be weighed.
        if cut := next((cut for cut in exam.facts(Cut) if cut.seed is None), None):
            return exam.after(_never_reached(checks[checks.index(cut.check) + 1 :], exam))
    return exam


def _never_reached(checks: Sequence[Check], exam: Examination, seed: int | None = None) -> Outcome:
    """Returns a `Cut` for each of these checks that would have run."""
    wanted = [check for check in checks if check.is_meaningful(exam) and check.is_wanted(exam)]
    return Outcome(facts=[Cut(check, seed) for check in wanted])


def _groups(checks: Sequence[Check]) -> list[list[Check]]:
    """Splits the table into the stretches that are scheduled together."""
    groups: list[list[Check]] = []
    for check in checks:
        by_seed = groups and groups[-1][-1].schedule is check.schedule is Schedule.EACH_SEED
        if not (by_seed or check.schedule is Schedule.BESIDE_PREVIOUS):
            groups.append([])
        groups[-1].append(check)
    return groups


def _run(check: Check, exam: Examination, say: Say) -> Outcome:
    """Runs one check, sets aside the findings that the plan allows, and notes how it ended."""
    say(check.name)
    try:
        outcome = check.run(exam)
    except CUTS:
        return Outcome(facts=[Cut(check)])
    except ForkServerError:
        raise
    except Exception:  # our bug, which must cost no other result
        outcome = Outcome([own_failure(f"check '{check.name}'")])
    allowed = [found for found in outcome.findings if exam.plan.allows(found)]
    outcome = replace(outcome, findings=[f for f in outcome.findings if f not in allowed], allowed=allowed)
    if any("ours" in found.conditions for found in outcome.findings):
        ours = Obligation(check.name, Status.OUR_BUG, "gradcheck-doctor itself failed")
        outcome = replace(outcome, obligations=[*outcome.obligations, ours])
    if _has_finished(check, outcome):
        return replace(outcome, facts=[*outcome.facts, Finished(check)])
    return outcome


def _has_finished(check: Check, outcome: Outcome) -> bool:
    """Whether nothing stopped the check, and it left nothing under its own name out."""
    stopped = (
        f.verdict == "error" or (f.cause == "crash" and not check.seeks_crashes) for f in outcome.findings
    )
    left_out = (each.what == check.name and each.status is not Status.CHECKED for each in outcome.obligations)
    return outcome.finished and not any(stopped) and not any(left_out)


def _was_cut(outcome: Outcome) -> bool:
    return any(isinstance(fact, Cut) for fact in outcome.facts)


def _one_after_another(group: list[Check], exam: Examination, say: Say) -> Examination:
    """Runs the checks. On a GPU they start together, and one that proves not to be due is thrown away.

    On the CPU, other work would take the cores on which the repeats' threads race.
    """
    overlap = exam.on_gpu and exam.scope.thorough and not exam.is_large
    early = [check for check in group if overlap and check.is_due(exam)]
    outcomes = exam.workers.map(partial(_run, exam=exam, say=say), early)
    for check in group:
        if check.is_due(exam):
            outcome = outcomes[early.index(check)] if check in early else _run(check, exam, say)
            exam = exam.after(outcome)
            if _was_cut(outcome):
                break
    return exam


def _seed_by_seed(group: list[Check], exam: Examination, say: Say) -> Examination:
    """Runs the checks on each seed, with the result of taking the seeds in order."""
    news: list[tuple[int, Outcome]] = []  # spares later seeds the work that would be thrown away below

    def take(seed: int) -> list[tuple[Check, Outcome]]:
        here = replace(exam, point=exam.at(seed))
        results: list[tuple[Check, Outcome]] = []
        for outcome in [outcome for earlier, outcome in news if earlier < seed]:
            here = here.after(Outcome(disproves=outcome.disproves, adapt=outcome.adapt))
        for index, check in enumerate(group):
            if check.is_due(here):
                if _was_cut(outcome := _run(check, here, say)):
                    # The seed's trials and findings stand, but half of its evidence may explain nothing.
                    kept = [(earlier, replace(done, facts=())) for earlier, done in results]
                    return [*kept, *((later, _never_reached([later], here, seed)) for later in group[index:])]
                results.append((check, outcome))
                here = here.after(outcome)
                if outcome.disproves or outcome.adapt:
                    news.append((seed, outcome))
        return results

    for results in exam.workers.map(take, exam.scope.seeds):
        for check, outcome in results:
            if check.is_meaningful(exam):
                exam = exam.after(outcome)
    return exam


def _seed_after_seed(group: list[Check], exam: Examination, say: Say) -> Examination:
    """Runs one check on each seed in turn, with what the earlier seeds returned."""
    (check,) = group
    for seed in (seed for seed in exam.scope.seeds if seed >= exam.point.seed):
        if check.is_due(exam):
            outcome = _run(check, replace(exam, point=exam.at(seed)), say)
            exam = exam.after(_never_reached(group, exam, seed) if _was_cut(outcome) else outcome)
    return exam


_RUNNERS = {Schedule.EACH_SEED: _seed_by_seed, Schedule.SEED_AFTER_SEED: _seed_after_seed}
