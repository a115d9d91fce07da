"""What there is to vary in an op's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.checks.facts import Variable
from gradcheck_cli.isolation.messages import Point, Request


@dataclass(frozen=True)
class ListCases(Request[Variable]):
    point: Point


@dataclass(frozen=True)
class Invalid:
    """A case that says nothing about the op."""

    why: str


@dataclass(frozen=True)
class AdmitCase(Request[Invalid | None]):
    """The inputs are valid if the reference, or else the op, takes them and gives finite outputs."""

    point: Point
    unvaried: Point
