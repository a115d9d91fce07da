"""The op and its reference on one set of inputs, with their results lined up."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gradcheck_cli.checks.reference.data import IN_OP, IN_REFERENCE
from gradcheck_cli.messages import Place, Point
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.errors import SetupError
from gradcheck_cli.ops.tensors import OTHER_DRAW, copies_of, signed_like
from gradcheck_cli.ops.worker_state import WorkerState


class Pair:
    def __init__(self, worker: WorkerState, point: Point) -> None:
        """Without `point.by_reference`, the results are the outputs alone."""
        self.worker, self.point, self.op = worker, point, worker.op_at(point)
        self.tensors = self.op.flat.tensors
        self.outputs = self.op.forward(self.op.fresh_tensors())
        self._pulled = self.op.differentiable(self.outputs) if point.by_reference else []
        self.outputs = tuple(output.detach() for output in self.outputs)
        self._wait("forward")

    def _wait(self, stage: str) -> None:
        self.worker.pulse.enter("forward" if stage == "forward" else "backward")
        self.worker.synchronize()
        self.worker.pulse.enter("probe")
        self.worker.record(IN_REFERENCE)

    def line_up(self) -> Sequence[Tensor]:
        """Returns the reference's outputs. From then on, only as many count as both have."""
        if (reference := self.op.flat.reference) is None:
            raise SetupError(next(iter(self.op.flat.notes), "there is no reference"))
        theirs = PlainFunction(reference, None, (), self.worker.pulse).in_float64(self.tensors, ())
        self.count = min(len(theirs), len(self.outputs))
        pulled = [index for index in self._pulled if index < self.count]
        self.plain = PlainFunction(reference, self.count, pulled, self.worker.pulse)
        # Drawn from the inputs' own seed, they would be correlated with the inputs.
        self.cotangents = signed_like([self.outputs[index] for index in pulled], self.point.seed + OTHER_DRAW)
        return theirs

    @property
    def labels(self) -> list[tuple[str, Place | None]]:
        outputs = ["output"] if len(self.outputs) == 1 else [f"output {at}" for at in range(self.count)]
        slots = [self.op.flat.slots[index] for index in self.op.checked if self.plain.pulled]
        return [*((name, None) for name in outputs), *((f"gradient of {s.name}", s.place) for s in slots)]

    def own_results(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        self.worker.record(IN_OP)
        tensors = copies_of(tensors)
        outputs = self.op.forward(tensors)
        results = [output.detach().clone() for output in outputs[: self.count]]
        if self.plain.pulled:
            pulled, inputs = (
                [outputs[at] for at in self.plain.pulled],
                [tensors[at] for at in self.op.checked],
            )
            results += [g.detach().clone() for g in self.op.backward(pulled, inputs, copies_of(cotangents))]
        self._wait("backward" if self.plain.pulled else "forward")
        return results
