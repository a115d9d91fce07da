"""What a pass would vouch for, and how each of those things ended.

A check that was wanted must finish, or say why it did not. One that is silent has failed, so no path through
the checks can clear an op by leaving something out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcheck_cli.checks import CHECKS, SUBJECTS
from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.derivative.check import DERIVATIVE
from gradcheck_cli.checks.memory.check import MEMORY
from gradcheck_cli.plans.options import MODES
from gradcheck_cli.results.model import Obligation, Status
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.session import coverage

BLOCKED = "a finding stands in the way"


def obligations_of(examined: Sequence[Examination], why_cut: str, *, would_pass: bool) -> list[Obligation]:
    """Returns those that were not checked. Each that holds for only some examinations names them."""
    places: dict[tuple[str, Status], dict[str, Obligation]] = {}
    for exam in examined:
        for each in _left_out(exam, why_cut, would_pass=would_pass):
            places.setdefault((each.what, each.status), {}).setdefault(coverage.place_of(exam), each)
    everywhere, merged = set(map(coverage.place_of, examined)), []
    for by_place in places.values():
        first = next(iter(by_place.values()))
        where = "" if by_place.keys() == everywhere else f" in {listed(list(by_place), coverage.MOST_PLACES)}"
        merged.append(replace(first, what=first.what + where))
    return merged


def checked(examined: Sequence[Examination]) -> list[str]:
    """Returns the subjects whose check finished, and nowhere failed or was cut."""
    finished = {name for exam in examined for name in coverage.finished_checks(exam)}
    left_out = (each for exam in examined for each in _left_out(exam, "", would_pass=False))
    owed = {each.what for each in left_out if each.status.forbids_pass}
    return [subject for subject in SUBJECTS if subject in finished - owed]


def _left_out(exam: Examination, why_cut: str, *, would_pass: bool) -> Iterator[Obligation]:
    checked_on_some_seed = {each.what for each in exam.obligations if each.status is Status.CHECKED}
    for each in exam.obligations:
        if each.status is Status.OUR_BUG or each.what not in checked_on_some_seed:
            yield each
    cut = coverage.cut_subjects(exam)
    accounted_for = {*coverage.finished_checks(exam), *cut, *(each.what for each in exam.obligations)}
    yield from (_never_finished(exam, subject) for subject in _wanted(exam) if subject not in accounted_for)
    yield from (Obligation(subject, Status.CUT, why_cut) for subject in cut)
    for seeds in () if cut else coverage.cut_seeds_in_words(exam):
        yield Obligation(seeds, Status.CURTAILED, why_cut)
    if coverage.unexplained_trials(exam):
        # A pass may hide no failing trial. A harmless finding needs only one that was explained.
        status = Status.CUT if would_pass or coverage.explanation_was_cut(exam) else Status.CURTAILED
        yield Obligation("why trials fail", status, why_cut)
    for found in exam.allowed:
        if found.input and found.cause == "value" and found.rule in (None, "surrogate"):
            yield Obligation(f"the gradient of {found.input}", Status.ALLOWED, "it is declared a surrogate")
    for found in exam.findings:
        if found.input and found.verdict == "inconclusive":
            yield Obligation(f"the gradient of {found.input}", Status.BLOCKED, "its check was inconclusive")


def _wanted(exam: Examination) -> list[str]:
    names = {check.name for check in CHECKS if check.is_wanted(exam)} - (set(MODES) - set(exam.plan.modes))
    return [subject for subject in exam.plan.only_checks or SUBJECTS if subject in names]


def _never_finished(exam: Examination, subject: str) -> Obligation:
    if subject == MEMORY.name and not exam.workers.isolated:
        return Obligation(subject, Status.NOT_APPLICABLE, "the op could not be sent to a worker process")
    if any(found.defect is not False for found in exam.findings):
        return Obligation(subject, Status.BLOCKED, BLOCKED)
    if subject == DERIVATIVE.name and any(found.cause == "value" for found in exam.allowed):
        return Obligation(subject, Status.ALLOWED, "it differs on purpose")
    if exam.allowed:
        return Obligation(subject, Status.FAILED, "a finding that is allowed stands in the way")
    return Obligation(subject, Status.FAILED, "the checks that it builds on gave no result")
