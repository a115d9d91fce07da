"""The op and its reference on one set of inputs, with their results lined up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradcheck_cli.checks.reference.data import IN_OP, IN_REFERENCE, Detached
from gradcheck_cli.isolation.messages import Place, Point
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.ops.outputs import OutputPairing
from gradcheck_cli.ops.tensors import OTHER_DRAW, copies_of, is_inexact, signed_like
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.cases import Case


class OpAndReference:
    def __init__(self, worker: WorkerState, point: Point) -> None:
        """Without `point.by_reference`, the results are the outputs alone."""
        self.worker, self.point, self.op = worker, point, worker.op_at(point)
        self.tensors = self.op.flat.tensors
        self.outputs = self.op.forward(self.op.fresh_tensors())
        self.differentiable = self.op.differentiable(self.outputs)
        self.outputs = tuple(output.detach() for output in self.outputs)
        self._wait("forward")

    def _wait(self, stage: str) -> None:
        self.worker.pulse.enter("forward" if stage == "forward" else "backward")
        self.worker.synchronize()
        self.worker.pulse.enter("probe")
        self.worker.record(IN_REFERENCE)

    def line_up(self) -> Sequence[Tensor]:
        """Returns the reference's outputs that the op has too. From then on, only those count."""
        flat = self.op.flat
        if (reference := flat.reference) is None:
            raise SetupError(next(iter(flat.notes), "there is no reference"))
        records = bool(
            self.point.wrappers.conventions
        )  # which tell what is detached only while a graph is recorded
        theirs = PlainFunction(reference, None, (), self.worker.pulse, records).in_float64(self.tensors, ())
        self.pairing = flat.pairing or OutputPairing.by_position(len(self.outputs), len(theirs))
        self.shared = shared = [at for at in range(len(self.outputs)) if at not in self.pairing.lacking]
        self.count = len(shared)
        pulled = [
            place for place, at in enumerate(shared) if at in self.differentiable and self.point.by_reference
        ]

        def shared_outputs(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = reference(*tensors)
            return tuple(outputs[at] for at in shared)

        case = Case.among(self.point.params)
        frozen = [at for at, slot in enumerate(flat.slots) if case == Case("frozen", slot.name)]
        self.plain = PlainFunction(shared_outputs, self.count, pulled, self.worker.pulse, records, frozen)
        self.cotangents = self._cotangents_for(pulled)
        return [theirs[at] for at in shared]

    def _cotangents_for(self, pulled: Sequence[int]) -> list[Tensor]:
        # Drawn from the inputs' own seed, they would be correlated with the inputs.
        return signed_like([self.outputs[self.shared[at]] for at in pulled], self.point.seed + OTHER_DRAW)

    def detached_outputs(self) -> tuple[Detached, ...]:
        """Returns the outputs that have no gradient, although the reference's have one that is not zero."""
        found = []
        for place, at in enumerate(self.shared):
            if self.plain.pulled and at not in self.differentiable and is_inexact(self.outputs[at]):
                results = replace(self.plain, pulled=[place]).in_float64(
                    self.tensors, self._cotangents_for([place])
                )
                gradients = zip(self.op.checked, results[self.count :], strict=True)
                moved = [index for index, gradient in gradients if gradient.nan_to_num(0.0).any()]
                found += [
                    Detached(self.pairing.name(at), self.op.flat.slots[index].place) for index in moved[:1]
                ]
        return tuple(found)

    @property
    def labels(self) -> list[tuple[str, Place | None]]:
        outputs = map(self.pairing.name, self.shared)
        slots = [self.op.flat.slots[index] for index in self.op.checked if self.plain.pulled]
        return [*((name, None) for name in outputs), *((f"gradient of {s.name}", s.place) for s in slots)]

    def own_results(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        self.worker.record(IN_OP)
        tensors = copies_of(tensors)
        outputs = self.op.forward(tensors)
        results = [outputs[at].detach().clone() for at in self.shared]
        if self.plain.pulled:
            pulled, inputs = (
                [outputs[self.shared[at]] for at in self.plain.pulled],
                [tensors[at] for at in self.op.checked],
            )
            results += [g.detach().clone() for g in self.op.backward(pulled, inputs, copies_of(cotangents))]
        self._wait("backward" if self.plain.pulled else "forward")
        return results
