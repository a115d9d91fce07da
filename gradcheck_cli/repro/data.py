"""What the writer of a script asks a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from gradcheck_cli.checks.script import OutputFacts
from gradcheck_cli.isolation.messages import Point, Request


@dataclass(frozen=True)
class OpCode:
    """The source of a script's three definitions. It may use the spec's `target`, `factory` and `plain`."""

    inputs: str  # runs once torch's seed is set
    op: str
    reference: str | None = None
    saved: bytes | None = None  # the file INPUTS, where the inputs cannot be drawn


@dataclass(frozen=True)
class CallStudy:
    plain: OpCode | None = None  # in plain torch, if that does what the checks did
    outputs: OutputFacts = field(default_factory=OutputFacts)


@dataclass(frozen=True)
class StudyCall(Request[CallStudy]):
    """Its journal holds what is known before the op is called, which may end the worker."""

    point: Point
    may_call: bool
    may_read_garbage: bool = False  # two equal calls then agree by luck alone


@dataclass(frozen=True)
class RunScript(Request[bool]):
    """Whether a script exits with an error message. Any other end but a clean one is a Failure."""

    path: Path
