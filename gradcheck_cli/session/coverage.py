"""What was examined, and what was cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradcheck_cli.checks import SUBJECTS
from gradcheck_cli.checks.base import Examination, Premise
from gradcheck_cli.checks.reference.check import COMPARISON, reference_trial
from gradcheck_cli.checks.stock.check import EXPLANATION, TRIALS
from gradcheck_cli.checks.stock.trials import failed_trials
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Trial
from gradcheck_cli.results.phrases import count, listed

MOST_PLACES = 3  # named for one thing that was left out, since a sweep may have thousands


@dataclass(frozen=True)
class Finished:
    """A fact: this check ran to its end."""

    check: str


@dataclass(frozen=True)
class Cut:
    """A fact: this check was stopped or never reached, on one seed or altogether."""

    check: str
    seed: int | None = None


def finished_checks(exam: Examination) -> set[str]:
    return {fact.check for fact in exam.facts(Finished)}


def cut_subjects(exam: Examination) -> list[str]:
    """Returns the subjects that were cut before they had finished on any seed."""
    cut = {fact.check for fact in exam.facts(Cut)} - finished_checks(exam)
    return [subject for subject in SUBJECTS if subject in cut]


def _cut_seeds(exam: Examination) -> list[int]:
    return sorted({fact.seed for fact in exam.facts(Cut) if fact.seed is not None})


def explanation_was_cut(exam: Examination) -> bool:
    return Cut(EXPLANATION.name) in exam.facts(Cut) and bool(failed_trials(exam))


def unexplained_trials(exam: Examination) -> list[Trial]:
    """Returns the failing trials whose reason there was no time to seek."""
    seeds = set(_cut_seeds(exam))
    return [trial for trial in failed_trials(exam) if trial.seed in seeds or explanation_was_cut(exam)]


def all_trials(exam: Examination) -> list[Trial]:
    """Returns its trials in the order of their seeds, with those that were cut as `not-run`."""
    if exam.point.by_reference:
        ran_on, was_cut = (
            {trial.seed for trial in exam.trials},
            any(c.check == COMPARISON.name for c in exam.facts(Cut)),
        )
        left = [reference_trial(exam.at(seed), "not-run") for seed in exam.scope.seeds if seed not in ran_on]
        return [*exam.trials, *left] if was_cut else exam.trials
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
        missing = cut_subjects(exam)
        checks = [f"the {listed(missing)} check{'s' if len(missing) > 1 else ''}"] if missing else []
        for work in (*(checks or cut_seeds_in_words(exam)), *unexplained_in_words(exam)):
            places.setdefault(work, []).append(place_of(exam))
    return [f"{work} in {listed(list(dict.fromkeys(where)), MOST_PLACES)}" for work, where in places.items()]


def cut_seeds_in_words(exam: Examination) -> Iterator[str]:
    seeds = _cut_seeds(exam)
    if len(seeds) > 2 and seeds[-1] - seeds[0] < len(seeds):
        yield f"seeds {seeds[0]} to {seeds[-1]}"
    elif seeds:
        yield f"seed{'s' if len(seeds) > 1 else ''} {listed(list(map(str, seeds)), MOST_PLACES)}"
    elif any(cut.check == TRIALS.name for cut in exam.facts(Cut)):
        yield "the trials"


def unexplained_in_words(exam: Examination) -> Iterator[str]:
    if (unexplained := unexplained_trials(exam)) and not any(found.defect for found in exam.findings):
        yield f"explaining {count(len(unexplained), 'failing trial')}"


def place_of(exam: Examination) -> str:
    point = exam.point
    details = [f"{name}={value}" for name, value in point.params.items()]
    if point.order == 2:
        details.insert(0, "second order")
    return f"{point.dtype} ({', '.join(details)})" if details else point.dtype
