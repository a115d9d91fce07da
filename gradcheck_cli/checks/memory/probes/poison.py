"""Whether a result follows the poison, rather than the op's own races, state or random numbers."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from gradcheck_cli.checks.memory.data import Allocation, Damage, Dependence, Setup
from gradcheck_cli.checks.memory.probes.runner import GuardedCall, GuardedRunner, NamedResult
from gradcheck_cli.ops.tensors import gap

# Poisoned or not, in Thue-Morse order, with which no period or drift in the op's state lines up. A race ranks
# all eight poisoned calls above all eight others once in 12,870 tries, and must then clear the margin too.
_SCHEDULE = [index.bit_count() % 2 == 1 for index in range(16)]
_MARGIN = 16
_CHUNK = 2**20


def _gaps(first: Tensor, second: Tensor) -> Iterator[Tensor]:
    """Yields the tensors' differences a piece at a time, since each takes several float64 copies."""
    if first.shape == second.shape and not first.equal(second):
        yield from map(gap, first.reshape(-1).split(_CHUNK), second.reshape(-1).split(_CHUNK))


def _change(before: NamedResult, after: NamedResult) -> float:
    alike = before.values.shape == after.values.shape
    if before.constant and alike and bool((before.values != after.values).all()):
        return 0.0  # a constant that nothing wrote is a workspace for the backward
    return max((float(piece.max()) for piece in _gaps(before.values, after.values)), default=0.0)


def _changes(baseline: GuardedCall, call: GuardedCall) -> list[float]:
    """Returns the largest change in each result. One that an exception withheld counts as unchanged."""
    changes = [_change(before, after) for before, after in zip(baseline.results, call.results, strict=False)]
    return changes + [0.0] * (len(baseline.results) - len(changes))


def try_poisons(runner: GuardedRunner, clean: Setup, baseline: GuardedCall) -> Damage | Dependence | None:
    """Returns what NaN or finite poison reveals, if anything. `baseline` is a call under `clean`."""
    for poisoned in (replace(clean, poison="nan"), replace(clean, poison="finite")):
        call = runner.call(poisoned)
        if call.allocations.damage:
            return call.allocations.damage
        suspicious = any(_changes(baseline, call))
        del call
        if suspicious and (dependence := _confirm(runner, clean, poisoned)):
            return dependence
    return None


def _confirm(runner: GuardedRunner, clean: Setup, poisoned: Setup) -> Dependence | None:
    runner.pin()
    baseline = runner.call(clean)
    noise = [0.0] * len(baseline.results)
    change = [math.inf] * len(baseline.results)
    following: list[int] = []
    for with_poison in _SCHEDULE:
        seen = _changes(baseline, runner.call(poisoned if with_poison else clean))
        if with_poison:
            change = list(map(min, change, seen))
        else:
            noise = list(map(max, noise, seen))
        following = [index for index, least in enumerate(change) if least > _MARGIN * noise[index]]
        if not following:
            return None

    index = following[0]
    floor = _MARGIN * noise[index]
    result = baseline.results[index]
    traced = runner.call(poisoned, announce=lambda entry: None)
    changed = sum(
        int((piece > floor).reshape(len(piece), -1).any(1).sum())
        for after in traced.results[index : index + 1]
        for piece in _gaps(result.values, after.values)
    )
    entries = traced.allocations.entries
    del traced

    def follows(count: int) -> bool:
        return _changes(baseline, runner.call(replace(poisoned, poisoned=count)))[index] > floor

    # The fewest poisoned allocations that change the result end with the one at fault.
    position = bisect.bisect_left(range(1, len(entries) + 1), True, key=follows)
    tensor: Allocation | None = entries[position] if position < len(entries) else None
    return Dependence(
        poisoned,
        result.name,
        result.in_forward,
        changed,
        result.values.numel(),
        change[index],
        noise[index],
        sum(_SCHEDULE),
        tensor,
    )
