"""Chooses which of an op's recorded calls go to the checks, which take too long to have them all."""

from __future__ import annotations

import functools
from typing import Any

from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.scan.live.samples import Sample, SampledOp
from gradcheck_cli.scan.live.stand_ins import shrunk, widened
from gradcheck_cli.scan.live.values import Kept, is_finite

_MOST_FORMS = 4  # of one op: its dtypes, layouts, options and frozen inputs
_MOST_SHAPES = 3  # calls in all, where forms are fewer


def _form(sample: Sample) -> object:
    """Returns what may send a call down another path of the op, apart from its sizes and its values."""

    def form(value: Any) -> object:
        if isinstance(value, Kept):
            long = [
                stride for stride, size in zip(value.strides, value.values.shape, strict=True) if size > 1
            ]
            is_ordered, is_dense = long == sorted(long, reverse=True), value.values.stride() == value.strides
            return value.values.dtype, value.requires_grad, value.is_expanded, is_ordered, is_dense
        return value if isinstance(value, bool | str | None) else type(value)

    return tuple(map(form, sample.arguments)), bool(sample.ambient.autocast)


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
    """Returns the stand-in for a call, and beside it the narrow call if that has another gradient."""
    wide = attempt(lambda: widened(sample))
    calls = [sample] if wide is None else [wide[0]] if wide[1] else [wide[0], sample]
    return [attempt(functools.partial(shrunk, call)) or call for call in calls]


def choose(op: SampledOp) -> list[Sample]:
    """Returns the calls for the checks: a few without NaN, and if possible with a backward."""

    def is_sound(sample: Sample) -> bool:
        kept = (*sample.tensors, *filter(None, sample.outputs))
        return bool(sample.outputs) and not any(
            not is_finite(each.values) and bool(each.values.isnan().any()) for each in kept
        )

    sound = list(filter(is_sound, op.samples))
    samples = [sample for sample in sound if sample.passes] or sound
    return [choice for sample in _representatives(samples) for choice in _for_checks(sample)]
