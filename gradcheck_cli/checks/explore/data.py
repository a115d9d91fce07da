"""What there is to vary in an op's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.isolation.messages import Point, Request
from gradcheck_cli.plans.cases import Case


@dataclass(frozen=True)
class Variable:
    shapes: tuple[tuple[int, ...], ...]  # of the tensors that are passed to the op
    others: tuple[Case, ...]  # hard values and frozen inputs
    configs: dict[str, list[str]]  # of each autotuned Triton kernel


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


@dataclass(frozen=True)
class ToExplore:
    """A fact: the gradient is confirmed on the inputs as given, and these can vary."""

    variable: Variable
