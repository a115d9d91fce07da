"""Calls the op once in each direction."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial

import torch

from gradcheck_cli.checks.facts import Survey
from gradcheck_cli.checks.survey.check import TakeSurvey
from gradcheck_cli.ops.patterns import SPARSE_LAYOUTS
from gradcheck_cli.ops.tensors import is_inexact, largest, real_size, signed_like
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.cost import Cost
from gradcheck_cli.system.frames import user_frame
from gradcheck_cli.torch_internals.graph import function_of


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _defined_at(outputs: Sequence[torch.Tensor]) -> str | None:
    """Returns the line of the user's autograd.Function, if the op has exactly one."""
    forwards = (getattr(function_of(node), "forward", None) for node in graph_nodes(outputs))
    codes = {getattr(inspect.unwrap(forward), "__code__", None) for forward in forwards if forward}
    lines = {user_frame([(code.co_filename, code.co_firstlineno)]) for code in codes if code} - {None}
    return lines.pop() if len(lines) == 1 else None


def take_survey(worker: WorkerState, request: TakeSurvey) -> Survey:
    op = worker.op_at(request.point)
    tensors, stand_ins, slots = op.fresh_tensors(), op.flat.stand_ins, op.flat.slots
    assert stand_ins is not None
    sparse_gradients: set[int] = set()

    def note_layout(index: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None and gradient.layout in SPARSE_LAYOUTS:
            sparse_gradients.add(index)

    for index in op.checked:
        tensors[index].register_hook(partial(note_layout, index))
    results = op.forward(tensors)
    # A kernel's fault or hang only shows when it is waited for.
    worker.pulse.enter("forward")
    worker.synchronize()
    inputs = [tensors[index] for index in op.checked]
    outputs = [results[index] for index in op.differentiable(results)]
    dense, backward = all(map(_is_dense, (*inputs, *outputs))), None
    if dense:
        try:
            op.backward(outputs, inputs, signed_like(outputs, request.point.seed))
            worker.pulse.enter("backward")
            worker.synchronize()
        except Exception as error:
            backward = worker.survivable(error)
    notes = list(op.flat.notes)
    if names := ", ".join(slots[index].name for index in stand_ins.patterns if index in op.checked):
        notes.append(f"Checked as a function of the stored elements: {names}.")
    if stand_ins.has_sparse_output and dense:
        notes.append("Torch's gradcheck takes no sparse output, so it was made dense.")
    if names := ", ".join(slots[index].name for index in sorted(sparse_gradients)):
        notes.append(
            f"Torch's gradcheck takes no sparse gradient of a dense input, so it was made dense: {names}."
        )
    return Survey(
        seed=request.point.seed,
        cost=Cost(sum(map(real_size, inputs)), sum(map(real_size, outputs)), worker.device.type == "cuda"),
        differentiable=any(result.requires_grad for result in results),
        untracked=tuple(at for at, y in enumerate(results) if is_inexact(y) and not y.requires_grad),
        dense=dense,
        backward=backward,
        notes=tuple(notes),
        sizes=tuple(largest(tensor.detach()) for tensor in inputs) if dense else (),
        fills_grad=any(tensor.grad is not None for tensor in inputs),
        sparse=bool(stand_ins.patterns or stand_ins.has_sparse_output or sparse_gradients),
        defined_at=_defined_at(outputs),
    )


PROBES = (take_survey,)
