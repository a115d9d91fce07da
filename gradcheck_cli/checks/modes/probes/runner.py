"""Goes through a mode's ways, as far as the first that disagrees with eager mode."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from gradcheck_cli.checks.modes.data import PREPARING, Attempt, FindOwnAutocast, ModeReading, TryMode
from gradcheck_cli.checks.modes.probes.comparison import ExaminedDifference, ModeComparison
from gradcheck_cli.checks.modes.ways.autocast import AutocastWatch, autocast_ways
from gradcheck_cli.checks.modes.ways.base import ControlFailed, Subject, Way
from gradcheck_cli.checks.modes.ways.checkpoint import checkpoint_ways
from gradcheck_cli.checks.modes.ways.compiled import compile_ways, is_compiler_on
from gradcheck_cli.checks.modes.ways.forward import forward_ways
from gradcheck_cli.checks.modes.ways.stream import stream_ways
from gradcheck_cli.checks.modes.ways.vmap import vmap_ways
from gradcheck_cli.ops.generators import Pins, generator_states, seed_generators
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import OTHER_DRAW, dtype_name, gap, largest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING
from gradcheck_cli.system.frames import user_frame

_WAYS: dict[str, Callable[..., Iterator[Way]]] = {
    "forward": forward_ways,
    "vmap": vmap_ways,
    "compile": compile_ways,
    "autocast": autocast_ways,
    "checkpoint": checkpoint_ways,
    "stream": stream_ways,
}


def _is_deliberate(error: BaseException) -> bool:
    """Whether the exception comes straight from a raise or an assert in the user's code."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not user_frame([(last.tb_frame.f_code.co_filename, last.tb_lineno)]):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _seen_off_ties(found: Finding) -> Finding:
    moved = "These figures are from slightly perturbed inputs, on which no tie or kink explains it."
    return replace(found, evidence=[*found.evidence, moved], conditions=found.conditions | {"off_ties": True})


