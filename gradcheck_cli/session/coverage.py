"""What was examined and what was cut, and so whether a verdict was earned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradcheck_cli.checks import SUBJECTS
from gradcheck_cli.checks.base import Examination, Premise
from gradcheck_cli.checks.reference.check import COMPARISON, reference_trial
from gradcheck_cli.checks.stock.check import EXPLANATION, TRIALS
from gradcheck_cli.checks.stock.trials import failed_trials
from gradcheck_cli.model import Trial
from gradcheck_cli.phrases import count
from gradcheck_cli.plan import Setting

_MOST_PLACES = 3  # named for one kind of cut, since a sweep may have thousands


@dataclass(frozen=True)
class Finished:
    """A fact: this check ran to its end."""

    check: str


@dataclass(frozen=True)
class Cut:
    """A fact: this check was stopped or never reached, on one seed or altogether."""

    check: str
    seed: int | None = None


def _finished(exam: Examination) -> set[str]:
    return {fact.check for fact in exam.facts(Finished)}


def _missing(exam: Examination) -> list[str]:
    """Returns the subjects that were cut before they had finished on any seed."""
    cut = {fact.check for fact in exam.facts(Cut)} - _finished(exam)
    return [subject for subject in SUBJECTS if subject in cut]


def _cut_seeds(exam: Examination) -> list[int]:
    return sorted({fact.seed for fact in exam.facts(Cut) if fact.seed is not None})


def _explanation_was_cut(exam: Examination) -> bool:
    return Cut(EXPLANATION.name) in exam.facts(Cut) and bool(failed_trials(exam))


def checked(examined: Sequence[Examination]) -> list[str]:
    """Returns the subjects whose check finished, and was cut for no dtype or choice of parameters."""
    finished = {name for exam in examined for name in _finished(exam)}
    missing = {name for exam in examined for name in _missing(exam)}
    return [subject for subject in SUBJECTS if subject in finished - missing]


def unexplained_trials(exam: Examination) -> list[Trial]:
    """Returns the failing trials whose reason there was no time to seek."""
    seeds = set(_cut_seeds(exam))
    return [trial for trial in failed_trials(exam) if trial.seed in seeds or _explanation_was_cut(exam)]


def is_unsettled(exam: Examination, *, would_pass: bool) -> bool:
    """Whether too much was cut to call the gradient right. A `pass` may hide no failing trial."""
    return bool(_missing(exam) or _explanation_was_cut(exam) or (would_pass and unexplained_trials(exam)))


def all_trials(exam: Examination) -> list[Trial]:
    """Returns its trials in the order of their seeds, with those that were cut as `not-run`."""
    if exam.point.by_reference:
        ran_on, was_cut = (
            {trial.seed for trial in exam.trials},
            any(c.check == COMPARISON.name for c in exam.facts(Cut)),
        )
        left = [reference_trial(exam.at(seed), "not-run") for seed in exam.scope.seeds if seed not in ran_on]
        return [*exam.trials, *left * was_cut]
    if Premise.CALLABLE in exam.disproved or all(cut.check != TRIALS.name for cut in exam.facts(Cut)):
        return exam.trials
    point, ran = exam.point, {(trial.seed, Setting.of(trial)) for trial in exam.trials}
    cut = [
        Trial(point.check, point.dtype, seed=seed, params=point.params, outcome="not-run", **vars(each))
        for seed in exam.scope.seeds
        for each in exam.scope.settings
        if (seed, each) not in ran
    ]
    return sorted([*exam.trials, *cut], key=lambda trial: trial.seed)


def what_was_cut(examined: Sequence[Examination]) -> list[str]:
    """Returns phrases such as "seeds 3 to 9 in float64"."""
    places: dict[str, list[str]] = {}
    for exam in examined:
        for work in _cut_work(exam):
            places.setdefault(work, []).append(_place(exam))
    return [f"{work} in {_some_of(list(dict.fromkeys(where)))}" for work, where in places.items()]


def _cut_work(exam: Examination) -> Iterator[str]:
    seeds = _cut_seeds(exam)
    if missing := _missing(exam):
        yield f"the {_listed(missing)} check{'s' * (len(missing) > 1)}"
    elif len(seeds) > 2 and seeds[-1] - seeds[0] < len(seeds):
        yield f"seeds {seeds[0]} to {seeds[-1]}"
    elif seeds:
        yield f"seed{'s' * (len(seeds) > 1)} {_some_of(list(map(str, seeds)))}"
    elif any(cut.check == TRIALS.name for cut in exam.facts(Cut)):
        yield "the trials"
    if (unexplained := unexplained_trials(exam)) and not any(found.defect for found in exam.findings):
        yield f"explaining {count(len(unexplained), 'failing trial')}"


def _place(exam: Examination) -> str:
    point = exam.point
    details = [*["second order"] * (point.order == 2), *(f"{k}={v}" for k, v in point.params.items())]
    return f"{point.dtype} ({', '.join(details)})" if details else point.dtype


def _some_of(items: list[str]) -> str:
    more = len(items) - _MOST_PLACES
    return _listed([*items[:_MOST_PLACES], f"{more:,} more"] if more > 1 else items)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
