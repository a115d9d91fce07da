"""Whether a result follows the poison, rather than the op's own races, state or random numbers."""

from __future__ import annotations

import bisect
import math
from dataclasses import replace

from gradcheck_cli.checks.memory.data import MemoryReport, Setup
from gradcheck_cli.checks.memory.judge import POISONS, Incident
from gradcheck_cli.checks.memory.probes.runner import GuardedCall, GuardedRunner, NamedResult
from gradcheck_cli.numerics.closeness import NUMBERS_AT_ONCE, difference_between
from gradcheck_cli.ops.tensors import gap, real_size

# Poisoned or not, in Thue-Morse order, with which no period or drift in the op's state lines up. A race ranks
# all eight poisoned calls above all eight others once in 12,870 tries, and must then clear the margin too.
_CALLS = 16
_SCHEDULE = [index.bit_count() % 2 == 1 for index in range(_CALLS)]
_MARGIN = 16


def _change(before: NamedResult, after: NamedResult) -> float:
    if before.values.shape != after.values.shape:
        return 0.0
    if before.constant and bool((before.values != after.values).all()):
        return 0.0  # a constant that nothing wrote is a workspace for the backward
    return difference_between(before.values, after.values).size


def changes(baseline: GuardedCall, call: GuardedCall) -> list[float]:
    """Returns the largest change in each result. One that an exception withheld counts as unchanged."""
    found = list(map(_change, baseline.results, call.results))
    return found + [0.0] * (len(baseline.results) - len(found))


def _count_changed(before: NamedResult, after: NamedResult, floor: float) -> int:
    pieces = (each.values.reshape(-1).split(NUMBERS_AT_ONCE) for each in (before, after))
    return sum(int((apart > floor).sum()) for apart in map(gap, *pieces))


def find_dependence(runner: GuardedRunner, poisoned: Setup) -> MemoryReport | None:
    """Returns a report if some result changes in every call with the poison, and far more than without."""
    runner.pin()
    clean = replace(poisoned, poison="zero")
    baseline = runner.call(clean)
    noise, least = [0.0] * len(baseline.results), [math.inf] * len(baseline.results)
    for with_poison in _SCHEDULE:
        if with_poison:
            least = list(map(min, least, changes(baseline, runner.call(poisoned))))
        else:
            noise = list(map(max, noise, changes(baseline, runner.call(clean))))
        index = next((at for at, change in enumerate(least) if change > _MARGIN * noise[at]), None)
        if index is None:
            return None
    assert index is not None
    result, floor = baseline.results[index], _MARGIN * noise[index]
    traced = runner.call(poisoned, traced=True)
    changed = _count_changed(result, traced.results[index], floor) if changes(baseline, traced)[index] else 0
    tensors = traced.allocations.entries
    del traced

    def follows(count: int) -> bool:
        return changes(baseline, runner.call(replace(poisoned, poisoned=count)))[index] > floor

    # The fewest poisoned allocations that change the result end with the one at fault.
    position = bisect.bisect_left(range(1, len(tensors) + 1), True, key=follows)
    memory = "the bytes just behind each tensor" if poisoned.target == "slack" else "fresh allocations"
    moved = "turned NaN or infinite" if math.isinf(least[index]) else f"moved by up to {least[index]:.3g}"
    otherwise = f"moved by at most {noise[index]:.3g}" if noise[index] else "never changed"
    proof = (
        f"With {POISONS[poisoned.poison]} in {memory}, {changed} of {real_size(result.values)} elements of "
        f"{result.name} {moved}, in each of {sum(_SCHEDULE)} calls. With zeros there they {otherwise}."
    )
    at_fault = tensors[position] if position < len(tensors) else None
    return Incident(runner.point, poisoned, result.stage).result_follows_poison(result.name, at_fault, proof)
