"""The op and its reference on one set of inputs, with their results lined up and compared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradcheck_cli.checks.reference.data import IN_OP, IN_REFERENCE, Compare, Compared, Detached
from gradcheck_cli.checks.reference.probes.comparison import ReferenceComparison
from gradcheck_cli.checks.reference.probes.sides import Sides, working_format
from gradcheck_cli.isolation.messages import Place, Point, Stage
from gradcheck_cli.numerics.error_bars import ErrorBars
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.ops.generators import generator_states
from gradcheck_cli.ops.outputs import OutputPairing
from gradcheck_cli.ops.tensors import OTHER_DRAW, as_real, copies_of, is_inexact, signed_like
from gradcheck_cli.ops.variations import for_frequent_indices, position_of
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

    def _wait(self, stage: Stage) -> None:
        """Waits for the GPU, so that a fault in the op is not put down to the reference."""
        self.worker.pulse.enter(stage)
        self.worker.synchronize()
        self.worker.pulse.enter("probe")
        self.worker.record(IN_REFERENCE)

    def line_up(self) -> Sequence[Tensor]:
        """Returns the reference's outputs that the op has too. From then on, only those count."""
        flat = self.op.flat
        if (reference := flat.reference) is None:
            raise SetupError(next(iter(flat.notes), "there is no reference"))
        # Conventions can tell what is detached only while a graph is recorded.
        records = bool(self.point.wrappers.conventions)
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
        drawn = signed_like([self.outputs[self.shared[at]] for at in pulled], self.point.seed + OTHER_DRAW)
        case = Case.among(self.point.params)
        if case and case.kind == "frequent":
            return [
                for_frequent_indices(u, self.tensors[position_of(case.input, self.op.flat)]) for u in drawn
            ]
        return drawn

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
        """Runs the op on copies, and returns its outputs and then its gradients."""
        self.worker.record(IN_OP)
        tensors = copies_of(tensors)
        outputs = self.op.forward(tensors)
        results = [outputs[at].detach().clone() for at in self.shared]
        if self.plain.pulled:
            pulled = [outputs[self.shared[at]] for at in self.plain.pulled]
            inputs = [tensors[at] for at in self.op.checked]
            results += [g.detach().clone() for g in self.op.backward(pulled, inputs, copies_of(cotangents))]
        self._wait("backward" if self.plain.pulled else "forward")
        return results


def _misfit(pair: OpAndReference, theirs: Sequence[Tensor]) -> str | None:
    """Returns how the first output of another shape differs, if there is one."""
    for at, exact in zip(pair.shared, theirs, strict=True):
        if as_real(own := pair.outputs[at]).shape != exact.shape:
            name = pair.pairing.name(at)
            return f"The {name} has the shape {list(own.shape)}, and the reference's has {list(exact.shape)}."
    return None


def compare(worker: WorkerState, request: Compare) -> Compared:
    """Holds one call of the op to its reference's error bars."""
    pair = OpAndReference(worker, request.point)
    arithmetic, seed = request.arithmetic.format, request.point.seed
    # An output that has no gradient, such as a quantised copy, says nothing of how the others are computed.
    involved = [
        *(pair.outputs[at] for at in pair.differentiable),
        *(pair.tensors[at] for at in pair.op.checked),
    ]
    rounding = working_format(involved, arithmetic)
    before = generator_states(worker.device)
    try:
        if misfit := _misfit(pair, pair.line_up()):
            return Compared(rounding, misfit=misfit)
        bars = ErrorBars(
            pair.plain.in_float64, pair.tensors, pair.cotangents, rounding, request.max_error, seed
        )
        detached = pair.detached_outputs()
    except Exception as error:
        return Compared(rounding, reference_failure=worker.survivable(error))
    draws = request.point.wrappers.pinned or generator_states(worker.device) != before
    own = pair.own_results(pair.tensors, pair.cotangents)
    sides = Sides(pair.plain, pair.tensors, pair.cotangents, own, pair.labels, pair.own_results)
    comparison = ReferenceComparison(
        rounding,
        request.max_error,
        seed,
        not arithmetic.is_eight_bit,
        request.step_bits,
        request.skip_confirmation,
    )
    return replace(
        comparison.of(sides, bars),
        lacking=tuple(pair.pairing.name(at) for at in range(len(pair.outputs)) if at not in pair.shared),
        surplus=pair.pairing.surplus,
        detached=detached,
        reference_draws=draws,
    )
