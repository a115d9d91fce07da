"""What one call in each direction shows."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.checks.facts import Survey
from gradcheck_cli.isolation.messages import Point, Request


@dataclass(frozen=True)
class TakeSurvey(Request[Survey]):
    point: Point
