"""The op and its reference on one set of inputs, with their results lined up and compared."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradcheck_cli.checks.reference.data import IN_OP, IN_REFERENCE, Compare, Compared
from gradcheck_cli.checks.reference.judge import detached_output, reference_failed, wrong_shape
from gradcheck_cli.checks.reference.probes.comparison import ReferenceComparison
from gradcheck_cli.checks.reference.probes.sides import Sides, working_format
from gradcheck_cli.isolation.messages import Place, Point, Stage
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.flat_op import SetupError
from gradcheck_cli.ops.generators import generator_states
from gradcheck_cli.ops.outputs import OutputPairing
from gradcheck_cli.ops.tensors import OTHER_DRAW, as_real, copies_of, is_inexact, signed_like
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.variations import for_frequent_indices, position_of
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.cases import Case
from gradcheck_cli.results.model import Finding


class OpAndReference:
    """Only the outputs that both have count. Without `point.by_reference`, no gradient does."""

    def __init__(self, worker: WorkerState, op: OpUnderTest, point: Point) -> None:
        """Runs both forwards. If the reference raises, the pulse is at "probe"."""
        flat, self.case = op.flat, Case.among(point.params)
        self.worker, self.op, self.point, self.tensors = worker, op, point, flat.tensors
        own = op.forward(op.fresh_tensors())
        differentiable, own = op.differentiable(own), tuple(output.detach() for output in own)
        self._wait("forward")
        if (reference := flat.reference) is None:
            raise SetupError(next(iter(flat.notes), "there is no reference"))
        # Conventions can tell what is detached only while a graph is recorded.
        whole = PlainFunction(reference, None, (), worker.pulse, bool(point.wrappers.conventions))
        before = generator_states(worker.device)
        theirs = whole.in_float64(self.tensors, ())
        self.draws = point.wrappers.pinned or generator_states(worker.device) != before
        self.pairing = flat.pairing or OutputPairing.by_position(len(own), len(theirs))
        self.lacking = list(map(self.pairing.name, self.pairing.lacking))
        self.shared = shared = [at for at in range(len(own)) if at not in self.pairing.lacking]
        self.outputs = [own[at] for at in shared]
        self.their_shapes = [theirs[at].shape for at in shared]
        self.tracked = [place for place, at in enumerate(shared) if at in differentiable]

        def shared_outputs(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = reference(*tensors)
            return tuple(outputs[at] for at in shared)

        pulled = self.tracked if point.by_reference else []
        frozen = [at for at, slot in enumerate(flat.slots) if self.case == Case("frozen", slot.name)]
        self.plain = replace(whole, call=shared_outputs, pulled=pulled, frozen=frozen)
        self.cotangents = self._cotangents_for(pulled)
        self.labels: list[tuple[str, Place | None]] = [(self.pairing.name(at), None) for at in shared]
        if pulled:
            self.labels += [(f"gradient of {flat.slots[at].name}", flat.slots[at].place) for at in op.checked]

    def _wait(self, stage: Stage) -> None:
        """Waits for the GPU, so that a fault in the op is not put down to the reference."""
        self.worker.pulse.enter(stage)
        self.worker.synchronize()
        self.worker.pulse.enter("probe")
        self.worker.record(IN_REFERENCE)

    def _cotangents_for(self, pulled: Sequence[int]) -> list[Tensor]:
        # Drawn from the inputs' own seed, they would be correlated with the inputs.
        drawn = signed_like([self.outputs[at] for at in pulled], self.point.seed + OTHER_DRAW)
        if self.case is None or self.case.kind != "frequent":
            return drawn
        indices = self.tensors[position_of(self.case.input, self.op.flat)]
        return [for_frequent_indices(u, indices) for u in drawn]

    def misfit(self) -> Finding | None:
        """Returns a finding on the first output whose shape is not the reference's."""
        for (name, _), own, theirs in zip(self.labels, self.outputs, self.their_shapes, strict=False):
            if as_real(own).shape != theirs:
                return wrong_shape(self.point, name, list(own.shape), list(theirs))
        return None

    def detached_outputs(self) -> list[Finding]:
        """Returns one for each output that has no gradient, where the reference's has one that is not 0."""
        found = []
        for at, output in enumerate(self.outputs):
            if self.plain.pulled and at not in self.tracked and is_inexact(output):
                results = replace(self.plain, pulled=[at]).in_float64(
                    self.tensors, self._cotangents_for([at])
                )
                rows = zip(self.labels, results, strict=True)
                moved = [place for (_, place), result in rows if place and result.nan_to_num(0.0).any()]
                found += [detached_output(self.point, self.labels[at][0], place) for place in moved[:1]]
        return found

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


def compare(worker: WorkerState, request: Compare) -> Compared | Finding:
    """Holds one call of the op to its reference's error bars."""
    point, arithmetic, op = request.point, request.arithmetic.format, worker.op_at(request.point)
    try:
        pair = OpAndReference(worker, op, point)
        if misfit := pair.misfit():
            return misfit
        # An output that has no gradient, such as a quantised copy, says nothing of the others' rounding.
        involved = [*(pair.outputs[at] for at in pair.tracked), *(pair.tensors[at] for at in op.checked)]
        own = pair.own_results(pair.tensors, pair.cotangents)
        sides = Sides(
            pair.plain,
            pair.tensors,
            pair.cotangents,
            own,
            pair.labels,
            pair.own_results,
            request.max_error,
            point.seed,
        )
        bars = sides.error_bars(working_format(involved, arithmetic), request.step_bits)
        detached = pair.detached_outputs()
    except Exception as error:
        if worker.pulse.stage != "probe":  # the op has raised it
            raise
        return reference_failed(point, worker.survivable(error))
    comparison = ReferenceComparison(
        point, not arithmetic.is_eight_bit, request.skip_confirmation, is_repeat=bool(request.step_bits)
    )
    return replace(
        comparison.of(sides, bars),
        lacking=pair.lacking,
        surplus=pair.pairing.surplus,
        detached=detached,
        reference_draws=pair.draws,
    )
