"""Seeks state that earlier calls leave behind. It repeats itself in fresh processes, and a race does not."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from gradcheck_cli.checks.base import Examination, Outcome
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.repeatability.data import Fingerprint, Trace
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Finding, Obligation, Status
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.rounding.tolerances import MANY, exceeds_reordering


def seek_state(exam: Examination, point: Point, rounding: Format, repeats: int) -> Outcome:
    """Calls the op on inputs B, A in one fresh process, and on A, B, A, ... in another.

    A difference counts if two more processes show it too.
    """
    requests = Trace(point, "BA"), Trace(point, "AB" + "A" * repeats)
    ask = partial(exam.workers.ask, fresh=True)
    runs: list[list[Fingerprint]] = [[], []]
    for run in runs:
        for reply in (map if exam.is_large else exam.workers.map)(ask, requests):
            if isinstance(reply, Failure):
                return Outcome(obligations=[_not_sought(reply)])
            run += reply
        if not (found := diagnose_state(point, runs[0], run, rounding)):
            break
    return Outcome([found] if found else [])


def _not_sought(failure: Failure) -> Obligation:
    if failure.is_ours:
        status, why = Status.OUR_BUG, "gradcheck-doctor itself failed"
    elif failure.stage != "load" and not failure.spoils_worker:  # it has run on the inputs as given
        status, why = Status.NOT_APPLICABLE, "the op does not take the other inputs that this needs"
    else:
        status, why = Status.FAILED, "the op failed in a fresh process"
    return Obligation("state from earlier calls", status, f"{why}: {headline(failure)}")


def _distances(first: Fingerprint, second: Fingerprint) -> list[float]:
    """Returns the measure of numerics/closeness.py for each result. This process has no torch to ask."""
    return [
        max(abs(a - b) for a, b in zip(one, other, strict=True)) / (max(map(abs, (*one, *other))) or 1.0)
        for one, other in zip(first, second, strict=False)
    ]


def diagnose_state(
    point: Point, run: Sequence[Fingerprint], rerun: Sequence[Fingerprint], rounding: Format
) -> Finding | None:
    """Returns a finding if equal inputs give results that are much further apart than the two runs are."""
    fresh_b, a_after_b, fresh_a, b_after_a, *a_again = run
    after = "after a call on other inputs of the same shape"
    pairs = [(fresh_a, a_after_b, after), (fresh_b, b_after_a, after)]
    pairs += [(fresh_a, again, "when the call is repeated") for again in a_again]
    chance = [max(column) for column in zip(*map(_distances, run, rerun), strict=False)]
    for first, second, when in pairs:
        for distance, noise in zip(_distances(first, second), chance, strict=False):
            if distance > MANY * noise and exceeds_reordering(distance, rounding):
                evidence = [
                    f"An output or gradient for the same inputs changes by about {percent(distance)} {when}.",
                    "A fresh process gives the very same sequence of results, which a race would not.",
                ]
                summary, limit = "The op's results depend on the calls made before.", rounding.reordering
                return finding(
                    "nondeterminism", "state", summary, evidence, point, conditions={"limit": limit}
                )
    return None
