"""What a pass would vouch for, and how each of those things ended.

A check that was wanted must finish, or say why it did not. One that is silent has failed, so no path through
the checks can clear an op by leaving something out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcheck_cli.checks import CHECKS, SUBJECTS
from gradcheck_cli.checks.base import Examination, Premise
from gradcheck_cli.checks.intent import is_surrogate
from gradcheck_cli.plans.options import MODES
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Obligation, Status, Trial
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.session.examination import Cut, Finished

BLOCKED = "this op's finding must be fixed first"
_MOST_PLACES = 3  # named for one thing that was left out, since a sweep may have thousands


def obligations_of(examined: Sequence[Examination], why_cut: str, *, would_pass: bool) -> list[Obligation]:
    """Returns those that were not checked. Each that holds for only some examinations names them."""
    places: dict[tuple[str, Status], dict[str, Obligation]] = {}
    for exam in examined:
        for each in _left_out(exam, why_cut, would_pass=would_pass):
            places.setdefault((each.what, each.status), {}).setdefault(place_of(exam), each)
    everywhere, merged = set(map(place_of, examined)), []
    for by_place in places.values():
        first = next(iter(by_place.values()))
        where = "" if by_place.keys() == everywhere else f" in {listed(list(by_place), _MOST_PLACES)}"
        merged.append(replace(first, what=first.what + where))
    return merged


def checked(examined: Sequence[Examination]) -> list[str]:
    """Returns the subjects whose check finished, and nowhere failed or was cut."""
    finished = {name for exam in examined for name in _finished(exam)}
    left_out = (each for exam in examined for each in _left_out(exam, "", would_pass=False))
    owed = {each.what for each in left_out if each.status.forbids_pass}
    return [subject for subject in SUBJECTS if subject in finished - owed]


def all_trials(exam: Examination) -> list[Trial]:
    """Returns its trials in the order of their seeds, with those that were cut as `not-run`."""
    if Premise.CALLABLE in exam.disproved or not _trials_were_cut(exam):
        return exam.trials
    point, ran = exam.point, {(trial.seed, Setting.of(trial)) for trial in exam.trials}
    cut = [
        Trial(point.check, point.dtype, seed=seed, params=point.params, outcome="not-run", **vars(setting))
        for seed in exam.scope.seeds
        for setting in ([Setting(0.0, 0.0, 0.0)] if point.by_reference else exam.scope.settings)
        if (seed, setting) not in ran
    ]
    return sorted([*exam.trials, *cut], key=lambda trial: trial.seed)


def place_of(exam: Examination) -> str:
    """Returns words such as "float64 (second order, N=3)"."""
    point = exam.point
    details = [f"{name}={value}" for name, value in point.params.items()]
    if point.order == 2:
        details.insert(0, "second order")
    return f"{point.dtype} ({', '.join(details)})" if details else point.dtype


def _left_out(exam: Examination, why_cut: str, *, would_pass: bool) -> Iterator[Obligation]:
    """Yields all that one examination did not check, whether or not a check has said so."""
    checked_on_some_seed = {each.what for each in exam.obligations if each.status is Status.CHECKED}
    for each in exam.obligations:
        if each.status is Status.OUR_BUG or each.what not in checked_on_some_seed:
            yield each
    unfinished = {fact.check.name for fact in exam.facts(Cut)} - _finished(exam)
    cut = [subject for subject in SUBJECTS if subject in unfinished]
    accounted_for = {*_finished(exam), *cut, *(each.what for each in exam.obligations)}
    yield from (_never_finished(exam, subject) for subject in _wanted(exam) if subject not in accounted_for)
    yield from (Obligation(subject, Status.CUT, why_cut) for subject in cut)
    seeds = sorted({fact.seed for fact in exam.facts(Cut) if fact.seed is not None})
    if not cut and (seeds or _trials_were_cut(exam)):
        yield Obligation(_in_words(seeds) if seeds else "the trials", Status.CURTAILED, why_cut)
    explanation_was_cut = any(fact.check.explains_trials for fact in exam.facts(Cut))
    if any(explanation_was_cut or trial.seed in seeds for trial in exam.failed_trials):
        # A pass may hide no failing trial. A harmless finding needs only one that was explained.
        status = Status.CUT if would_pass or explanation_was_cut else Status.CURTAILED
        yield Obligation("why trials fail", status, why_cut)
    for found in filter(is_surrogate, exam.allowed):
        if found.input:
            yield Obligation(f"the gradient of {found.input}", Status.ALLOWED, "it is declared a surrogate")
    for found in exam.findings:
        if found.input and found.verdict == "inconclusive":
            yield Obligation(f"the gradient of {found.input}", Status.BLOCKED, "its check was inconclusive")


def _wanted(exam: Examination) -> list[str]:
    """Returns the subjects that the plan asks for in this examination."""
    names = {check.name for check in CHECKS if check.is_wanted(exam)} - (set(MODES) - set(exam.plan.modes))
    return [subject for subject in exam.plan.only_checks or SUBJECTS if subject in names]


def _never_finished(exam: Examination, subject: str) -> Obligation:
    """Returns the obligation of a check that was wanted, and neither finished nor said why."""
    if any(found.defect is not False for found in exam.findings):
        return Obligation(subject, Status.BLOCKED, BLOCKED)
    if subject == "gradient" and any(found.cause == "value" for found in exam.allowed):
        return Obligation(subject, Status.ALLOWED, "it differs on purpose")
    if exam.allowed:
        why = "it cannot be judged while the op breaks the rule that was allowed"
        return Obligation(subject, Status.FAILED, why)
    return Obligation(subject, Status.FAILED, "the checks that it builds on gave no result")


def _finished(exam: Examination) -> set[str]:
    return {fact.check.name for fact in exam.facts(Finished)}


def _trials_were_cut(exam: Examination) -> bool:
    return any(cut.check.runs_trials for cut in exam.facts(Cut))


def _in_words(seeds: Sequence[int]) -> str:
    if len(seeds) > 2 and seeds[-1] - seeds[0] < len(seeds):
        return f"seeds {seeds[0]} to {seeds[-1]}"
    return f"seed{'s' if len(seeds) > 1 else ''} {listed(list(map(str, seeds)), _MOST_PLACES)}"
