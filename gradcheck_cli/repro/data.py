"""What the writer of a script asks a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from gradcheck_cli.checks.script import OutputFacts
from gradcheck_cli.isolation.messages import Point, Request


@dataclass(frozen=True)
class PlainSetup:
    """Source in plain torch. `target`, `factory` and `plain` are what the spec names."""

    inputs: str  # defines `inputs`, once the seed is set
    op: str
    reference: str | None = None
    saved: bytes | None = None  # the file INPUTS, where they cannot be drawn


@dataclass(frozen=True)
class CallStudy:
    plain: PlainSetup | None = None
    outputs: OutputFacts = field(default_factory=OutputFacts)


@dataclass(frozen=True)
class StudyCall(Request[CallStudy]):
    """Its journal holds what is known before the op is called, which may end the worker."""

    point: Point
    may_call: bool


@dataclass(frozen=True)
class RunScript(Request[bool]):
    """Whether a script exits with an error message. Any other end but a clean one is a Failure."""

    path: Path
