"""Chooses which of an op's recorded calls go to the checks, which take too long to have them all.

A call may be replaced by one that suits the checks better: in float32, or on fewer rows. Such a stand-in
counts only once it has been seen to give the recorded call's own outputs and gradients.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.closeness import difference_between, relative_difference
from gradcheck_cli.numerics.indexed_sums import SIXTEEN_BITS
from gradcheck_cli.ops.tensors import is_inexact, signed_like
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, LIMIT_MARGIN
from gradcheck_cli.scan.live.cases import call_alone
from gradcheck_cli.scan.live.samples import Sample
from gradcheck_cli.scan.live.values import HostCopy, is_finite

_MOST_FORMS = 4  # of one op: its dtypes, layouts, options and frozen inputs
_MOST_SHAPES = 3  # calls in all, where forms are fewer
MOST_NUMBERS = 2**17  # in a call that is checked whole. The checks make hundreds, most with float64 copies.
_LEAST_ROWS = 2  # with one, a sum over them that the backward forgets would not show
_MOST_MASKED = 4  # times fewer rows than their share may count in a mean, as masked tokens do not
_CUT_AXES = 3  # such as a batch, heads and a sequence


def _form(sample: Sample) -> object:
    """Returns what may send a call down another path of the op, apart from its sizes and its values."""

    def form(value: Any) -> object:
        if isinstance(value, HostCopy):
            long = [
                stride for stride, size in zip(value.strides, value.values.shape, strict=True) if size > 1
            ]
            is_ordered, is_dense = long == sorted(long, reverse=True), value.values.stride() == value.strides
            return value.values.dtype, value.requires_grad, value.is_expanded, is_ordered, is_dense
        return value if isinstance(value, bool | str | None) else type(value)

    return tuple(map(form, sample.arguments)), bool(sample.settings.autocast)


def _representatives(samples: list[Sample]) -> list[Sample]:
    """Returns a call of each form, and then of other shapes. Weights start as ones or zeros, so late ones."""
    by_signature = {sample.signature: sample for sample in samples}
    by_size = sorted(by_signature.values(), key=lambda sample: sample.size)
    forms = list({_form(sample): sample for sample in reversed(by_size)}.values())[:_MOST_FORMS]

    def widths(sample: Sample) -> object:
        return tuple(kept.shape[1:] for kept in sample.tensors)

    others = {widths(sample): sample for sample in reversed(by_size)}
    for sample in forms:
        others.pop(widths(sample), None)
    return [*forms, *list(others.values())[::-1]][: max(len(forms), _MOST_SHAPES)]


def _for_checks(sample: Sample) -> list[Sample]:
    """Returns the call's stand-ins, which need copies of all the tensors that get a gradient."""
    if not all(isinstance(each, HostCopy) for each in sample.checked):
        return [sample]
    wide = attempt(lambda: _widened(sample)) if sample.rounding.is_narrow else None
    return [attempt(functools.partial(_shrunk, call)) or call for call in wide or [sample]]


def _is_sound(sample: Sample) -> bool:
    """Whether the call has returned, and has no NaN. An infinity may be a mask."""
    return bool(sample.outputs) and not any(
        not is_finite(each) and each.isnan().any() for each in sample.values
    )


def choose(samples: list[Sample]) -> list[Sample]:
    """Returns the calls for the checks: a few without NaN, and if possible with a backward."""
    sound = list(filter(_is_sound, samples))
    preferred = [sample for sample in sound if sample.passes] or sound
    return [choice for sample in _representatives(preferred) for choice in _for_checks(sample)]


class Response(NamedTuple):
    outputs: list[Tensor]  # those that the model uses
    cotangents: list[Tensor]
    gradients: list[Tensor]


def _respond(sample: Sample, like: Response | None = None) -> Response:
    """Makes the call with dense cotangents: random ones, or as much as fits of those of `like`."""
    inputs, results = call_alone(sample)
    outputs = [output for output in results if output.requires_grad]
    if like:
        cotangents = [_corner(u, y).to(y.dtype) for u, y in zip(like.cotangents, outputs, strict=True)]
    else:
        cotangents = signed_like(outputs, 0)
    values = [output.detach().clone() for output in outputs]
    copies = [u.clone(memory_format=torch.contiguous_format) for u in cotangents]
    return Response(values, cotangents, pull_back(outputs, inputs, copies))


def _corner(whole: Tensor, like: Tensor) -> Tensor:
    """Returns the first rows of `whole`, as many along each axis as `like` has."""
    return whole[tuple(slice(size) for size in like.shape)]


