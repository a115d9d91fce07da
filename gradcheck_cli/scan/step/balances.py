"""Judges each watched call: do finite differences through it give the slope that its backward does?"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gradcheck_cli.rounding.formats import FLOAT32, coarsest
from gradcheck_cli.rounding.tolerances import GROSS_ERROR, breach_limit, steady_limit
from gradcheck_cli.scan.step.agreement import LEAST_ERROR
from gradcheck_cli.scan.step.measuring import Balance
from gradcheck_cli.scan.step.preparing import Perturbation, PreparedStep
from gradcheck_cli.tape.entries import Call, Kind

_LEAST_ERROR_OF_TORCH = 0.01  # its own operators are blamed for nothing finer
_COARSEST_ROUNDING = 0.75  # changes a tensor by this share of its norm, as one bit does
_FINE = 0.01  # a bar below this share of a slope needs no other step


@dataclass(frozen=True)
class Imbalance:
    """A call whose backward is not the derivative of its forward."""

    call: Call
    perturbation: Perturbation
    step: float

    @property
    def balance(self) -> Balance:
        return self.perturbation.readings[self.step].calls[self.call]

    @property
    def severity(self) -> float:
        return abs(self.balance.gap.value) / self.balance.scale


class Balances:
    def __init__(self, prepared: PreparedStep, max_error: float) -> None:
        self._prepared, self._max_error = prepared, max_error
        is_rounded = prepared.bits < 32
        rounding = (breach_limit if is_rounded else steady_limit)(prepared.rounding, self._max_error)
        self.limit = max(LEAST_ERROR, rounding)

    def weigh(
        self, perturbations: list[Perturbation], calls: Collection[Call]
    ) -> tuple[list[Imbalance], dict[Call, float]]:
        """Returns the calls that are wrong, and for those that are right the error that would have shown."""
        wrong, resolutions = dict[Call, Imbalance](), dict[Call, float]()
        shown: dict[Call, dict[int, float]] = defaultdict(dict)  # the least error, for each input that moves
        for perturbation in perturbations:
            off = self._steps_off(perturbation, calls, resolutions)
            for call in calls:
                readings = {step: each.calls[call] for step, each in perturbation.readings.items()}
                errors = [error for each in readings.values() for error in self._errors_shown(call, each)]
                for at, error in errors:
                    shown[call][at] = min(shown[call].get(at, math.inf), math.inf if call in off else error)
                if _is_proven(readings, off.get(call, [])):
                    wrong.setdefault(call, Imbalance(call, perturbation, off[call][0]))
                elif call not in off and (errors or perturbation is perturbations[0]):
                    is_exact = not all(each.gap.bar or each.gap.value for each in readings.values())
                    resolutions[call] = max(shown[call].values(), default=0.0 if is_exact else 1.0)
        return list(wrong.values()), {call: each for call, each in resolutions.items() if call not in wrong}

    def _steps_off(
        self, perturbation: Perturbation, calls: Collection[Call], resolutions: Mapping[Call, float]
    ) -> dict[Call, list[float]]:
        """Returns the step sizes at which each call's slopes disagree. It reads only those that it needs."""
        pending, off = list(calls), dict[Call, list[float]]()
        for step in self._prepared.steps:
            if not self._prepared.group.any(pending):
                break
            balances = self._prepared.reading(perturbation, step).calls
            for call in list(pending):
                gap, scale = balances[call].gap, balances[call].scale
                if abs(gap.value) > gap.bar + self._limit_for(call) * scale:
                    off.setdefault(call, []).append(step)
                elif call not in off and (resolutions.get(call, 1.0) < 1 or gap.bar <= _FINE * scale):
                    pending.remove(call)
        return off

    def _limit_for(self, call: Call) -> float:
        prepared = self._prepared
        if call.kind is not Kind.CUSTOM:
            return max(self.limit, _LEAST_ERROR_OF_TORCH)
        is_precise = prepared.bits == 64 and call.name not in prepared.meter.replay.refuse_wide
        return (
            steady_limit(coarsest(prepared.rounding, FLOAT32), self._max_error) if is_precise else self.limit
        )

    def _errors_shown(self, call: Call, balance: Balance) -> list[tuple[int, float]]:
        """Returns, for each input that moves, the least error in its gradient that would tip the balance."""
        room = abs(balance.gap.value) + balance.gap.bar + self._limit_for(call) * balance.scale
        return [(at, room / abs(each.value)) for at, each in enumerate(balance.claimed) if each.value]

    def is_stepped(self, call: Call, perturbation: Perturbation) -> bool:
        """Whether the forward is flat, or rounds and is passed straight through."""
        balances, flow = (
            [each.calls[call] for each in perturbation.readings.values()],
            self._prepared.meter.flows[call],
        )
        first = balances[0]
        if abs(first.through_backward + first.gap.value) <= first.gap.bar <= _FINE * first.scale:
            return True
        has_jumps = any(each.gap.bar > _FINE * each.scale for each in balances)
        return has_jumps and flow.change < _COARSEST_ROUNDING and flow.passes_straight_through


def _is_proven(readings: Mapping[float, Balance], off: list[float]) -> bool:
    """Whether two steps show the gap, and the longest does not belie it.

    A forward that rounds inside is flat for a short step, and follows its backward for a long one.
    """
    if len(off) < 2:
        return False
    first, longest = readings[off[0]], readings[max(readings)]
    is_gross = abs(first.gap.value) > GROSS_ERROR * first.scale
    return not (is_gross and abs(longest.gap.value) < abs(first.gap.value) / 2)
