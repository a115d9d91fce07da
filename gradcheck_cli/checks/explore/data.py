"""What there is to vary in an op's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.checks.facts import Variable
from gradcheck_cli.isolation.messages import Point, Request


@dataclass(frozen=True)
class ListCases(Request[Variable]):
    point: Point


@dataclass(frozen=True)
class AdmitCase(Request[str | None]):
    """Why the point's case says nothing of the op. The reference, or else the op, must take its inputs."""

    point: Point
