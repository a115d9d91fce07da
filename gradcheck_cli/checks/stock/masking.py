"""Finds the `masked` that fits an op on sparse inputs, and says so if the user's test has the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Examination, Outcome
from gradcheck_cli.checks.facts import Rerun
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.stock.data import Masking, ReadUnstored
from gradcheck_cli.checks.stock.trials import as_written
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Finding, Trial

# With more elements stored than the op was given, its output may change shape, or it may raise.
_FROM_WRONG_MASKING = ("mismatch", "exception")


def _telling(outcome: Outcome) -> Sequence[Trial]:
    """Returns the trials that had copies if the op works in place, or else all."""
    return next((fact.trials for fact in outcome.facts if isinstance(fact, Rerun)), outcome.trials)


def _is_mended(written: Trial, other: Trial) -> bool:
    return written.outcome in _FROM_WRONG_MASKING and other.outcome not in (written.outcome, "exception")


def with_masking(exam: Examination) -> Outcome:
    """Runs the trials as written, and where they fail, again with the `masked` that fits."""
    outcome = as_written(exam, exam.point)
    trials, findings = _telling(outcome), outcome.findings
    failed = not outcome.disproves and any(trial.outcome in _FROM_WRONG_MASKING for trial in trials)
    unstored = exam.workers.ask(ReadUnstored(exam.point)) if failed else None
    masking = Masking(exam.point, None if isinstance(unstored, Failure) else unstored)
    if masking.unstored and (unstored == "nothing") != exam.point.masked:
        point = exam.point.with_masked(not exam.point.masked)
        other = as_written(exam, point)
        mends = any(map(_is_mended, trials, _telling(other)))
        if mends or not other.findings:
            masking, trials = replace(masking, point=point, mends=mends), _telling(other)
            findings = [*(found for found in findings if found.verdict != "error"), *other.findings]
    return replace(outcome, findings=findings, facts=[masking, Rerun(exam.point.seed, trials)])


def _fits_neither(point: Point) -> Finding:
    summary = "The gradient of the stored elements is right, but neither masked=True nor False fits the op."
    evidence = [
        "Elements that are not stored get a gradient, but not the one that they get as stored zeros.",
        "That is harmless only if nothing uses it. Mixing torch.mm and torch.sparse.mm has this effect.",
    ]
    remedy = "Return a gradient for the stored elements alone, as with grad.sparse_mask(input), or for all."
    return finding("inconclusive", None, summary, evidence, point, subject="unstored elements", remedy=remedy)


def diagnose_masking(exam: Examination) -> list[Finding]:
    """Returns why trials fail through `masked`, for an op whose stored elements' gradient is right."""
    maskings = exam.facts(Masking)
    if odd := next((masking for masking in maskings if masking.unstored == "other"), None):
        return [_fits_neither(exam.at(odd.point.seed))]
    if not (mended := next((masking for masking in maskings if masking.mends), None)):
        return []
    if mended.point.masked:
        summary = "The op works on the stored elements alone, and the test lacks masked=True."
        evidence = [
            "Without it, gradcheck stores every missing element as a zero and steps those too.",
            "If they are meant to get a gradient, the backward lacks it.",
        ]
    else:
        summary = (
            "The op also gives a gradient to elements that are not stored, and the test has masked=True."
        )
        evidence = ["With it, gradcheck expects zero there."]
    return [finding("precision", "sparse", summary, evidence, exam.at(mended.point.seed))]