class _ModeProbe:
    def __init__(self, worker: WorkerState, request: TryMode) -> None:
        self.worker, self.request, point = worker, request, request.point
        self.begin(PREPARING)
        # The pins and the shield are wrappers of ours, which must not be transformed with the op.
        self.op = op = worker.op_at(point.wrapped(pinned=False, shielded=False))
        through = op.flat.through
        pins = Pins(self.call_once, point.seed) if point.wrappers.pinned else None
        self.subject = Subject(
            through if through and request.mode == "compile" else lambda wrap: wrap(op.flat.call),
            op.flat.tensors,
            [slot.name for slot in op.flat.slots],
            point.seed,
            point.order,
            point.wrappers.shielded,
            pins.held if pins else None,
            self.enter,
        )

    def begin(self, attempt: Attempt) -> None:
        """Tells the session what is about to be called, so that it can place a crash."""
        self.attempt = attempt
        self.worker.record(attempt)

    def call_once(self) -> None:
        self.op.forward(writable_copies(self.op.fresh_tensors()))

    def enter(self, stage: str) -> None:
        """Marks the start of "eager", or of the mode's "forward" or "backward", for a crash or a hang."""
        if stage != self.attempt.stage:
            self.worker.synchronize()  # a kernel's fault belongs to the stage that launched it
            self.begin(replace(self.attempt, stage=stage))
        # Compiling may take as long as building the op does.
        compiles = self.request.mode == "compile" and stage != "eager"
        self.worker.pulse.enter("load" if compiles else "backward" if stage == "backward" else "forward")

    def ways(self, subject: Subject) -> Iterator[Way]:
        return _WAYS[self.request.mode](subject, **self.request.options)

    def readings(self) -> Iterator[ModeReading]:
        """Yields one for each way whose needs are met, as far as the first that disagrees."""
        if obstacle := self.obstacle():
            yield ModeReading(PREPARING, obstacle=obstacle)
            return
        worked: set[str] = set()
        for way in self.ways(self.subject):
            if worked.issuperset(way.needs):
                yield (reading := self.read(way))
                if reading.disagreement:
                    return
                worked.update([] if reading.failure else [way.name])
                self.enter("eager")
                self.begin(PREPARING)

    def obstacle(self) -> str | None:
        """Returns why the mode cannot be tried at all, if it cannot."""
        request, subject = self.request, self.subject
        if any(t.layout != torch.strided or t.is_nested for t in (*subject.tensors, *subject.results)):
            return "the modes take dense tensors only"
        stand_ins = self.op.flat.stand_ins
        has_stand_ins = stand_ins and (stand_ins.patterns or stand_ins.has_sparse_output)
        if has_stand_ins and request.mode not in ("autocast", "checkpoint", "stream"):
            return "the mode takes dense inputs and outputs only"
        if request.mode == "compile":
            self.worker.pulse.enter("load")  # importing the compiler is no call of the op
            if not is_compiler_on():
                return "torch.compile is turned off, as by TORCHDYNAMO_DISABLE"
            self.enter("eager")
        if request.confirmed_in and not self.same_function(request.confirmed_in):
            return f"it gives other results in {request.point.dtype} than in {request.confirmed_in}"
        return None

    def same_function(self, dtype: str) -> bool:
        """Whether the outputs are those in the dtype that was confirmed. A kernel may misread another."""
        wide = self.worker.op_at(replace(self.request.point, dtype=dtype).wrapped(shielded=False))
        inputs = zip(self.subject.tensors, wide.flat.tensors, strict=True)
        theirs = wide.forward([own.detach().to(other.dtype, copy=True) for own, other in inputs])
        outputs = [(self.subject.results[at].detach(), theirs[at].detach()) for at in self.subject.kept]
        alike = (gap(a, b).median() <= BEYOND_ROUNDING * largest(b) for a, b in outputs if a.numel())
        return all(a.shape == b.shape for a, b in outputs) and (all(alike) or self.draws())

    def draws(self) -> bool:
        """Whether the op uses random numbers, even from a seed that it sets itself."""
        seed_generators(self.request.point.seed + OTHER_DRAW)
        before = generator_states(self.worker.device)
        self.call_once()
        return self.request.point.wrappers.pinned or generator_states(self.worker.device) != before

    def compare(self, way: Way) -> ModeComparison | None:
        self.begin(Attempt(way.name, way.circumstance, "eager", way.arguments))
        pair = way.attempt()
        self.enter("eager")
        return pair and ModeComparison(self.op, self.request, way, pair)

    def look_off_ties(self, way: Way) -> ExaminedDifference | None:
        """Repeats the comparison on inputs nearby. Returns None if the op does not run there."""
        moved = self.subject.off_ties()
        try:
            ways = self.ways(moved) if moved.runs_finitely() else iter(())
            again = next((other for other in ways if other.circumstance == way.circumstance), None)
            comparison = again and self.compare(again)
        except Exception as error:
            self.op.carry_on_after(error)
            return None
        return comparison.look() if comparison else None

    def read(self, way: Way) -> ModeReading:
        """Calls the op in this way. A difference that a kink may explain must show on nearby inputs too."""
        try:
            comparison = self.compare(way)
        except ControlFailed as reason:
            return ModeReading(self.attempt, obstacle=str(reason))
        except Exception as error:
            failure = self.worker.survivable(error)
            return ModeReading(self.attempt, failure=failure, deliberate=_is_deliberate(error))
        attempt, first = self.attempt, comparison.look() if comparison else ExaminedDifference()
        found = first.disagreement
        if found and (found.verdict, found.cause) == ("wrong-output", "value") and self.draws():
            return ModeReading(
                attempt, obstacle="the op draws random numbers, so its outputs cannot be compared"
            )
        if not first.sure and (second := self.look_off_ties(way)) and (found or second.sure):
            found = second.disagreement and _seen_off_ties(second.disagreement)
        if not found and first.excused and self.request.mode == "autocast":
            return ModeReading(attempt, excused=f"{first.excused}. Keep the op in float32")
        return ModeReading(attempt, found)


def try_mode(worker: WorkerState, request: TryMode) -> tuple[ModeReading, ...]:
    readings = []
    for reading in _ModeProbe(worker, request).readings():
        worker.record(reading)
        readings.append(reading)
    return tuple(readings)


def find_own_autocast(worker: WorkerState, request: FindOwnAutocast) -> str | None:
    op, watch = worker.op_at(request.point), AutocastWatch()
    with watch:
        op.forward(op.fresh_tensors())
    return dtype_name(watch.dtype) if watch.dtype else None
