"""Chooses which of an op's recorded calls go to the checks, which take too long to have them all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gradcheck_cli.scan.live.samples import Op, Sample, tried
from gradcheck_cli.scan.live.stand_ins import shrunk, widened
from gradcheck_cli.scan.live.suspicion import LEAST_SUSPICION, suspicion
from gradcheck_cli.scan.live.values import Kept, is_finite
from gradcheck_cli.tolerances import FEW

_MOST_FORMS = 4  # of one op: its dtypes, layouts, options and frozen inputs
_MOST_SHAPES = 3  # calls in all, where forms are fewer
_MOST_SCREENED = 48
_MOST_NUMBERS_SCREENED = 2**25  # for one op on the CPU, beyond its first two calls


@dataclass(frozen=True)
class Choice:
    sample: Sample
    signature: object  # of the model's call that it stands for
    suspect: bool = False  # it only looks worse than another choice, which is tried first


def _form(sample: Sample) -> object:
    """Returns what may send a call down another path of the op, apart from its sizes and its values."""

    def form(value: Any) -> object:
        if isinstance(value, Kept):
            order = sorted(range(len(value.shape)), key=lambda axis: -value.strides[axis])
            long = tuple(axis for axis in order if value.values.shape[axis] > 1)
            is_dense = value.values.stride() == value.strides
            return (
                value.values.dtype,
                value.requires_grad,
                value.is_expanded,
                long == tuple(sorted(long)),
                is_dense,
            )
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


def _to_screen(samples: list[Sample]) -> list[Sample]:
    """Returns each signature's latest call, and then the other calls from the latest, as far as they fit."""
    latest = list({sample.signature: sample for sample in samples}.values())
    ordered = [*latest, *(sample for sample in reversed(samples) if sample not in latest)][:_MOST_SCREENED]
    room, chosen = _MOST_NUMBERS_SCREENED, list[Sample]()
    for sample in ordered:
        room -= sample.size // (1 if sample.device.type == "cpu" else 16)
        chosen += [sample] * (room > 0 or not chosen)
    return chosen


def _for_checks(sample: Sample, *, suspect: bool = False) -> list[Choice]:
    """Returns the stand-in for a call, and beside it the narrow call if that has another gradient."""
    wide = tried(lambda: widened(sample), None)
    calls = [(sample, suspect)] if wide is None else [(wide[0], suspect), *[(sample, False)] * (not wide[1])]
    choices = []
    for call, is_suspect in calls:
        small = tried(lambda call=call: shrunk(call), call)  # type: ignore[misc]
        # A fault that needs the whole size must not be cut away.
        needs_whole = small is not call and _suspicion(call) > FEW**2 * max(
            _suspicion(small), LEAST_SUSPICION
        )
        choices += [Choice(small, sample.signature, is_suspect)] * (not (needs_whole and is_suspect))
        choices += [Choice(call, (sample.signature, "whole"), suspect=True)] * needs_whole
    return choices


def _suspicion(sample: Sample) -> float:
    return tried(lambda: suspicion(sample), 0.0)


def choose(op: Op) -> list[Choice]:
    def is_sound(sample: Sample) -> bool:
        kept = (*sample.tensors, *filter(None, sample.outputs))
        return bool(sample.outputs) and not any(
            not is_finite(each.values) and bool(each.values.isnan().any()) for each in kept
        )

    sound = list(filter(is_sound, op.samples))
    samples = [sample for sample in sound if sample.passes] or sound
    chosen = _representatives(samples)
    choices = [choice for sample in chosen for choice in _for_checks(sample)]
    if len(samples) > len(chosen):
        has_wide = any(choice.sample.rounding != chosen[0].rounding for choice in choices)

        def screen(sample: Sample) -> float:
            wide = tried(lambda: widened(sample.on_device()), None) if has_wide else None
            return _suspicion(wide[0] if wide else sample)

        scores = {sample: screen(sample) for sample in dict.fromkeys([*chosen, *_to_screen(samples)])}
        worst = max(scores, key=lambda sample: scores[sample])
        if scores[worst] > 2 * max(LEAST_SUSPICION, *(scores[sample] for sample in chosen)):
            choices += _for_checks(worst, suspect=True)
    return choices
