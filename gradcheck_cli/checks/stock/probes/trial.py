"""One trial, by torch's own gradcheck or gradgradcheck."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck

from gradcheck_cli.checks.stock.data import (
    RepeatsUnder,
    RunPrintedCall,
    RunStock,
    TrialResult,
    read_stock_error,
)
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.closeness import equal_up_to_rounding
from gradcheck_cli.numerics.kept import cached_jacobians
from gradcheck_cli.ops.sparse import with_dense_gradients
from gradcheck_cli.ops.tensors import copies_of, is_inexact
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.rounding.tolerances import TRIES_IN_A_ROW
from gradcheck_cli.torch_internals import run_stock_cotangent_checks

Function = Callable[..., tuple[Tensor, ...]]

_SLICE = 4  # input elements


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


def _for_stock(
    op: OpUnderTest, tensors: list[Tensor], point: Point
) -> tuple[Function, tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Returns the function and the inputs that stock takes, and at the second order the cotangents."""
    first = op.first or op
    count = len(first.flat.tensors)
    if first.flat.stand_ins:
        # At the second order a sparse input's gradient would be a sparse output, which stock refuses.
        tensors = first.flat.stand_ins.as_given(tensors, checked=op is first)

    def call(*arguments: Tensor) -> tuple[Tensor, ...]:
        # Stock checks no integer output, but trips over one that precedes a floating output.
        outputs = first.forward(with_dense_gradients(arguments) if point.sparse else arguments)
        return tuple(filter(is_inexact, outputs)) or outputs

    return call, tuple(tensors[:count]), tuple(tensors[count:])


def _on_a_slice(call: Function, inputs: tuple[Tensor, ...], at: int) -> tuple[Function, tuple[Tensor, ...]]:
    """Returns the function and input that make stock step only the first few elements of one input."""
    whole = inputs[at].detach().flatten()

    def sliced(head: Tensor) -> tuple[Tensor, ...]:
        joined = torch.cat([head, whole[len(head) :]]).view(inputs[at].shape)
        return call(*inputs[:at], joined, *inputs[at + 1 :])

    return sliced, (whole[:_SLICE].clone().requires_grad_(),)


def run_stock(worker: WorkerState, request: RunStock) -> TrialResult:
    """Returns the trial's outcome. With `slice_first`, a mismatch in the first rows spares it the others."""
    point, op = request.point, worker.op_at(request.point)
    call, inputs, cotangents = _for_stock(op, op.fresh_tensors(), point)
    options = {**vars(request.setting), "masked": point.masked}
    if not op.first and op.flat.stand_ins and op.flat.stand_ins.whole.intersection(op.checked):
        options["check_undefined_grad"] = False  # it raises on a sparse gradient; our contract check does not

    def trial(check: Callable[..., object], *arguments: object) -> TrialResult:
        try:
            with _watching_backward(worker):
                check(*arguments, **options)
        except GradcheckError as error:
            return read_stock_error(str(error))
        return TrialResult("pass")

    if op.first:
        return trial(gradgradcheck, call, inputs, cotangents)
    if request.slice_first and not point.sparse and op.checked and inputs[op.checked[0]].is_contiguous():
        result = trial(gradcheck, *_on_a_slice(call, inputs, op.checked[0]))
        return (
            result if result.outcome == "mismatch" else run_stock(worker, replace(request, slice_first=False))
        )
    return trial(gradcheck, call, inputs)


def run_printed_call(worker: WorkerState, request: RunPrintedCall) -> bool:
    """Executes a fix's code on the bare op. That code is made of our own words and of numbers alone."""
    point = request.point
    op = worker.op_at(point.wrapped(pinned=False))
    tensors = cached_jacobians(worker, point).vector_op.tensors if point.clearance else op.flat.tensors
    call, inputs, _ = _for_stock(op, copies_of(tensors), point)
    names = {"torch": torch, "gradcheck": gradcheck, "gradgradcheck": gradgradcheck}
    try:
        # Each torch.manual_seed formats three stack traces, which takes longer than a small op does.
        with _watching_backward(worker), mock.patch.object(sys, "tracebacklimit", 0, create=True):
            exec(request.code, {**names, "fn": call, "inputs": inputs})
    except GradcheckError:
        return False
    return True


def repeats_under(worker: WorkerState, request: RepeatsUnder) -> bool:
    op = worker.op_at(replace(request.point, order=1).wrapped(pinned=False))
    names: dict[str, Any] = {"torch": torch, "fn": lambda *tensors: op.forward(tensors)}
    exec(request.code, names)

    def outputs() -> list[Tensor]:
        return [y.detach().clone() for y in names["pinned"](*op.fresh_tensors()) if is_inexact(y)]

    first, rounding = outputs(), format_of(request.point.dtype)
    return all(equal_up_to_rounding(first, outputs(), rounding) for _ in range(TRIES_IN_A_ROW))
