"""Runs one forward and backward under a setup."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.checks.memory.data import Layout, Role, Scenario, Setup
from gradcheck_cli.checks.memory.probes.allocations import Allocations, is_ordinary
from gradcheck_cli.checks.memory.probes.arena import Arena
from gradcheck_cli.checks.memory.probes.mode import guarding, numpy_poisoned
from gradcheck_cli.checks.memory.probes.pages import CannotGuard
from gradcheck_cli.isolation.messages import Failure, Place, Point, Stage
from gradcheck_cli.native.stack import install_fault_handler
from gradcheck_cli.ops.flat_op import FlatOp
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.tensors import copy_of, signed_like
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState


@dataclass(frozen=True)
class NamedResult:
    name: str
    stage: Stage
    values: Tensor
    constant: bool = False  # an output that has no gradient


@dataclass(frozen=True)
class GuardedCall:
    results: list[NamedResult]  # the outputs, then the gradients, as far as the call came
    allocations: Allocations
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


def _admitted(
    allocations: Allocations, tensor: Tensor, role: Role, name: str, place: Place | None = None
) -> Tensor:
    """Returns a new leaf with the same values and layout, on a storage from `allocations`."""
    source = tensor.detach().resolve_conj().resolve_neg()
    storage = allocations.admit(source, role, name, place=place) if is_ordinary(source) else None
    if storage is None or storage is source.untyped_storage():
        return copy_of(source)
    return source.new_empty(0).set_(storage, source.storage_offset(), source.shape, source.stride())


def _zeroing() -> Any:
    """Returns a context that zeroes fresh memory, so that calls that only prepare do not trip over it."""
    return guarding(Allocations(None, Setup(side=None)))


class GuardedRunner:
    """Calls the op at one point, each time on storages that are guarded and poisoned as a setup says."""

    def __init__(self, worker: WorkerState, point: Point) -> None:
        install_fault_handler(worker.device.type)
        self._worker, self.point = worker, point
        self._flat = worker.flat_op(point.wrapped(pinned=False))
        self._pinned = False
        self._drawn: list[Tensor] = []
        self._parameters: list[Tensor] = []  # of the last call, which stay in their module until the next
        self._resized: dict[Scenario, set[int]] = {}
        with _zeroing():
            self.op = self._op_for(self._flat)
        self.outputs: list[int] | None = None  # positions of the differentiable ones
        self.unguarded: str | None = None
        self.arena: Arena | None = None
        try:
            if "arena" not in worker.kept:
                # A tensor's device has its index filled in.
                worker.kept["arena"] = Arena(torch.empty(0, device=worker.device).device)
            self.arena = worker.kept["arena"]
        except CannotGuard as reason:
            self.unguarded = str(reason)

    def _op_for(self, flat: FlatOp) -> OpUnderTest:
        op = self._worker.op_at(self.point, self._awaited(flat))
        return OpUnderTest(self._awaited(op.flat), op.pulse, op.first)

    def _awaited(self, flat: FlatOp) -> FlatOp:
        """Returns the op with a wait for the GPU, so that a fault shows in the stage that launched it."""

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = flat.call(*tensors)
            self._worker.synchronize()
            return outputs

        return replace(flat, call=call)

    def pin(self) -> None:
        """Pins private generators too. Finding them takes an unguarded call, so it waits until needed."""
        if not self._pinned:
            self._pinned = True
            with _zeroing():
                self.op = self._op_for(self._worker.pin(self._flat, self.point.seed))

    def call(self, setup: Setup, *, traced: bool = False) -> GuardedCall:
        """Makes the call. If it is `traced`, each allocation gets its line and goes into the journal."""
        self._worker.record(setup)
        seed_generators(self.point.seed)
        resized = self._resized.setdefault(setup.scenario, set())
        allocations = Allocations(self.arena, setup, self._worker.record if traced else None, resized)
        results, exception, known = list[NamedResult](), None, len(resized)
        try:
            # Not in the first call, in which a JIT compiler may look numpy's functions up.
            with numpy_poisoned(allocations) if self.outputs is not None else nullcontext():
                self._run(allocations, results)
        except Exception as error:
            self._worker.synchronize()  # raises if a kernel has faulted, which the worker cannot survive
            exception = self._worker.failure(error)
        self.unguarded = self.unguarded or allocations.unguarded
        if exception and len(resized) > known:  # it failed by resizing a storage, which now gets no guard
            return self.call(setup, traced=traced)
        return GuardedCall(results, allocations, exception)

    def count_living(self) -> int:
        """Returns how many guarded tensors are alive, apart from the last call's parameters."""
        if self.arena is None:
            return 0
        storages = (tensor.untyped_storage() for tensor in self._parameters if is_ordinary(tensor))
        return len(self.arena) - sum(self.arena.block_of(storage) is not None for storage in storages)

    def trim(self) -> None:
        if self.arena is not None:
            self.arena.trim()

    def _dense_cotangents(self, outputs: list[Tensor]) -> list[Tensor]:
        if [(drawn.shape, drawn.dtype) for drawn in self._drawn] != [(y.shape, y.dtype) for y in outputs]:
            self._drawn = signed_like(outputs, self.point.seed)
        return self._drawn

    def _run(self, allocations: Allocations, results: list[NamedResult]) -> None:
        """Makes one forward and backward. It adds to `results` as it goes, since either may raise."""
        op, scenario = self.op, allocations.setup.scenario
        mode = partial(guarding, allocations) if allocations.setup.side else nullcontext
        slots, layout = op.flat.slots, scenario.cotangents
        checked = [index for index in op.checked if index not in dict(scenario.frozen)]
        tensors = [
            _admitted(allocations, tensor, "input", slot.name, slot.place)
            for tensor, slot in zip(op.flat.tensors, slots, strict=True)
        ]
        self._parameters = [t for t, slot in zip(tensors, slots, strict=True) if slot.argument is None]
        inputs = [tensors[index].requires_grad_() for index in checked]

        with mode():
            outputs = op.forward(tensors)
        names = ["the output"] if len(outputs) == 1 else [f"output {index}" for index in range(len(outputs))]
        stage: Stage = "backward" if op.first else "forward"
        if op.first:
            names = [f"the first-order gradient of {slots[index].name}" for index in op.checked]
        for output, name in zip(outputs, names, strict=False):
            allocations.recognize(output, "output", name)
        allocations.inspect_slack(stage)
        if self.outputs is None:
            # Settled once: with inputs frozen, a workspace among the outputs would look like the rest.
            self.outputs = [index for index in op.differentiable(outputs) if is_ordinary(outputs[index])]
        positions = [index for index in self.outputs if index < len(outputs)]
        # Indices and other constants must be written too, unless the call has no use for them.
        for at, output in enumerate(outputs):
            if at in positions or (scenario == Scenario() and is_ordinary(output)):
                results.append(NamedResult(names[at], stage, output.detach(), constant=at not in positions))

        used = [index for index in positions if scenario.only_output in (None, index)]
        if not inputs or not used:
            return
        ends = [outputs[index] for index in used]
        cotangents = [
            _admitted(
                allocations, _laid_out(dense, layout), "cotangent", f"the grad_output for {names[index]}"
            )
            for dense, index in zip(self._dense_cotangents(ends), used, strict=True)
        ]
        with mode():
            gradients = op.backward(ends, inputs, cotangents)
        op.pulse.enter("backward")
        self._worker.synchronize()
        op.pulse.enter("probe")
        for index, gradient in zip(checked, gradients, strict=True):
            name = f"the gradient of {slots[index].name}"
            allocations.recognize(gradient, "gradient", name)
            results.append(NamedResult(name, "backward", gradient.detach()))
        allocations.inspect_slack("backward")
