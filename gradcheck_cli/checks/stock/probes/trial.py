"""One trial, by torch's own gradcheck or gradgradcheck."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck

from gradcheck_cli.checks.stock.data import RunStock, TrialResult, read_stock_error
from gradcheck_cli.numerics.kept import measured
from gradcheck_cli.ops.sparse import with_dense_gradients
from gradcheck_cli.ops.tensors import copies_of, is_inexact
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import run_stock_cotangent_checks


@contextmanager
def _watching_backward(worker: WorkerState) -> Iterator[None]:
    """Marks stock's backward calls on the pulse, so that a crash or a hang is placed there."""
    unwatched = torch.autograd.grad

    def watched(*args: Any, **kwargs: Any) -> Any:
        worker.pulse.enter("backward")
        gradients = unwatched(*args, **kwargs)
        worker.pulse.enter("probe")
        return gradients

    with mock.patch.object(torch.autograd, "grad", watched):
        yield


def passes_cotangent_checks(op: OpUnderTest, tensors: list[Tensor], *, sparse: bool = False) -> bool:
    """Whether stock's zero and undefined cotangent checks pass. If in doubt not, and stock runs whole."""

    def call(*arguments: Tensor) -> tuple[Tensor, ...]:
        return op.forward(with_dense_gradients(arguments) if sparse else arguments)

    try:
        outputs = tuple(output for output in call(*tensors) if output.requires_grad)
        run_stock_cotangent_checks(call, outputs, tuple(tensors))
    except Exception as error:
        op.carry_on_after(error)
        return False
    return True


def stock_check(
    worker: WorkerState, op: OpUnderTest, tensors: list[Tensor], request: RunStock
) -> TrialResult:
    """Runs torch's own check. At the second order, `tensors` ends with the cotangents."""
    first = op.first or op
    count = len(first.flat.tensors)
    options = {**vars(request.setting), "masked": request.point.masked}
    if first.flat.stand_ins:
        if op is first and first.flat.stand_ins.whole.intersection(op.checked):
            options["check_undefined_grad"] = (
                False  # it raises on a sparse gradient; our contract check does not
            )
        # At the second order a sparse input's gradient would be a sparse output, which stock refuses.
        tensors = first.flat.stand_ins.as_given(tensors, checked=op is first)

    def call(*arguments: Tensor) -> tuple[Tensor, ...]:
        # Stock checks no integer output, but trips over one that precedes a floating output.
        outputs = first.forward(with_dense_gradients(arguments) if request.point.sparse else arguments)
        return tuple(filter(is_inexact, outputs)) or outputs

    try:
        with _watching_backward(worker):
            if op is first:
                gradcheck(call, tuple(tensors), **options)
            else:
                gradgradcheck(call, tuple(tensors[:count]), tuple(tensors[count:]), **options)
    except GradcheckError as error:
        return read_stock_error(str(error))
    return TrialResult("pass")


def run_stock(worker: WorkerState, request: RunStock) -> TrialResult:
    if request.point.clearance:
        vector_op = measured(worker, request.point).vector_op
        return stock_check(worker, vector_op.op, copies_of(vector_op.tensors), request)
    op = worker.op_at(request.point)
    return stock_check(worker, op, op.fresh_tensors(), request)
