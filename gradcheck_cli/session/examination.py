"""The one loop over the checks. It alone decides what runs side by side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradcheck_cli.checks import CHECKS
from gradcheck_cli.checks.base import Check, Examination, Outcome, Schedule
from gradcheck_cli.checks.failures import own_failure
from gradcheck_cli.checks.survey.check import is_large
from gradcheck_cli.isolation.nursery import NurseryError, Stopped
from gradcheck_cli.messages import Reply
from gradcheck_cli.model import Finding

Say = Callable[[str], None]
_Result = tuple[Check, Outcome]


def guarded(work: str, call: Callable[[], Reply]) -> Reply | Finding:
    """Returns what the call does, or a finding that owns our bug, which must cost no other result."""
    try:
        return call()
    except (Stopped, NurseryError):
        raise
    except Exception:
        return own_failure(work)


def examine(exam: Examination, say: Say, checks: Sequence[Check] = CHECKS) -> Examination:
    names = [check.name for check in checks]
    for group in _groups(checks[: names.index(exam.scope.last_check) + 1 if exam.scope.last_check else None]):
        run = _seed_by_seed if group[0].schedule is Schedule.EACH_SEED else _one_after_another
        exam = run(group, exam, say)
    return exam


def _groups(checks: Sequence[Check]) -> list[list[Check]]:
    groups: list[list[Check]] = []
    for check in checks:
        by_seed = groups and groups[-1][-1].schedule is check.schedule is Schedule.EACH_SEED
        if not (by_seed or check.schedule is Schedule.BESIDE_PREVIOUS):
            groups.append([])
        groups[-1].append(check)
    return groups


def _run(check: Check, exam: Examination, say: Say) -> Outcome:
    say(check.name)
    outcome = guarded(f"check '{check.name}'", lambda: check.run(exam))
    return Outcome([outcome]) if isinstance(outcome, Finding) else outcome


def _one_after_another(group: list[Check], exam: Examination, say: Say) -> Examination:
    """Runs the checks. On a GPU they start together, and one that proves not to be due is thrown away.

    On the CPU, other work would take the cores on which the repeats' threads race.
    """
    overlap = exam.on_gpu and exam.scope.thorough and not is_large(exam)
    early = [check for check in group if overlap and check.is_due(exam)]
    outcomes = exam.workers.map(partial(_run, exam=exam, say=say), early)
    for check in group:
        if check.is_due(exam):
            exam = exam.after(outcomes[early.index(check)] if check in early else _run(check, exam, say))
    return exam


def _seed_by_seed(group: list[Check], exam: Examination, say: Say) -> Examination:
    """Runs the checks on each seed, with the result of taking the seeds in order."""
    news: list[tuple[int, Outcome]] = []  # spares later seeds the work that would be thrown away below

    def take(seed: int) -> list[_Result]:
        here, results = replace(exam, point=exam.at(seed)), []
        for outcome in [outcome for earlier, outcome in news if earlier < seed]:
            here = here.after(Outcome(disproves=outcome.disproves, calling=outcome.calling))
        for check in group:
            if check.is_due(here):
                results.append((check, outcome := _run(check, here, say)))
                here = here.after(outcome)
                news.extend([(seed, outcome)] if outcome.disproves or outcome.calling else [])
        return results

    by_seed = exam.workers.map(take, exam.scope.seeds)
    for check, outcome in itertools.chain.from_iterable(by_seed):
        exam = exam.after(outcome) if check.is_meaningful(exam) else exam
    return exam
