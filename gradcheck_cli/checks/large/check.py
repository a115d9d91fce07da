"""Grows the inputs past each limit, and narrows down the size at which a failure begins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.facts import DeviceTooSmall, Survey
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.findings import point_of
from gradcheck_cli.checks.large.advice import advise
from gradcheck_cli.checks.large.data import (
    CONTROL,
    Axis,
    FindAxes,
    NoRoom,
    RepeatMismatch,
    SizeLimits,
    TrySizes,
)
from gradcheck_cli.checks.large.judge import Onset, Stop, diagnose_onset, is_symptom, no_room, why_stopped
from gradcheck_cli.checks.large.script import large_experiment
from gradcheck_cli.isolation.messages import Assignment, Failure
from gradcheck_cli.isolation.op_workers import VacateGpu
from gradcheck_cli.native.faults import read_native_fault, with_native_line
from gradcheck_cli.native.sanitizer import with_kernel_line
from gradcheck_cli.plans.cases import CASE, LARGE_INDEX
from gradcheck_cli.results.model import Finding, Obligation, Status
from gradcheck_cli.results.phrases import listed

LIMITS = SizeLimits()
_MOST_CRASHES = 4  # on small inputs that were repeated in the wrong way
_PILOT = 128  # a call this many times smaller shows how long the large one will take
_MARGIN = 1 / 64  # past a limit; also how closely an onset is placed
_STEPS, _ROUNDS = 12, 2  # of narrowing. A crash ends its worker, so each round tries many sizes in turn.


def _last_within_limits(axis: Axis) -> set[int]:
    """Returns the largest size within each limit. The grid's counts only if it comes first."""
    by_offset = {LIMITS.offset // extent.elements for extent in (axis.largest, axis.largest_made)}
    return {*by_offset, min(LIMITS.grid // axis.length(1), *by_offset)}


def _sizes_past_limits(axis: Axis) -> list[int]:
    marks = _last_within_limits(axis)
    # A whole period lies past each.
    sizes = {mark + 2 + int(mark * _MARGIN) for mark in marks} | {max(marks) // _PILOT}
    return sorted({max(size, CONTROL) for size in sizes})


def _try(exam: Examination, axis: Axis, sizes: Sequence[int], passing: int) -> Onset | None:
    request = TrySizes(
        exam.point, axis.of_inputs, axis.sums, axis.peak_bytes, tuple(sizes), exam.plan.timeout
    )
    stop: Stop | None = exam.workers.ask(request, fresh=True)
    if stop is None:
        return None
    failing = (stop.journal or (CONTROL,))[-1] if isinstance(stop, Failure) else stop.periods
    return Onset(axis, max([passing, *(size for size in sizes if size < failing)]), failing, stop)


def _narrowed(exam: Examination, onset: Onset) -> Onset | None:
    """Returns the onset within a small gap, or None if a mismatch does not show again."""
    between = {mark + step for mark in _last_within_limits(onset.axis) for step in range(3)}
    for attempt in range(1 + _ROUNDS):
        sizes = [*sorted(size for size in between if onset.passing < size < onset.failing), onset.failing]
        again = _try(exam, onset.axis, sizes, onset.passing)
        if again is None or not is_symptom(again.stop, exam.point):
            return None if again is None and not attempt and isinstance(onset.stop, RepeatMismatch) else onset
        onset = again
        if onset.failing - onset.passing <= max(1, onset.passing * _MARGIN):
            break
        ratio = onset.failing / onset.passing
        between = {round(onset.passing * ratio ** (step / _STEPS)) for step in range(1, _STEPS)}
    return onset


def _find_axes(exam: Examination) -> tuple[Axis, ...] | NoRoom | Failure:
    request = FindAxes(exam.point)
    while isinstance(reply := exam.workers.ask(request, fresh=True), Failure):
        if not (reply.spoils_worker and reply.journal) or len(request.crashed) == _MOST_CRASHES:
            break
        request = replace(request, crashed=(*request.crashed, reply.journal[-1]))
    return reply


def _left_out(status: Status, why: str, *facts: object) -> Outcome:
    return Outcome(facts=facts, obligations=[Obligation(LARGE_INDEX, status, why)])


def _examine_axis(exam: Examination, axis: Axis) -> Outcome:
    onset = _try(exam, axis, _sizes_past_limits(axis), CONTROL)
    if onset is None:
        return Outcome()
    if not is_symptom(onset.stop, exam.point):
        stop = onset.stop
        if isinstance(stop, NoRoom):  # the user wants to know what the whole case needs
            top = _sizes_past_limits(axis)[-1]
            stop = replace(stop, periods=top, needed=top * axis.peak_bytes)
        return _left_out(*why_stopped(replace(onset, stop=stop)), stop)
    if (narrowed := _narrowed(exam, onset)) is None:
        return _left_out(
            Status.FAILED, f"copies of one sample differed once, with {axis.describe(onset.failing)}"
        )
    found = diagnose_onset(narrowed, exam.point, LIMITS)
    if isinstance(found, str):
        return _left_out(Status.FAILED, found)
    fault = read_native_fault(narrowed.stop.output) if isinstance(narrowed.stop, Failure) else None
    return Outcome([with_native_line(found, fault.frames, "The fault is") if fault else found])


def try_large_sizes(exam: Examination) -> Outcome:
    """Returns the first defect, or else what was not tried. What the machine cannot do is only listed."""
    if not exam.workers.isolated:
        return _left_out(Status.NOT_APPLICABLE, "the op could not be sent to a worker process")
    if exam.point.sparse:
        return _left_out(Status.NOT_APPLICABLE, "it takes dense tensors only")
    axes = _find_axes(exam)
    if isinstance(axes, NoRoom):
        return _left_out(Status.NOT_APPLICABLE, no_room(axes), axes)
    if isinstance(axes, Failure) and axes.is_ours and not axes.spoils_worker:
        return _left_out(Status.OUR_BUG, f"gradcheck-doctor itself failed: {headline(axes)}")
    if isinstance(axes, Failure):
        return _left_out(Status.NOT_APPLICABLE, f"repeated inputs may not be valid: {headline(axes)}")
    if not axes:
        return _left_out(
            Status.NOT_APPLICABLE, "no axis was found along which samples are independent, as in a batch"
        )
    passed: list[str] = []
    stopped = None
    for axis in axes:
        outcome = _examine_axis(exam, axis)
        if outcome.findings:
            return outcome
        passed += [] if outcome.obligations else [axis.describe(_sizes_past_limits(axis)[-1])]
        if outcome.obligations and (stopped is None or outcome.obligations[0].status.forbids_pass):
            stopped = outcome
    if not passed:
        return stopped or Outcome()
    note = f"Copies of one sample gave equal results in {exam.point.dtype}, with {listed(passed)}."
    return replace(stopped or Outcome(), notes=[note])


def _run(exam: Examination) -> Outcome:
    """Runs the case that the user named, for which only the op's own refusal is an excuse."""
    outcome = try_large_sizes(exam)
    owed = [
        replace(each, status=Status.FAILED) if each.status is Status.NOT_APPLICABLE else each
        for each in outcome.obligations
    ]
    lacks_room = exam.on_gpu and any(isinstance(fact, NoRoom) for fact in outcome.facts)
    return replace(outcome, obligations=owed, facts=[DeviceTooSmall()] if lacks_room else [])


def locate(found: Finding, examined: Sequence[Examination]) -> Finding | None:
    """Returns the finding with the kernel's line, where a GPU's sanitizer can tell it."""
    exam, known = examined[0], found.conditions
    if not (exam.on_gpu and "periods" in known and found.cause == "out-of-bounds"):
        return None
    exam.workers.ask(VacateGpu())
    point = point_of(found).wrapped(pinned=known["pinned"], through_grad=known.get("through_grad", False))
    request = TrySizes(
        point, tuple(known["axes"]), (), known["peak_bytes"], (known["periods"],), exam.plan.timeout
    )
    return with_kernel_line(found, Assignment(exam.plan.source, exam.device), request, exam.plan.timeout)


LARGE = Check(
    LARGE_INDEX,
    _run,
    assumes={Premise.RUNS, Premise.SAFE_MEMORY, Premise.REPEATS},
    needs=[Survey],
    is_wanted=lambda e: e.point.params.get(CASE) == LARGE_INDEX and e.point.order == 1 and e.scope.thorough,
    refine=locate,
    fix=advise,
    experiment=large_experiment,
)
LARGE_IF_POSSIBLE = replace(LARGE, run=try_large_sizes)
