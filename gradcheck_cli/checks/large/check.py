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
    LeftOut,
    RepeatMismatch,
    SizeLimits,
    TrySizes,
)
from gradcheck_cli.checks.large.judge import Onset, diagnose_onset, excuse_for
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
    """Returns a size just past each limit, and a far smaller one by which to foresee their time."""
    marks = _last_within_limits(axis)
    # A whole period lies past each.
    sizes = {mark + 2 + int(mark * _MARGIN) for mark in marks} | {max(marks) // _PILOT}
    return sorted({max(size, CONTROL) for size in sizes})


def _try(exam: Examination, axis: Axis, sizes: Sequence[int], passing: int) -> Onset | LeftOut | None:
    """Returns where the op first goes wrong among these sizes, or None if it passes them all."""
    request = TrySizes(
        exam.point, axis.of_inputs, axis.sums, axis.peak_bytes, tuple(sizes), exam.plan.timeout
    )
    stop = exam.workers.ask(request, fresh=True)
    if stop is None or isinstance(stop, LeftOut):
        return stop
    failing = (stop.journal or (CONTROL,))[-1] if isinstance(stop, Failure) else stop.periods
    if isinstance(stop, Failure) and (excuse := excuse_for(stop, axis, failing, exam.point)):
        return excuse
    return Onset(axis, max([passing, *(size for size in sizes if size < failing)]), failing, stop)


def _narrowed(exam: Examination, onset: Onset) -> Onset | None:
    """Returns the onset within a small gap, or None if a mismatch does not show again."""
    between = {mark + step for mark in _last_within_limits(onset.axis) for step in range(3)}
    for attempt in range(1 + _ROUNDS):
        sizes = [*sorted(size for size in between if onset.passing < size < onset.failing), onset.failing]
        again = _try(exam, onset.axis, sizes, onset.passing)
        if again is None and not attempt and isinstance(onset.stop, RepeatMismatch):
            return None
        if not isinstance(again, Onset):
            break
        onset = again
        if onset.failing - onset.passing <= max(1, onset.passing * _MARGIN):
            break
        ratio = onset.failing / onset.passing
        between = {round(onset.passing * ratio ** (step / _STEPS)) for step in range(1, _STEPS)}
    return onset


def _examine_axis(exam: Examination, axis: Axis) -> Finding | LeftOut | None:
    if not isinstance(first := _try(exam, axis, _sizes_past_limits(axis), CONTROL), Onset):
        return first
    if (onset := _narrowed(exam, first)) is None:
        return LeftOut(
            f"copies of one sample differed once, with {axis.describe(first.failing)}", Status.FAILED
        )
    found = diagnose_onset(onset, exam.point, LIMITS)
    fault = read_native_fault(onset.stop.output) if isinstance(onset.stop, Failure) else None
    return (
        with_native_line(found, fault.frames, "The fault is")
        if fault and isinstance(found, Finding)
        else found
    )


def _find_axes(exam: Examination) -> tuple[Axis, ...] | LeftOut:
    """Asks again after each crash, without the choice of axes that caused it."""
    if not exam.workers.isolated:
        return LeftOut("the op could not be sent to a worker process")
    if exam.point.sparse:
        return LeftOut("it takes dense tensors only")
    request = FindAxes(exam.point)
    while isinstance(reply := exam.workers.ask(request, fresh=True), Failure):
        if reply.is_ours and not reply.spoils_worker:
            return LeftOut(f"gradcheck-doctor itself failed: {headline(reply)}", Status.OUR_BUG)
        if not (reply.spoils_worker and reply.journal) or len(request.crashed) == _MOST_CRASHES:
            return LeftOut(f"repeated inputs may not be valid: {headline(reply)}")
        request = replace(request, crashed=(*request.crashed, reply.journal[-1]))
    return reply or LeftOut("no axis was found along which samples are independent, as in a batch")


def try_large_sizes(exam: Examination, excuse: Status = Status.NOT_APPLICABLE) -> Outcome:
    """Returns the first defect, or else what was not tried. What the machine cannot do has that status."""
    axes, passed = _find_axes(exam), []
    left_out = [axes] if isinstance(axes, LeftOut) else []
    for axis in () if isinstance(axes, LeftOut) else axes:
        if isinstance(result := _examine_axis(exam, axis), Finding):
            return Outcome([result])
        if result:
            left_out.append(result)
        else:
            passed.append(axis.describe(_sizes_past_limits(axis)[-1]))
    notes = (
        [f"Copies of one sample gave equal results in {exam.point.dtype}, with {listed(passed)}."]
        if passed
        else []
    )
    if not (worst := max(left_out, key=lambda each: each.status.forbids_pass, default=None)):
        return Outcome(notes=notes)
    status = excuse if worst.status is Status.NOT_APPLICABLE else worst.status
    facts = [DeviceTooSmall()] if worst.lacks_room and exam.on_gpu else []
    return Outcome(notes=notes, facts=facts, obligations=[Obligation(LARGE_INDEX, status, worst.why)])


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
    lambda exam: try_large_sizes(exam, Status.FAILED),  # the user has named the case
    assumes={Premise.RUNS, Premise.SAFE_MEMORY, Premise.REPEATS},
    needs=[Survey],
    is_wanted=lambda e: e.point.params.get(CASE) == LARGE_INDEX and e.point.order == 1 and e.scope.thorough,
    refine=locate,
    fix=advise,
    experiment=large_experiment,
)
LARGE_IF_POSSIBLE = replace(LARGE, run=try_large_sizes)