def _widened(sample: Sample) -> list[Sample]:
    """Returns the call in float32, and beside it the narrow call unless that has the same gradient.

    In 16 bits an error of 2% is little more than rounding, so no proof is to be had there.
    """

    def widen(kept: HostCopy) -> HostCopy:
        is_narrow = kept.values.dtype in SIXTEEN_BITS
        return replace(kept, values=kept.values.float()) if is_narrow else kept

    wide = replace(sample.changed(widen), settings=replace(sample.settings, autocast={}))
    own = _respond(sample)
    theirs = _respond(wide, own)
    if relative_difference(own.outputs, theirs.outputs) > BEYOND_ROUNDING:
        return [sample]
    gap = relative_difference(own.gradients, theirs.gradients)
    note = f"It was checked in float32, where the gradient is within {percent(gap)} of the model's own."
    wide = replace(wide, notes=(note,))
    return [wide] if gap <= sample.rounding.eps * 1.5 else [wide, sample]


def _shrunk(sample: Sample) -> Sample:
    """Returns the call on its first rows alone, if it is large and treats each row by itself."""
    if sample.size <= MOST_NUMBERS:
        return sample
    small, whole = sample, _respond(sample)
    for axis in range(_CUT_AXES):
        lead: HostCopy = max(small.checked, key=lambda kept: (len(kept.shape), kept is small.checked[0]))
        if axis >= len(lead.shape) - 1:
            break
        length = lead.shape[axis]
        size = sum(math.prod(kept.shape) for kept in small.tensors) + sum(y.numel() for y in whole.outputs)
        rows = max(_LEAST_ROWS, length * MOST_NUMBERS // size)
        cut = _cut(small, lead, axis, rows) if 2 * rows <= length else None
        if cut and (part := _agrees(cut, whole, rows / length)):
            small, whole = cut, part
    if small is sample:
        return sample
    note = f"The model's call has {sample.describe()}. Its first rows alone give the same numbers."
    return replace(small, notes=(*sample.notes, note))


def _cut(sample: Sample, lead: HostCopy, axis: int, rows: int) -> Sample | None:
    """Returns the call with that axis cut in each tensor that has it, unless a number may refer to it."""
    length = lead.shape[axis]

    def axis_in(kept: HostCopy) -> int | None:
        if len(kept.shape) == len(lead.shape):
            return axis if kept.shape[axis] == length else None
        # A weight has the last axis, however long the others are.
        others = kept.shape[:-1] if is_inexact(kept.values) else kept.shape
        return others.index(length) if length in others else None

    def cut(kept: HostCopy) -> HostCopy:
        if (at := axis_in(kept)) is None:
            return kept
        values = kept.values.narrow(at, 0, min(rows, kept.values.shape[at])).clone()
        shape = *kept.shape[:at], rows, *kept.shape[at + 1 :]
        return replace(kept, values=values, shape=shape, strides=_strides(kept, values))

    has_offsets = any(not is_inexact(kept.values) and axis_in(kept) is None for kept in sample.tensors)
    has_indices = any(
        kept.values.dtype != torch.bool and not is_inexact(kept.values) and len(kept.shape) >= len(lead.shape)
        for kept in sample.tensors
    )
    is_named = any(type(value) is int and value == length for value in sample.arguments)
    return None if has_offsets or has_indices or is_named else sample.changed(cut)


def _strides(kept: HostCopy, values: Tensor) -> tuple[int, ...]:
    """Returns strides in the same order as before, and with gaps where there were gaps."""
    order = sorted(range(values.dim()), key=lambda axis: (kept.strides[axis], -axis))
    strides, old_span, new_span = [0] * values.dim(), 1, 1
    for axis in order:
        strides[axis] = new_span + max(0, kept.strides[axis] - old_span)
        old_span, new_span = kept.strides[axis] * kept.values.shape[axis], strides[axis] * values.shape[axis]
    return tuple(strides)


def _agrees(cut: Sample, whole: Response, share: float) -> Response | None:
    """Returns the cut call's response if its rows are those of the whole, up to the factor of a mean."""
    if (part := attempt(lambda: _respond(cut, whole))) is None:  # its shapes no longer fit together
        return None
    limit = LIMIT_MARGIN * cut.rounding.allowance
    pairs = zip([*part.outputs, *part.gradients], [*whole.outputs, *whole.gradients], strict=True)
    rows = [(mine, _corner(theirs, mine)) for mine, theirs in pairs if mine.shape != theirs.shape]
    is_mean = all(output.dim() == 0 for output in part.outputs)

    def is_alike(mine: Tensor, theirs: Tensor) -> bool:
        factor = float(theirs.norm() / mine.norm()) if is_mean and bool(mine.any()) else 1.0
        is_plausible = share / _MOST_MASKED < factor <= 1 + limit
        return is_plausible and difference_between(mine * factor, theirs).relative <= limit

    return part if rows and all(is_alike(*pair) for pair in rows) else None
