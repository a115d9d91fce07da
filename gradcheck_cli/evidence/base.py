"""The vocabulary that all requests and replies share."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from gradcheck_cli.model import Check, Params
from gradcheck_cli.plan import Source

Reply = TypeVar("Reply")
Stage = Literal["probe", "load", "inputs", "forward", "backward"]


def is_device_error(message: str) -> bool:
    """Whether the GPU's runtime raised this. Such an error can last as long as its context."""
    runtime = r"(cuda|hip|cudnn)[ _]?error|error \[(cuda|hip)\]|CU\w+_STATUS"
    return bool(re.search(rf"(?i){runtime}|out of memory|illegal memory access", message))


class Request(Generic[Reply]):
    """Something to measure. The worker hands it to the probe whose `request` has its type."""

    # These two matter only when a request gets a worker to itself.
    needs_first_call: ClassVar[bool] = True  # so it cannot take one that has called the op

    def leaves_worker_fit(self, reply: Reply) -> bool:
        """Whether that worker may go on to serve other requests."""
        return False


@dataclass(frozen=True)
class Assignment:
    """The one op that a worker serves for its whole life."""

    source: Source
    device: str


@dataclass(frozen=True)
class HeadStart:
    """Has a worker open this GPU while it waits for its assignment."""

    gpu: int


@dataclass(frozen=True)
class Point:
    """One set of inputs, and how to call the op on them."""

    check: Check
    dtype: str
    seed: int
    params: Params = field(default_factory=dict)
    pinned: bool = False  # reset every generator before each call
    threaded: bool = True  # False once threads are known to make no difference: one is faster
    replayed: bool = False  # evaluate it in batches from a CUDA graph
    clearance: float = 0.0  # first move the inputs this far from any kink


@dataclass(frozen=True)
class Place:
    """An input, and perhaps one of its elements."""

    name: str
    argument: int | None
    element: list[int] | None = None

    def __str__(self) -> str:
        return f"{self.name}{self.element}" if self.element else self.name


@dataclass(frozen=True)
class Failure:
    """A request that ended without its reply.

    `signal` is a fatal signal that the process raised itself. `killed` is one from outside, on every try.
    """

    kind: Literal["exception", "signal", "exit", "timeout", "killed"]
    stage: Stage
    message: str
    name: str = ""  # of the exception's class, or of the signal
    location: str | None = None  # innermost Python frame outside torch and this tool
    output: str = ""  # the end of what the worker printed
    journal: tuple[Any, ...] = ()  # what the probe passed to `Bench.record` before it ended

    @property
    def spoils_worker(self) -> bool:
        return self.kind != "exception" or is_device_error(self.message)


@dataclass(frozen=True)
class Entry:
    """A line of a request's journal, on its way to the session."""

    value: Any
