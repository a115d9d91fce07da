"""Runs one forward and backward under a setup."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.evidence.base import Failure, Place, Point
from gradcheck_cli.evidence.memory import Allocation, Layout, Role, Setup
from gradcheck_cli.ops.case import Case
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.subject import Subject
from gradcheck_cli.ops.tensors import copy_of, signed_like
from gradcheck_cli.probes.bench import Bench
from gradcheck_cli.probes.memory.arena import Arena
from gradcheck_cli.probes.memory.arrays import numpy_poisoned
from gradcheck_cli.probes.memory.ledger import Ledger, is_ordinary
from gradcheck_cli.probes.memory.mode import guarding
from gradcheck_cli.probes.memory.pages import CannotGuard


@dataclass(frozen=True)
class Result:
    name: str
    in_forward: bool
    values: Tensor
    constant: bool = False  # an output that has no gradient


@dataclass(frozen=True)
class Call:
    results: list[Result]  # the outputs, then the gradients, as far as the call came
    ledger: Ledger
    exception: Failure | None


def _laid_out(dense: Tensor, layout: Layout) -> Tensor:
    if layout == "dense" or not dense.numel():
        return dense
    if layout == "zero":
        return torch.zeros_like(dense)
    if layout == "stride-0":
        return dense.flatten()[0].clone().expand(dense.shape)
    backwards = tuple(reversed(range(dense.dim())))
    return dense.new_zeros((*reversed(dense.shape), 2))[..., 0].permute(backwards).copy_(dense)


def _admitted(ledger: Ledger, tensor: Tensor, role: Role, name: str, place: Place | None = None) -> Tensor:
    """A new leaf with the same values and layout, on a storage from the ledger."""
    source = tensor.detach().resolve_conj().resolve_neg()
    if not is_ordinary(source):
        return copy_of(source)
    storage = ledger.admit(source, role, name, place=place)
    if storage is source.untyped_storage():
        return copy_of(source)
    return source.new_empty(0).set_(storage, source.storage_offset(), source.shape, source.stride())


def _zeroing() -> Any:
    """For calls that only prepare, and must not trip over whatever fresh memory holds."""
    return guarding(Ledger(None, Setup(side=None)))


class Rig:
    def __init__(self, bench: Bench, point: Point) -> None:
        self._bench = bench
        self._point = replace(point, pinned=False)
        self._case = bench.case(self._point)
        self._pinned = False
        self._drawn: list[Tensor] = []
        with _zeroing():
            self.subject = self._subject_for(self._case)
        self.outputs: list[int] | None = None  # positions of the differentiable ones
        self.unguarded: str | None = None
        self.arena: Arena | None = None
        try:
            self.arena = self._open_arena()
        except CannotGuard as reason:
            self.unguarded = str(reason)

    def _open_arena(self) -> Arena:
        if "arena" not in self._bench.kept:
            # A tensor's device has its index filled in.
            self._bench.kept["arena"] = Arena(torch.empty(0, device=self._bench.device).device)
        arena: Arena = self._bench.kept["arena"]
        return arena

    def _subject_for(self, case: Case) -> Subject:
        subject = self._bench.subject(self._point, self._awaited(case))
        return Subject(self._awaited(subject.case), subject.pulse, subject.first)

    def _awaited(self, case: Case) -> Case:
        """A kernel's fault shows only when it is waited for, and must show in the stage that launched it."""

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = case.call(*tensors)
            self._bench.synchronize()
            return outputs

        return replace(case, call=call)

    def pin(self) -> None:
        """Pins private generators too. Finding them takes an unguarded call, so it waits until needed."""
        if not self._pinned:
            self._pinned = True
            with _zeroing():
                self.subject = self._subject_for(self._bench.pin(self._case, self._point.seed))

    def call(self, setup: Setup, announce: Callable[[Allocation], object] | None = None) -> Call:
        self._bench.record(setup)
        seed_generators(self._point.seed)
        ledger = Ledger(self.arena, setup, announce)
        results: list[Result] = []
        exception = None
        try:
            # Not in the first call, in which a JIT compiler may look numpy's functions up.
            with numpy_poisoned(ledger) if self.outputs is not None else nullcontext():
                self._run(ledger, results)
        except Exception as error:
            self._bench.synchronize()  # raises if a kernel has faulted, which the worker cannot survive
            exception = self._bench.failure(error)
        self.unguarded = self.unguarded or ledger.unguarded
        return Call(results, ledger, exception)

    def trim(self) -> None:
        if self.arena is not None:
            self.arena.trim()

    def _dense_cotangents(self, outputs: list[Tensor]) -> list[Tensor]:
        if [(drawn.shape, drawn.dtype) for drawn in self._drawn] != [(y.shape, y.dtype) for y in outputs]:
            self._drawn = signed_like(outputs, self._point.seed)
        return self._drawn

    def _run(self, ledger: Ledger, results: list[Result]) -> None:
        subject, scenario = self.subject, ledger.setup.scenario
        mode = partial(guarding, ledger) if ledger.setup.side else nullcontext
        slots, layout = subject.case.slots, scenario.cotangents
        checked = [index for index in subject.checked if index not in dict(scenario.frozen)]
        tensors = [
            _admitted(ledger, tensor, "input", slot.name, Place(slot.name, slot.argument))
            for tensor, slot in zip(subject.case.tensors, slots, strict=True)
        ]
        inputs = [tensors[index].requires_grad_() for index in checked]

        with mode():
            outputs = subject.forward(tensors)
        names = ["the output"] if len(outputs) == 1 else [f"output {index}" for index in range(len(outputs))]
        if subject.first:
            names = [f"the first-order gradient of {slots[index].name}" for index in subject.checked]
        for output, name in zip(outputs, names, strict=False):
            ledger.recognize(output, "output", name)
        ledger.inspect_slack(in_forward=subject.first is None)
        if self.outputs is None:
            # Settled once: with inputs frozen, a workspace among the outputs would look like the rest.
            self.outputs = [index for index in subject.differentiable(outputs) if is_ordinary(outputs[index])]
        positions = [index for index in self.outputs if index < len(outputs)]
        # Indices and other constants must be written too, unless the call has no use for them.
        shown = (
            [i for i, output in enumerate(outputs) if is_ordinary(output)] if scenario.plain else positions
        )
        results += [
            Result(names[index], subject.first is None, outputs[index].detach(), index not in positions)
            for index in shown
        ]

        used = [index for index in positions if scenario.only_output in (None, index)]
        if not inputs or not used:
            return
        ends = [outputs[index] for index in used]
        cotangents = [
            _admitted(ledger, _laid_out(dense, layout), "cotangent", f"the cotangent of {names[index]}")
            for dense, index in zip(self._dense_cotangents(ends), used, strict=True)
        ]
        with mode():
            gradients = subject.backward(ends, inputs, cotangents)
        subject.pulse.enter("backward")
        self._bench.synchronize()
        subject.pulse.enter("probe")
        for index, gradient in zip(checked, gradients, strict=True):
            name = f"the gradient of {slots[index].name}"
            ledger.recognize(gradient, "gradient", name)
            results.append(Result(name, False, gradient.detach()))
        ledger.inspect_slack(in_forward=False)
