"""Makes two passes with no zero_grad between them, as gradient accumulation and shared weights do."""

from __future__ import annotations

import torch
from torch import Tensor

from gradcheck_cli.checks.accumulation.data import Accumulated, AccumulateTwice
from gradcheck_cli.numerics.closeness import difference_between
from gradcheck_cli.ops.sparse import as_dense
from gradcheck_cli.ops.tensors import signed_like
from gradcheck_cli.ops.worker_state import WorkerState


def accumulate_twice(worker: WorkerState, request: AccumulateTwice) -> tuple[Accumulated, ...]:
    op = worker.op_at(request.point.wrapped(through_grad=False, shielded=False))

    def one_pass(earlier: dict[int, Tensor]) -> dict[int, Tensor]:
        tensors = op.fresh_tensors()
        for at, held in earlier.items():
            tensors[at].grad = held.clone()
        outputs = [output for output in op.forward(tensors) if output.requires_grad]
        worker.pulse.enter("backward")
        torch.autograd.backward(outputs, signed_like(outputs, request.point.seed))
        worker.pulse.enter("probe")
        return {at: gradient for at in op.checked if (gradient := tensors[at].grad) is not None}

    once = one_pass({})
    twice = one_pass(once)
    return tuple(
        Accumulated(
            op.flat.slots[at].place, difference_between(2 * as_dense(once[at]), as_dense(twice[at])).relative
        )
        for at in once
        if at in twice
    )


PROBES = (accumulate_twice,)
