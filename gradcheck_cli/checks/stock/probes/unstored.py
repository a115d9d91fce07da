"""Measures what decides stock's options for sparse inputs."""

from __future__ import annotations

from torch import Tensor

from gradcheck_cli.checks.stock.data import ReadUnstored, TakesUndefined, Unstored
from gradcheck_cli.checks.stock.probes.trial import passes_cotangent_checks
from gradcheck_cli.numerics.calls import CallRunner
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.ops.tensors import copies_of
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.tolerances import breach_limit


def read_unstored(worker: WorkerState, request: ReadUnstored) -> Unstored | None:
    op = worker.op_at(request.point)
    stand_ins = op.flat.stand_ins
    if stand_ins is None or not stand_ins.whole:
        return None
    checked = [at for at in op.checked if at in stand_ins.whole]
    if op.first or not checked:
        return "nothing"
    runner = CallRunner(op, request.point.seed)

    def gradients(*, filled: bool) -> list[Tensor]:
        tensors = stand_ins.as_given(op.fresh_tensors())
        for at in stand_ins.whole if filled else ():
            tensors[at] = stand_ins.patterns[at].filled().requires_grad_(at in checked)
        return op.backward(
            runner.forward(tensors), [tensors[at] for at in checked], copies_of(runner.cotangents)
        )

    given = gradients(filled=False)
    if not any(g[stand_ins.patterns[at].counts == 0].any() for at, g in zip(checked, given, strict=True)):
        return "nothing"
    alike = relative_difference(given, gradients(filled=True)) <= breach_limit(runner.format, 0.0)
    return "as-stored" if alike else "other"


def takes_undefined(worker: WorkerState, request: TakesUndefined) -> bool:
    op = worker.op_at(request.point)
    if op.first or op.flat.stand_ins is None:
        return True
    return passes_cotangent_checks(op, op.flat.stand_ins.as_given(op.fresh_tensors()), sparse=True)
