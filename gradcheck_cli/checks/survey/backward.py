"""Finds a way of taking gradients that the op's backward supports."""

from __future__ import annotations

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.facts import Survey
from gradcheck_cli.checks.survey.data import TakeSurvey
from gradcheck_cli.isolation.messages import Point


def with_working_backward(exam: Examination, point: Point, survey: Survey) -> tuple[Point, Survey]:
    """Returns the point and its survey, or another pair if the caller can avoid the backward's trouble.

    A caller need not use autograd.grad, nor a loss that depends on an eigenvector's phase.
    """
    ways = []
    if point.order == 1 and (survey.backward or survey.fills_grad):
        ways.append(point.wrapped(through_grad=True).unbatched())
    if survey.backward:
        ways.append(point.wrapped(conventions=("phase",)).unbatched())
    for way in ways:
        other = exam.workers.ask(TakeSurvey(way))
        if isinstance(other, Survey) and not other.backward:
            # The control: a backward that raises only now and then was not mended by the other way.
            again = exam.workers.ask(TakeSurvey(point)) if survey.backward else survey
            if isinstance(again, Survey) and (again.backward or again.fills_grad):
                return way, other
    return point, survey
