"""One trial, by torch's own gradcheck or gradgradcheck."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError, gradcheck, gradgradcheck

from gradcheck_cli.evidence.trials import Result, RunStock
from gradcheck_cli.ops.subject import Subject
from gradcheck_cli.ops.tensors import copies_of, is_inexact
from gradcheck_cli.plan import Setting
from gradcheck_cli.probes.bench import Bench
from gradcheck_cli.probes.measured import measured
from gradcheck_cli.torch_internals import run_stock_cotangent_checks


@contextmanager
def _watching_backward(bench: Bench) -> Iterator[None]:
    """So that a crash or a hang in one of stock's backward calls is placed there."""
    unwatched = torch.autograd.grad

    def watched(*args: Any, **kwargs: Any) -> Any:
        bench.pulse.enter("backward")
        gradients = unwatched(*args, **kwargs)
        bench.pulse.enter("probe")
        return gradients

    with mock.patch.object(torch.autograd, "grad", watched):
        yield


def _result_of(error: GradcheckError) -> Result:
    message = str(error).partition("\n")[0].rstrip(",")
    if "not reentrant" in message:
        return Result("not-reentrant")
    mismatch = "mismatch for output" in message or "expected to be zero" in message
    return Result("mismatch" if mismatch else "other-check", message)


def passes_cotangent_checks(subject: Subject, tensors: list[Tensor]) -> bool:
    """Stock's zero and undefined cotangent checks alone. If in doubt False, and stock runs whole."""

    def op(*arguments: Tensor) -> tuple[Tensor, ...]:
        return subject.forward(arguments)

    try:
        outputs = tuple(output for output in op(*tensors) if output.requires_grad)
        run_stock_cotangent_checks(op, outputs, tuple(tensors))
    except Exception as error:
        subject.carry_on_after(error)
        return False
    return True


def stock_check(bench: Bench, subject: Subject, tensors: list[Tensor], setting: Setting) -> Result:
    """At the second order, `tensors` ends with the cotangents."""
    first = subject.first or subject
    count = len(first.case.tensors)
    options = vars(setting)

    def op(*arguments: Tensor) -> tuple[Tensor, ...]:
        # Stock checks no integer output, but trips over one that precedes a floating output.
        outputs = first.forward(arguments)
        return tuple(filter(is_inexact, outputs)) or outputs

    try:
        with _watching_backward(bench):
            if subject is first:
                gradcheck(op, tuple(tensors), **options)
            else:
                gradgradcheck(op, tuple(tensors[:count]), tuple(tensors[count:]), **options)
    except GradcheckError as error:
        return _result_of(error)
    return Result("pass")


def run_stock(bench: Bench, request: RunStock) -> Result:
    if request.point.clearance:
        surface = measured(bench, request.point, batched=True).surface
        return stock_check(bench, surface.subject, copies_of(surface.tensors), request.setting)
    subject = bench.subject(request.point)
    return stock_check(bench, subject, subject.fresh_tensors(), request.setting)
