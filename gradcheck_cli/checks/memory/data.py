"""Calls of the op with its tensors against unmapped pages, and with poison in fresh allocations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradcheck_cli.isolation.messages import Failure, Place, Point, Request
from gradcheck_cli.native.faults import NativeFrame
from gradcheck_cli.results.model import Finding

Side = Literal["start", "end"]
Layout = Literal["dense", "stride-0", "strided", "zero"]
Poison = Literal["zero", "nan", "finite"]
Role = Literal["input", "cotangent", "output", "gradient", "scratch"]

# Bytes. The first puts a tensor's last byte against the guard; the last is what CUDA itself promises.
ALIGNMENTS = (1, 16, 256)


@dataclass(frozen=True)
class Scenario:
    """A way in which autograd may call the op. The default is the plain call."""

    cotangents: Layout = "dense"
    frozen: tuple[tuple[int, str], ...] = ()  # position and name of each input that needs no gradient
    only_output: int | None = None  # the others get no cotangent


@dataclass(frozen=True)
class Setup:
    """One forward and backward. It goes into the journal before it runs."""

    scenario: Scenario = Scenario()
    side: Side | None = "end"  # which end of each tensor meets a guard; None leaves memory to torch
    alignment: int = 1  # above 1, some slack lies between a tensor's end and its guard
    poison: Poison = "zero"
    target: Literal["contents", "slack"] = "contents"  # where the poison goes; the other gets zeros
    guarded: int | None = None  # only so many allocations meet a guard; later ones get wide margins
    poisoned: int | None = None  # only so many allocations get the poison; later ones get zeros

    @property
    def misaligns(self) -> bool:
        return self.side == "end" and self.alignment < ALIGNMENTS[-1]


@dataclass(frozen=True)
class Allocation:
    """One storage, as it was when it was made."""

    role: Role
    name: str  # of the input or result; for scratch, of the torch op that made it
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    nbytes: int
    address: int
    reach: range  # the addresses from its lower guard to its upper one
    place: Place | None = None  # of an input
    line: str | None = None  # the user's line that allocated it
    frames: tuple[NativeFrame, ...] = ()  # of the native code that did, innermost first


@dataclass(frozen=True)
class MemoryReport:
    """What the probe came to at one point."""

    findings: Sequence[Finding] = ()
    scenario: Scenario | None = None  # in which a memory error showed
    frames: tuple[NativeFrame, ...] = ()  # of the native code that faulted, or allocated unwritten memory
    notes: Sequence[str] = ()
    gave_up: Failure | None = None  # the plain call failed under the probe, for another reason than memory
    unguarded: str | None = None  # why some or all tensors met no guard
    keeps_tensors: bool = False  # some outlive a call, and so met a guard on the first side only

    @property
    def on_plain_call(self) -> bool:
        """Whether a plain call showed the error. If so, no other measurement of the op can be trusted."""
        return self.scenario == Scenario()


@dataclass(frozen=True)
class SweepMemory(Request[MemoryReport | None]):
    """Every setup at one alignment. None says that the op raises only if its tensors are misaligned."""

    point: Point
    alignment: int = 1
    guards_start: bool = True

    def leaves_worker_fit(self, reply: MemoryReport | None) -> bool:
        return reply is not None and reply == MemoryReport(notes=reply.notes)


@dataclass(frozen=True)
class RunSetup(Request[list[Allocation]]):
    """One setup alone. Each allocation goes into the journal too, before its role is known."""

    point: Point
    setup: Setup
