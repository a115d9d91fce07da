"""Judges each watched call: is the slope through it the one that its backward gives?"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gradcheck_cli.rounding.formats import FLOAT32, coarsest
from gradcheck_cli.rounding.tolerances import GROSS_ERROR, breach_limit, steady_limit
from gradcheck_cli.scan.step.agreement import LEAST_ERROR
from gradcheck_cli.scan.step.bench import Bench, Probe
from gradcheck_cli.scan.step.measuring import Balance
from gradcheck_cli.tape.entries import Call, Kind

_LEAST_ERROR_OF_TORCH = 0.01  # its own operators are blamed for nothing finer
_COARSEST_ROUNDING = 0.75  # changes a tensor by this share of its norm, as one bit does
_FINE = 0.01  # a bar below this share of a slope needs no other step


@dataclass(frozen=True)
class Imbalance:
    """A call whose backward is not the derivative of its forward."""

    call: Call
    probe: Probe
    step: float

    @property
    def balance(self) -> Balance:
        return self.probe.readings[self.step].calls[self.call]

    @property
    def severity(self) -> float:
        return abs(self.balance.gap.value) / self.balance.scale


class Balances:
    def __init__(self, bench: Bench, max_error: float) -> None:
        self._bench, self._max_error = bench, max_error
        is_rounded = bench.bits < 32
        rounding = (breach_limit if is_rounded else steady_limit)(bench.rounding, self._max_error)
        self.limit = max(LEAST_ERROR, rounding)

    def weigh(
        self, probes: list[Probe], calls: Collection[Call]
    ) -> tuple[list[Imbalance], dict[Call, float]]:
        """Returns the calls that are wrong, and for those that are right the error that would have shown."""
        bench, wrong, resolutions = self._bench, dict[Call, Imbalance](), dict[Call, float]()
        for probe in probes:
            pending, seen = list(calls), dict[Call, list[float]]()
            for step in bench.steps:
                if not bench.group.any(pending):
                    break
                balances = bench.reading(probe, step).calls
                for call in list(pending):
                    balance = balances[call]
                    if abs(balance.gap.value) > balance.gap.bar + self._limit_for(call) * balance.scale:
                        seen.setdefault(call, []).append(step)
                    elif call not in seen and (
                        resolutions.get(call, 1.0) < 1 or balance.gap.bar <= _FINE * balance.scale
                    ):
                        pending.remove(call)
            for call in calls:
                readings = {step: each.calls[call] for step, each in probe.readings.items()}
                if _is_proven(readings, seen.get(call, [])):
                    wrong.setdefault(call, Imbalance(call, probe, seen[call][0]))
                elif call not in seen:
                    shown = min(self._resolution_of(call, each) for each in readings.values())
                    resolutions[call] = min(resolutions.get(call, shown), shown)
        return list(wrong.values()), {call: each for call, each in resolutions.items() if call not in wrong}

    def _limit_for(self, call: Call) -> float:
        bench = self._bench
        if call.kind is not Kind.CUSTOM:
            return max(self.limit, _LEAST_ERROR_OF_TORCH)
        is_precise = bench.bits == 64 and call.name not in bench.meter.replay.refuse_wide
        return steady_limit(coarsest(bench.rounding, FLOAT32), self._max_error) if is_precise else self.limit

    def _resolution_of(self, call: Call, balance: Balance) -> float:
        """Returns the smallest error in the gradient of any one input that would tip the balance."""
        room = abs(balance.gap.value) + balance.gap.bar + self._limit_for(call) * balance.scale
        return max(
            (room / abs(each.value) for each in balance.claimed if each.value),
            default=0.0 if not room else 1.0,
        )

    def is_stepped(self, call: Call, probe: Probe) -> bool:
        """Whether the forward is flat, or rounds and is passed straight through."""
        balances, flow = [each.calls[call] for each in probe.readings.values()], self._bench.meter.flows[call]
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
