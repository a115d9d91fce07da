"""Tests the reference itself, compares the op with it on each seed, and weighs the seeds together."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule
from gradcheck_cli.checks.facts import NeedsSlopes, WiderForward
from gradcheck_cli.checks.failures import diagnose_failure, outcome_of
from gradcheck_cli.checks.reference.data import IN_REFERENCE, CheckReference, Compare, Compared
from gradcheck_cli.checks.reference.fix import recommend_tolerances
from gradcheck_cli.checks.reference.judge import confirm, convictions, obligations, reference_failed
from gradcheck_cli.checks.reference.script import reference_experiment
from gradcheck_cli.isolation.messages import Convention, Failure, Point
from gradcheck_cli.results.model import Finding, Obligation, Status, Trial, TrialOutcome
from gradcheck_cli.results.phrases import count

_TORCHS_CONVENTIONS: tuple[Convention, ...] = ("symmetric", "triangular", "padding")


def _trial(point: Point, outcome: TrialOutcome, detail: str | None = None) -> Trial:
    return Trial("reference", point.dtype, 0.0, 0.0, 0.0, 0.0, point.seed, point.params, outcome, detail)


def _test_reference(exam: Examination) -> Outcome:
    """Seeks a gradient of the reference's that neither torch's conventions nor an allowed stop explain."""
    explained: tuple[str | None, ...] = ()

    def ask(*conventions: Convention) -> Finding | Failure | None:
        point = exam.point.wrapped(conventions=conventions)
        return exam.workers.ask(CheckReference(point, exam.plan.max_error, explained))

    # The comparison shows a failure for what it is.
    while isinstance(found := ask(), Finding):
        may_stop = exam.plan.allows(replace(found, rule="stop-gradient"))
        held = ask(*_TORCHS_CONVENTIONS, "stop-gradient") if may_stop else ask(*_TORCHS_CONVENTIONS)
        if isinstance(held, Failure) or (held and held.input == found.input):
            return Outcome([found], facts=[NeedsSlopes(), replace(exam.fact(WiderForward), best="reference")])
        explained += (found.input,)
    return Outcome()


def _failed(point: Point, failure: Failure) -> Outcome:
    """Puts a failure down to the reference if that was running, and else to the op."""
    theirs = failure.stage == "probe" and failure.spoils_worker and failure.journal[-1:] == (IN_REFERENCE,)
    found = reference_failed(point, failure) if theirs else diagnose_failure(failure, point)
    trial = _trial(point, outcome_of(failure), found.evidence[0])
    return Outcome([found], trials=[trial], disproves={Premise.CALLABLE} if failure.spoils_worker else set())


def _compare(exam: Examination) -> Outcome:
    """Runs one seed's trial. Once the op is convicted, later seeds add no findings."""
    point, earlier, arithmetic = exam.point, exam.facts(Compared), exam.fact(WiderForward).arithmetic
    step_bits = earlier[0].step_bits if earlier else None
    convicted = any(found.defect and "result" in found.conditions for found in exam.findings)
    reply = exam.workers.ask(Compare(point, exam.plan.max_error, arithmetic, step_bits, convicted))
    if isinstance(reply, Failure):
        return _failed(point, reply)
    if isinstance(reply, Finding):
        trial = _trial(point, "mismatch" if reply.defect else "exception", reply.summary)
        return Outcome([] if convicted else [reply], trials=[trial])
    differs = any(reading.disagreement for reading in reply.readings)
    if exam.facts(NeedsSlopes):  # the reference vouches for the outputs alone
        reply = replace(reply, readings=[reading for reading in reply.readings if not reading.place])
    findings, surplus = convictions(point, reply), count(reply.surplus, "output")
    outcome: TrialOutcome = "mismatch" if findings or differs else "pass"
    return Outcome(
        # A detached output stops nothing, since the others' gradients are still compared.
        [] if convicted else [*findings, *(() if earlier else reply.detached)],
        [f"Not compared: {surplus} that the reference has and the op lacks."] if reply.surplus else [],
        [] if findings else [reply],
        trials=[_trial(point, outcome, findings[0].summary if findings else None)],
        obligations=obligations(reply),
    )


def _compare_outputs(exam: Examination) -> Outcome:
    """Finite differences judge the gradient, so only the outputs are held to the reference."""
    for point in exam.probed_points():
        outcome = _compare(replace(exam, point=point))
        if defects := [found for found in outcome.findings if found.defect]:
            return Outcome(defects)
        if unused := next(iter(outcome.findings), None):
            why = f"{unused.summary} {unused.evidence[0]}".removesuffix(".")
            status = Status.NOT_APPLICABLE if "draws" in unused.conditions else Status.FAILED
            return Outcome(obligations=[Obligation("reference", status, why[0].lower() + why[1:])])
        exam = exam.after(outcome)
    lacking = dict.fromkeys(name for compared in exam.facts(Compared) for name in compared.lacking)
    why = "the reference does not return it"
    return Outcome(
        obligations=[Obligation(f"the value of the {name}", Status.NOT_APPLICABLE, why) for name in lacking]
    )


def _has_agreed(exam: Examination) -> bool:
    return not any("witness" in found.conditions for found in exam.findings)


_SOUND = {Premise.CALLABLE, Premise.RUNS, Premise.SAFE_MEMORY, Premise.REPEATS}

OUTPUTS = Check(
    "reference",
    _compare_outputs,
    _SOUND,
    [WiderForward],
    is_wanted=lambda exam: (
        exam.plan.has_reference and exam.point.order == 1 and not exam.plan.is_held_to_reference
    ),
)
SOUNDNESS = Check(
    "soundness of the reference",
    _test_reference,
    _SOUND,
    [WiderForward],
    is_wanted=lambda exam: exam.point.by_reference and not exam.plan.surrogate,
)
COMPARISON = Check(
    "reference",
    _compare,
    _SOUND,
    [WiderForward],
    is_wanted=lambda exam: exam.point.by_reference,
    schedule=Schedule.SEED_AFTER_SEED,
    experiment=reference_experiment,
    recommend=recommend_tolerances,
    runs_trials=True,
)
AGREEMENT = Check(
    "gradient",
    lambda exam: confirm(exam.point, exam.facts(Compared)),
    needs=[Compared],
    applies=_has_agreed,
    is_wanted=lambda exam: exam.point.by_reference,
)
