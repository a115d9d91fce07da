"""Runs the memory probe, and works out what a worker's death under it means."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, replace

from gradcheck_cli.checks.failures import diagnose_failure, outcome_of
from gradcheck_cli.checks.memory.data import (
    ALIGNMENTS,
    Allocation,
    MemoryReport,
    RunSetup,
    Setup,
    SweepMemory,
)
from gradcheck_cli.checks.memory.judge import Incident, Stray
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.op_workers import Workers
from gradcheck_cli.native.faults import read_native_fault


def check_memory(workers: Workers, point: Point, *, name_tensor: bool = True) -> MemoryReport:
    """Checks one point, as far as the first memory error.

    A search passes `name_tensor=False`. That spares the workers that naming takes and, until something
    faults, keeps to the resident one, in which tensors that the op cached earlier are not guarded.
    """
    # The last alignment misaligns nothing, so it always settles the check.
    return next(filter(None, map(_Inquiry(workers, point, name_tensor).sweep, ALIGNMENTS)))


def _allocations_of_last_call(failure: Failure) -> list[Allocation]:
    return list(itertools.takewhile(lambda entry: isinstance(entry, Allocation), failure.journal[::-1]))[::-1]


@dataclass(frozen=True)
class _Inquiry:
    workers: Workers
    point: Point
    name_tensor: bool

    def sweep(self, alignment: int) -> MemoryReport | None:
        """Returns the report at one alignment, or None if our misalignment may be what stopped the op."""
        reply = self.workers.ask(SweepMemory(self.point, alignment), fresh=self.name_tensor)
        if isinstance(reply, MemoryReport) and reply.keeps_tensors:
            reply = self.workers.ask(SweepMemory(self.point, alignment, guards_start=False), fresh=True)
        return self._explain(reply) if isinstance(reply, Failure) else reply

    def _explain(self, failure: Failure) -> MemoryReport | None:
        setup = next((entry for entry in failure.journal[::-1] if isinstance(entry, Setup)), Setup(side=None))
        incident = Incident(self.point, setup, failure.stage)
        if setup.side is None or failure.kind in ("timeout", "killed"):
            return incident.dies(failure)
        if setup.poison != "zero" and outcome_of(failure) == "crash":
            setup = replace(setup, poison="zero")
            if not self._crashes(setup) and self._crashes(incident.setup):
                return incident.dies_of_poison(failure)
        if stray := self._stray(setup, failure):
            return incident.dies_at_guard(failure, stray)
        return None if setup.misaligns else incident.dies(failure)

    def _run_alone(self, setup: Setup) -> list[Allocation] | Failure:
        return self.workers.ask(RunSetup(self.point, setup), fresh=True)

    def _crashes(self, setup: Setup) -> bool:
        reply = self._run_alone(setup)
        return isinstance(reply, Failure) and outcome_of(reply) == "crash"

    def _stray(self, setup: Setup, failure: Failure) -> Stray | None:
        """Returns the access outside a tensor that caused the failure, or None if it was no such access."""
        if native := read_native_fault(failure.output):
            return None if native.address is None else self._stray_by_address(setup)
        # CUDA says when an address is unmapped. A bare signal could as well be our misalignment.
        if diagnose_failure(failure, self.point).cause == "out-of-bounds":
            return (self._stray_by_elimination(setup) if self.name_tensor else None) or Stray()
        return self._stray_by_elimination(setup) if failure.name in ("SIGSEGV", "SIGBUS") else None

    def _stray_by_address(self, setup: Setup) -> Stray | None:
        """Has the fault recur with each tensor's address on record, and sees whose guard it hits."""
        death = self._run_alone(setup)
        native = read_native_fault(death.output) if isinstance(death, Failure) else None
        if not isinstance(death, Failure) or native is None or native.address is None:
            return None
        tensors = _allocations_of_last_call(death)
        # Blocks are recycled, so the last tensor to get this one counts.
        index = max((at for at, tensor in enumerate(tensors) if native.address in tensor.reach), default=None)
        if index is None or 0 <= (offset := native.address - tensors[index].address) < tensors[index].nbytes:
            return None
        if self.name_tensor and tensors[index].role == "scratch":
            # Only a call that lives to return shows which tensors are results.
            survived = self._run_alone(replace(setup, guarded=0))
            tensors = survived if not isinstance(survived, Failure) and index < len(survived) else tensors
        return Stray(tensors[index], "start" if offset < 0 else "end", offset)

    def _stray_by_elimination(self, setup: Setup) -> Stray | None:
        """Takes the guards away, and finds the first tensor whose guard brings the fault back."""
        tensors = self._run_alone(replace(setup, guarded=0))
        if isinstance(tensors, Failure):
            # No margin holds a large stride-0 cotangent that is read as dense, and nothing else has changed.
            cotangents = [each for each in _allocations_of_last_call(tensors) if each.role == "cotangent"]
            fits = setup.scenario.cotangents == "stride-0" and len(cotangents) == 1
            aligned = replace(setup, alignment=ALIGNMENTS[-1])
            return Stray(cotangents[0]) if fits and self._crashes(aligned) else None
        if not self.name_tensor:
            return Stray()
        counts = range(1, len(tensors) + 1)
        index = bisect.bisect_left(
            counts, True, key=lambda count: self._crashes(replace(setup, guarded=count))
        )
        return Stray(tensors[index], setup.side) if index < len(tensors) else None
