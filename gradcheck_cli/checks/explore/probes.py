"""Looks at an op's inputs for what to vary, and lets the reference say which variations are valid."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gradcheck_cli.checks.explore.data import AdmitCase, Invalid, ListCases
from gradcheck_cli.checks.facts import Variable
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics.calls import CallRunner
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp
from gradcheck_cli.ops.tensors import is_inexact, signed_like
from gradcheck_cli.ops.variations import IGNORED_LABEL, longest_axis
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.cases import CASE, Case

_MOST_INPUTS = 6
_INDEX_TYPES = (torch.int16, torch.int32, torch.int64)


def _hard_values(tensor: Tensor, *, has_reference: bool) -> list[str]:
    if tensor.layout != torch.strided or tensor.numel() < 2 or tensor.is_complex():
        return []
    if tensor.dtype == torch.bool:
        return ["masked-row", "true-row"]
    if not tensor.is_floating_point():
        is_mask = int(tensor.min()) >= 0 and int(tensor.max()) == 1
        kinds = ["masked-row"] if is_mask else ["frequent"] if tensor.dtype in _INDEX_TYPES else []
        return [*kinds, "ignored", "all-ignored"] if has_reference else kinds
    if bool(tensor.isneginf().any()):
        return ["masked-row"]
    # One of a single sign has a domain, such as probabilities, which the op may rely on.
    if not (tensor.requires_grad and tensor.min() < 0 < tensor.max()):
        return []
    kinds = ["zeros", "zero-row", "ties", "large"]
    return [*kinds, "masked-start", "masked-end", "masked-row"] if has_reference else kinds


def list_cases(worker: WorkerState, request: ListCases) -> Variable:
    point = replace(request.point, params={**request.point.params, CASE: "config:0"})
    op = worker.op_at(point)
    CallRunner(op, point.seed).call()
    pairs = list(zip(op.flat.tensors, op.flat.slots, strict=True))
    has_reference = request.point.by_reference
    cases = [
        Case(kind, slot.name)
        for t, slot in pairs[:_MOST_INPUTS]
        for kind in _hard_values(t, has_reference=has_reference)
    ]
    checked = [slot.name for tensor, slot in pairs if tensor.requires_grad]
    cases += [Case("frozen", name) for name in checked[:_MOST_INPUTS] if len(checked) > 1]
    shapes = tuple(tuple(tensor.shape) for tensor, _ in pairs if tensor.layout == torch.strided)
    return Variable(shapes, tuple(cases), dict(worker.configs.offered))


def _are_ignored(labels: Tensor, gradients: list[Tensor]) -> bool:
    """Whether -100 takes its samples out, where it might as well have been an index from the end."""
    ignored = labels == IGNORED_LABEL
    aligned = [g.reshape(*labels.shape, -1) for g in gradients if g.shape[: labels.dim()] == labels.shape]
    aligned += [
        g.movedim(1, -1) for g in gradients if g.dim() > 2 and (g.shape[0], *g.shape[2:]) == labels.shape
    ]
    return any(not bool(gradient[ignored].any()) for gradient in aligned)


def _gradients_by_name(
    reference: FlatFunction, flat: FlatOp, pulse: Pulse, like: Tensor
) -> dict[str, Tensor]:
    """Returns the gradients of the reference's first output, which has the shape of `like`."""
    results = PlainFunction(reference, 1, [0], pulse).in_float64(flat.tensors, signed_like([like], 0))
    names = [slot.name for slot, tensor in zip(flat.slots, flat.tensors, strict=True) if tensor.requires_grad]
    return dict(zip(names, results[1:], strict=True))


def _objection_of_reference(
    reference: FlatFunction, flat: FlatOp, usual: FlatOp, case: Case, pulse: Pulse
) -> str | None:
    (output,) = PlainFunction(reference, 1, (), pulse).in_float64(flat.tensors, ())
    if not bool(output.isfinite().all()):
        return "the reference is not finite there"
    if case.resizes:
        return None
    varied = flat.tensors[[slot.name for slot in flat.slots].index(case.subject)]
    if "ignored" in case.kind:
        gradients = _gradients_by_name(reference, flat, pulse, output)
        return (
            None
            if _are_ignored(varied, list(gradients.values()))
            else "the reference ignores no label of -100"
        )
    if case.kind.startswith("masked") and varied.requires_grad:
        # Where a row has no effect anyway, a finite output does not show that -inf is a valid value in it.
        gradient = _gradients_by_name(reference, usual, pulse, output)[case.subject]
        if not bool(gradient.reshape(-1, gradient.shape[-1])[0].any()):
            return "the reference ignores that row, so it cannot tell whether -inf is valid there"
    return None


def _may_repeat(worker: WorkerState, point: Point, name: str) -> bool:
    """Whether the indices were drawn independently, or else repeat already and are in no order.

    An op may rely on a permutation, on distinct indices or on sorted offsets, and no reference would object.
    """
    randint, drawn = torch.randint, list[Tensor]()

    def noting(*args: Any, **kwargs: Any) -> Tensor:
        drawn.append(randint(*args, **kwargs))
        return drawn[-1]

    with mock.patch.object(torch, "randint", noting):
        flat = worker.flat_op(point)
    indices = flat.tensors[[slot.name for slot in flat.slots].index(name)].cpu().long()
    if any(torch.equal(each.cpu().long().flatten(), indices.flatten()) for each in drawn):
        return True
    axis = longest_axis(indices)
    if bool((indices.diff(dim=axis) >= 0).all()):
        return False
    if axis == indices.dim() - 1:
        return bool((indices.sort().values.diff() == 0).any())
    return bool(indices.unique(dim=axis).shape != indices.shape)


def admit_case(worker: WorkerState, request: AdmitCase) -> Invalid | None:
    usual = worker.flat_op(request.unvaried)
    op, case = worker.op_at(request.point), Case.among(request.point.params)
    flat = op.flat
    assert case
    if case.resizes and [t.shape for t in usual.tensors] == [t.shape for t in flat.tensors]:
        return Invalid("it changes no input")
    if case.kind == "frequent" and not _may_repeat(worker, request.unvaried, case.subject):
        return Invalid("its values are distinct or sorted, which the op may rely on")
    if flat.reference is None:
        is_finite = all(bool(o.isfinite().all()) for o in op.forward(op.fresh_tensors()) if is_inexact(o))
        return None if is_finite else Invalid("the forward is not finite there")
    try:
        why = _objection_of_reference(flat.reference, flat, usual, case, worker.pulse)
    except Exception as error:
        why = f"the reference raises {worker.survivable(error).name} there"
    return Invalid(why) if why else None


PROBES = (list_cases, admit_case)
