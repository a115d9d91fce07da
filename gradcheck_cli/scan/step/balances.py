"""Judges each watched call: do finite differences through it give the slope that its backward does?"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from gradcheck_cli.rounding.formats import FLOAT32, coarsest
from gradcheck_cli.rounding.tolerances import GROSS_ERROR, breach_limit, steady_limit
from gradcheck_cli.scan.step.agreement import LEAST_ERROR
from gradcheck_cli.scan.step.measuring import Balance, Flow, StepDirection
from gradcheck_cli.scan.step.preparing import PreparedStep
from gradcheck_cli.tape.entries import Call, Kind

_LEAST_ERROR_OF_TORCH = 0.01  # its own operators are blamed for nothing finer
_COARSEST_ROUNDING = 0.75  # changes a tensor by this share of its norm, as one bit does
_FINE = 0.01  # a bar below this share of a slope needs no other step


@dataclass(frozen=True)
class Imbalance:
    """A call whose backward is not the derivative of its forward."""

    call: Call
    direction: StepDirection
    step: float
    balance: Balance

    @property
    def severity(self) -> float:
        return abs(self.balance.gap.value) / self.balance.scale


def limit_of(prepared: PreparedStep, call: Call | None = None) -> float:
    """Returns the relative error that the slope of a call may have, or that of the whole step."""
    rounding, max_error = prepared.rounding, prepared.scan.settings.max_error
    limit = max(LEAST_ERROR, (breach_limit if prepared.bits < 32 else steady_limit)(rounding, max_error))
    if call and call.kind is not Kind.CUSTOM:
        return max(limit, _LEAST_ERROR_OF_TORCH)
    is_precise = call and prepared.bits == 64 and call.name not in prepared.meter.replay.refuse_wide
    return steady_limit(coarsest(rounding, FLOAT32), max_error) if is_precise else limit


def weigh(
    prepared: PreparedStep, directions: list[StepDirection]
) -> tuple[list[Imbalance], dict[Call, float]]:
    """Returns the watched calls that are wrong, and for those that are right the error that would show."""
    wrong, resolutions = dict[Call, Imbalance](), dict[Call, float]()
    shown: dict[Call, dict[int, float]] = defaultdict(dict)  # the least error, for each input that moves
    for direction in directions:
        off = _steps_off(prepared, direction, resolutions)
        for call in prepared.meter.flows:
            balances = {step: each.calls[call] for step, each in direction.readings.items()}
            errors = [
                error for e in balances.values() for error in _errors_shown(e, limit_of(prepared, call))
            ]
            for at, error in errors:
                shown[call][at] = min(shown[call].get(at, math.inf), math.inf if call in off else error)
            if _is_proven(balances, off.get(call, [])):
                wrong.setdefault(call, Imbalance(call, direction, off[call][0], balances[off[call][0]]))
            elif call not in off and (errors or direction is directions[0]):
                is_exact = not all(each.gap.bar or each.gap.value for each in balances.values())
                resolutions[call] = max(shown[call].values(), default=0.0 if is_exact else 1.0)
    return list(wrong.values()), {call: each for call, each in resolutions.items() if call not in wrong}


def _steps_off(
    prepared: PreparedStep, direction: StepDirection, resolutions: Mapping[Call, float]
) -> dict[Call, list[float]]:
    """Returns the step sizes at which each call's slopes disagree. It reads only those that it needs."""
    pending, off = list(prepared.meter.flows), dict[Call, list[float]]()
    for step in prepared.steps:
        if not prepared.group.any(pending):
            break
        balances = prepared.meter.read(direction, step).calls
        for call in list(pending):
            gap, scale = balances[call].gap, balances[call].scale
            if abs(gap.value) > gap.bar + limit_of(prepared, call) * scale:
                off.setdefault(call, []).append(step)
            elif call not in off and (resolutions.get(call, 1.0) < 1 or gap.bar <= _FINE * scale):
                pending.remove(call)
    return off


def _errors_shown(balance: Balance, limit: float) -> list[tuple[int, float]]:
    """Returns, for each input that moves, the least error in its gradient that would tip the balance."""
    room = abs(balance.gap.value) + balance.gap.bar + limit * balance.scale
    return [(at, room / abs(each.value)) for at, each in enumerate(balance.claimed) if each.value]


def _is_proven(balances: Mapping[float, Balance], off: list[float]) -> bool:
    """Whether two steps show the gap, and the longest does not belie it.

    A forward that rounds inside is flat for a short step, and follows its backward for a long one.
    """
    if len(off) < 2:
        return False
    first, longest = balances[off[0]], balances[max(balances)]
    is_gross = abs(first.gap.value) > GROSS_ERROR * first.scale
    return not (is_gross and abs(longest.gap.value) < abs(first.gap.value) / 2)


def is_stepped(call: Call, flow: Flow, direction: StepDirection) -> bool:
    """Whether the forward is flat, or rounds and is passed straight through."""
    balances = [each.calls[call] for each in direction.readings.values()]
    first = balances[0]
    if abs(first.through_backward + first.gap.value) <= first.gap.bar <= _FINE * first.scale:
        return True
    has_jumps = any(each.gap.bar > _FINE * each.scale for each in balances)
    return has_jumps and flow.change < _COARSEST_ROUNDING and flow.passes_straight_through
