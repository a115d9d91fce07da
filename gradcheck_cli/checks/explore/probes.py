"""Looks at an op's inputs for what to vary, and lets the reference say which variations are valid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gradcheck_cli.checks.explore.check import AdmitCase, ListCases
from gradcheck_cli.checks.facts import Variable
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.calls import CallRunner
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.flat_op import FlatOp
from gradcheck_cli.ops.tensors import is_inexact, signed_like
from gradcheck_cli.ops.variations import IGNORED_LABEL, longest_axis, position_of
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.cases import CASE, Case, Resize, without_case
from gradcheck_cli.rounding.formats import format_of

_MOST_INPUTS = 6
_INDEX_TYPES = (torch.int16, torch.int32, torch.int64)
_LONG_ENOUGH = 256  # indices; a 16-bit sum over half of them is well outside its error bar
_MOST_COORDINATES = 4  # an axis this short may not grow
_MOST_GROWN = 2**20  # numbers in a lengthened tensor


def _hard_values(tensor: Tensor, *, has_reference: bool) -> list[str]:
    """Returns the kinds of case that suit this input, as far as its dtype and its values tell."""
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


def _lengthened(case: Case, flat: FlatOp) -> list[Case]:
    """Returns the case of frequent indices at a larger size, if they are too few for a long sum."""
    length = max(flat.tensors[position_of(case.input, flat)].shape)
    times = math.ceil(_LONG_ENOUGH / length)
    grown = max(t.numel() * times ** t.shape.count(length) for t in flat.tensors if length in t.shape)
    if times == 1 or length <= _MOST_COORDINATES or grown > _MOST_GROWN:
        return []
    return [replace(case, subject=f"{case.input},{Resize(length, times * length)}")]


def list_cases(worker: WorkerState, request: ListCases) -> Variable:
    point = replace(request.point, params={**request.point.params, CASE: "config:0"})
    op = worker.op_at(point)
    CallRunner(op, point.seed).call()  # in which each autotuner shows its configs
    inputs, cases = list(zip(op.flat.tensors, op.flat.slots, strict=True)), list[Case]()
    for tensor, slot in inputs[:_MOST_INPUTS]:
        cases += [Case(kind, slot.name) for kind in _hard_values(tensor, has_reference=point.by_reference)]
    if point.by_reference and format_of(point.dtype).is_narrow:
        cases += [
            longer for case in cases if case.kind == "frequent" for longer in _lengthened(case, op.flat)
        ]
    if len(op.checked) > 1:
        cases += [Case("frozen", op.flat.slots[at].name) for at in op.checked[:_MOST_INPUTS]]
    shapes = tuple(tuple(tensor.shape) for tensor, _ in inputs if tensor.layout == torch.strided)
    return Variable(shapes, tuple(cases), dict(worker.configs.offered))


def _are_ignored(labels: Tensor, gradients: list[Tensor]) -> bool:
    """Whether -100 takes its samples out, where it might as well have been an index from the end."""
    ignored = labels == IGNORED_LABEL
    aligned = [g.reshape(*labels.shape, -1) for g in gradients if g.shape[: labels.dim()] == labels.shape]
    aligned += [
        g.movedim(1, -1) for g in gradients if g.dim() > 2 and (g.shape[0], *g.shape[2:]) == labels.shape
    ]
    return any(not bool(gradient[ignored].any()) for gradient in aligned)


def _objection_of_reference(plain: PlainFunction, flat: FlatOp, usual: FlatOp, case: Case) -> str | None:
    """Returns why the reference's first output does not vouch for the varied inputs, if it does not."""
    (output,) = plain.in_float64(flat.tensors, ())
    if not bool(output.isfinite().all()):
        return "the reference is not finite there"

    def gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
        return replace(plain, pulled=[0]).in_float64(tensors, signed_like([output], 0))[1:]

    if case.input is None:
        return None
    varied = flat.tensors[at := position_of(case.input, flat)]
    if "ignored" in case.kind and not _are_ignored(varied, gradients(flat.tensors)):
        return "the reference ignores no label of -100"
    if case.kind.startswith("masked") and varied.requires_grad:
        # Where a row has no effect anyway, a finite output does not show that -inf is a valid value in it.
        gradient = gradients(usual.tensors)[sum(tensor.requires_grad for tensor in usual.tensors[:at])]
        if not bool(gradient.reshape(-1, gradient.shape[-1])[0].any()):
            return "the reference ignores that row, so it cannot tell whether -inf is valid there"
    return None


def _may_repeat(worker: WorkerState, point: Point, name: str | None) -> bool:
    """Whether the indices were drawn independently, or else repeat already and are in no order.

    An op may rely on a permutation, on distinct indices or on sorted offsets, and no reference would object.
    """
    randint, drawn = torch.randint, list[Tensor]()

    def noting(*args: Any, **kwargs: Any) -> Tensor:
        drawn.append(randint(*args, **kwargs))
        return drawn[-1]

    with mock.patch.object(torch, "randint", noting):
        flat = worker.flat_op(point)
    indices = flat.tensors[position_of(name, flat)].cpu().long()
    if any(torch.equal(each.cpu().long().flatten(), indices.flatten()) for each in drawn):
        return True
    axis = longest_axis(indices)
    if bool((indices.diff(dim=axis) >= 0).all()):
        return False
    if axis == indices.dim() - 1:
        return bool((indices.sort().values.diff() == 0).any())
    return bool(indices.unique(dim=axis).shape != indices.shape)


def admit_case(worker: WorkerState, request: AdmitCase) -> str | None:
    unvaried = replace(request.point, params=without_case(request.point.params))
    usual, op = worker.flat_op(unvaried), worker.op_at(request.point)
    flat, case = op.flat, Case.parse(request.point.params[CASE])
    if case.resizes and [t.shape for t in usual.tensors] == [t.shape for t in flat.tensors]:
        return "it changes no input"
    if case.kind == "frequent" and not _may_repeat(worker, unvaried, case.input):
        return "its values are distinct or sorted, which the op may rely on"
    if flat.reference is None:
        is_finite = all(bool(o.isfinite().all()) for o in op.forward(op.fresh_tensors()) if is_inexact(o))
        return None if is_finite else "the forward is not finite there"
    try:
        return _objection_of_reference(PlainFunction(flat.reference, 1, (), worker.pulse), flat, usual, case)
    except Exception as error:
        return f"the reference raises {worker.survivable(error).name} there"


PROBES = (list_cases, admit_case)
