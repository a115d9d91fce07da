"""Runs the memory probe, and works out what a worker's death under it means."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, replace

from gradcheck_cli.checks.failures import diagnose_failure, outcome_of
from gradcheck_cli.checks.memory import judge
from gradcheck_cli.checks.memory.data import (
    ALIGNMENTS,
    Allocation,
    MemoryReport,
    RunSetup,
    Setup,
    Sweep,
    SweepMemory,
)
from gradcheck_cli.checks.memory.judge import Stray
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.op_workers import Workers
from gradcheck_cli.native.faults import read_native_fault
from gradcheck_cli.results.model import Finding


def check_memory(workers: Workers, point: Point, *, name_tensor: bool = True) -> MemoryReport:
    """Checks one point, as far as the first memory error.

    A search passes `name_tensor=False`. That spares the workers that naming takes and, until something
    faults, keeps to the resident one, in which tensors that the op cached earlier are not guarded.
    """
    # The last alignment misaligns nothing, so it always settles the check.
    return next(filter(None, map(_Inquiry(workers, point, name_tensor).sweep, ALIGNMENTS)))


def _allocations_of_last_call(failure: Failure) -> list[Allocation]:
    latest_first = itertools.takewhile(lambda entry: not isinstance(entry, Setup), reversed(failure.journal))
    return [entry for entry in latest_first if isinstance(entry, Allocation)][::-1]


@dataclass(frozen=True)
class _Inquiry:
    workers: Workers
    point: Point
    name_tensor: bool

    def sweep(self, alignment: int) -> MemoryReport | None:
        """Returns the report at one alignment, or None if our misalignment may be what stopped the op."""
        request = SweepMemory(self.point, alignment)
        reply = self.workers.ask(request, fresh=self.name_tensor)
        if isinstance(reply, Sweep) and reply.keeps_tensors and not (reply.symptom or reply.exception):
            reply = self.workers.ask(replace(request, sides=("end",)), fresh=True)
        if isinstance(reply, Failure):
            return self._after_failure(reply)
        if reply.exception and reply.exception.name == "TorchChanged":
            return MemoryReport([diagnose_failure(reply.exception, self.point)])
        if reply.needs_alignment:
            return None
        if reply.symptom:
            found = judge.diagnose_symptom(self.point, reply.symptom)
            found = judge.in_stage(
                found, "forward" if reply.symptom.in_forward else "backward", reply.symptom.setup
            )
            scenario, tensor = reply.symptom.setup.scenario, reply.symptom.tensor
            allocator = tensor.frames if tensor else ()
            return MemoryReport([found], scenario=scenario, named=self.name_tensor, allocator=allocator)
        return MemoryReport(
            notes=judge.notes_on(alignment), gave_up=reply.exception, unguarded=reply.unguarded
        )

    def _after_failure(self, failure: Failure) -> MemoryReport | None:
        setups = [entry for entry in failure.journal if isinstance(entry, Setup)]
        setup = setups[-1] if setups else Setup(side=None)
        found = self._diagnose(setup, failure)
        if found is None:
            return None
        if found.verdict == "inconclusive" and failure.is_ours:
            return MemoryReport([found])
        if found.verdict != "memory":
            return MemoryReport(gave_up=failure)
        found = judge.in_stage(found, failure.stage, setup)
        return MemoryReport([found], [], setup.scenario, read_native_fault(failure.output), self.name_tensor)

    def _diagnose(self, setup: Setup, failure: Failure) -> Finding | None:
        if setup.side is None or failure.kind in ("timeout", "killed"):
            return judge.diagnose_crash(self.point, setup, failure)
        if setup.poison != "zero" and outcome_of(failure) == "crash":
            clean = replace(setup, poison="zero")
            if not self._fails(clean) and self._fails(setup):
                return judge.diagnose_poisoned_crash(self.point, setup, failure)
            setup = clean
        if stray := self._stray(setup, failure):
            return judge.diagnose_stray(self.point, setup, failure, stray)
        return None if setup.misaligns else judge.diagnose_crash(self.point, setup, failure)

    def _run_alone(self, setup: Setup) -> tuple[Allocation, ...] | Failure:
        return self.workers.ask(RunSetup(self.point, setup), fresh=True)

    def _fails(self, setup: Setup) -> bool:
        reply = self._run_alone(setup)
        return isinstance(reply, Failure) and outcome_of(reply) == "crash"

    def _stray(self, setup: Setup, failure: Failure) -> Stray | None:
        """Returns the access outside a tensor that caused the failure, or None if it was no such access."""
        if native := read_native_fault(failure.output):
            return None if native.address is None else self._stray_by_address(setup)
        # CUDA says when an address is unmapped. A bare signal could as well be our misalignment.
        certain = diagnose_failure(failure, self.point).cause == "out-of-bounds"
        if certain and not self.name_tensor:
            return Stray()
        if certain or failure.name in ("SIGSEGV", "SIGBUS"):
            return self._stray_by_elimination(setup) or (Stray() if certain else None)
        return None

    def _stray_by_address(self, setup: Setup) -> Stray | None:
        death = self._run_alone(setup)
        native = read_native_fault(death.output) if isinstance(death, Failure) else None
        if not isinstance(death, Failure) or native is None or native.address is None:
            return None
        tensors = _allocations_of_last_call(death)
        # Blocks are recycled, so the last tensor to get this one counts.
        for index in reversed(range(len(tensors))):
            if native.address in tensors[index].reach:
                stray = judge.stray_at(native.address, tensors[index])
                return stray and replace(stray, tensor=self._with_role(setup, index, tensors[index]))
        return None

    def _with_role(self, setup: Setup, index: int, tensor: Allocation) -> Allocation:
        """Returns the tensor with its true role, from an unguarded call that lives to return results."""
        if self.name_tensor and tensor.role == "scratch":
            survived = self._run_alone(replace(setup, guarded=0))
            if not isinstance(survived, Failure) and index < len(survived):
                return survived[index]
        return tensor

    def _stray_by_elimination(self, setup: Setup) -> Stray | None:
        tensors = self._run_alone(replace(setup, guarded=0))
        if isinstance(tensors, Failure):
            return self._stray_from_cotangent(setup, tensors)
        if not self.name_tensor:
            return Stray()
        # The fewest guarded allocations that bring the fault back end with the one at fault.
        counts = range(1, len(tensors) + 1)
        index = bisect.bisect_left(counts, True, key=lambda count: self._fails(replace(setup, guarded=count)))
        return Stray(tensors[index], setup.side) if index < len(tensors) else None

    def _stray_from_cotangent(self, setup: Setup, failure: Failure) -> Stray | None:
        """Blames a stride-0 cotangent for a fault that remains without guards, where that fits.

        No margin holds a large one that is read as dense, and nothing else has changed.
        """
        tensors = _allocations_of_last_call(failure)
        cotangents = [tensor for tensor in tensors if tensor.role == "cotangent"]
        if setup.scenario.cotangents == "stride-0" and len(cotangents) == 1:
            aligned = replace(setup, alignment=ALIGNMENTS[-1])
            return Stray(cotangents[0], "end") if self._fails(aligned) else None
        return None
