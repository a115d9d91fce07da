"""A row for each mode. Each runs once the eager gradient is confirmed, since that is its reference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradcheck_cli.checks.base import Check, Examination, Outcome
from gradcheck_cli.checks.facts import Confirmed, Survey, WiderForward
from gradcheck_cli.checks.failures import diagnose_failure, mixes_dtypes
from gradcheck_cli.checks.modes.data import PREPARING, Attempt, FindOwnAutocast, ModeReading, TryMode
from gradcheck_cli.checks.modes.judge import diagnose_own_autocast, judge_mode
from gradcheck_cli.checks.modes.script import mode_experiment
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.results.model import Obligation, Status
from gradcheck_cli.rounding.formats import FLOAT32, coarsest

# A compiler's trouble can end the op's examination, so it comes last.
_IN_ORDER = ("forward", "vmap", "autocast", "checkpoint", "stream", "compile")
_OF_A_BACKWARD = ("forward", "vmap")  # the modes that gradgradcheck can ask for
# A kernel may overrun a 16-bit tensor, or write too late into a freed one, and the compiler has state.
_WITH_OWN_WORKER = ("autocast", "stream", "compile")
_FOR_AUTOCAST = {"float64": "float32", "complex128": "complex64"}  # it leaves doubles alone


def _is_asked_for(mode: str, exam: Examination) -> bool:
    at_this_order = exam.point.order == 1 or mode in _OF_A_BACKWARD
    return mode in exam.plan.modes and at_this_order and (exam.scope.thorough or mode != "compile")


def _eager_is_sound(exam: Examination) -> bool:
    """A fault of eager mode would only echo in the others. One that `allow` can name spoils no value."""
    faulty = any(found.defect and not (found.mode or found.rule) for found in exam.findings)
    return bool(exam.facts(Confirmed) and exam.facts(WiderForward)) and not faulty


def _request(mode: str, exam: Examination) -> TryMode:
    point, rounding = exam.point, exam.fact(WiderForward).arithmetic.format
    options: dict[str, Any] = {"with_tangents": "forward" in exam.plan.modes} if mode == "vmap" else {}
    request = TryMode(point, mode, exam.plan.max_error, rounding, options)
    if mode != "autocast" or point.dtype not in _FOR_AUTOCAST:
        return request
    narrower = replace(point, dtype=_FOR_AUTOCAST[point.dtype])
    return replace(request, point=narrower, rounding=coarsest(rounding, FLOAT32), confirmed_in=point.dtype)


def _examine(mode: str, exam: Examination) -> Outcome:
    if mode == "stream" and not exam.on_gpu:
        return Outcome(obligations=[Obligation(mode, Status.NOT_APPLICABLE, "a CPU has no streams")])
    request = _request(mode, exam)
    reply = exam.workers.ask(request, fresh=mode in _WITH_OWN_WORKER)
    if isinstance(reply, Failure):
        attempts = [line for line in reply.journal if isinstance(line, Attempt)]
        if reply.is_ours or (not attempts and reply.kind != "exception"):
            return Outcome([replace(diagnose_failure(reply, request.point), mode=mode)], finished=False)
        last = attempts[-1] if attempts else PREPARING
        done = [line for line in reply.journal if isinstance(line, ModeReading)]
        reply = (*done, ModeReading(last, failure=reply))
    return judge_mode(request, reply)


def _mixing_backward(mode: str, exam: Examination) -> Failure | None:
    """Returns a backward's failure that an autocast of the op's own may explain. That needs no flag."""
    failures = [survey.backward for survey in exam.facts(Survey) if survey.backward]
    return (
        next(filter(mixes_dtypes, failures), None) if mode == "autocast" and exam.point.order == 1 else None
    )


def _row(mode: str) -> Check:
    def run(exam: Examination) -> Outcome:
        if not (failure := _mixing_backward(mode, exam)):
            return _examine(mode, exam)
        if isinstance(dtype := exam.workers.ask(FindOwnAutocast(exam.point)), str):
            return Outcome([diagnose_own_autocast(dtype, failure, exam.point)])
        return Outcome(finished=False)

    return Check(
        mode,
        run,
        is_wanted=lambda exam: bool(_mixing_backward(mode, exam)) or _is_asked_for(mode, exam),
        applies=lambda exam: bool(_mixing_backward(mode, exam)) or _eager_is_sound(exam),
        experiment=mode_experiment,
    )


MODE_CHECKS = tuple(map(_row, _IN_ORDER))
