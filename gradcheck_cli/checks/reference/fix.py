"""Works out assert_close's tolerances for each tensor, and runs them on fresh seeds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.facts import Confirmed, Survey
from gradcheck_cli.checks.reference.assertions import assertion, tightest_tolerance
from gradcheck_cli.checks.reference.data import Need, Needs, TryTolerances
from gradcheck_cli.isolation.messages import Failure
from gradcheck_cli.results.model import Fix, Tolerance

_CALIBRATION_SEEDS, _FRESH_SEEDS, _ROUNDS = 3, 5, 3
_MOST_TARGETS = 3  # choices of parameters that one fix is run on


def _by_tensor(replies: Sequence[Needs]) -> dict[str, list[Need]]:
    found: dict[str, list[Need]] = {}
    for need in (need for reply in replies for need in reply.tensors):
        found.setdefault(need.name, []).append(need)
    return found


def _tolerances_for(targets: Sequence[Examination]) -> Fix | None:
    plan, workers = targets[0].plan, targets[0].workers
    fresh = itertools.count(plan.seed + plan.repeats)

    def run(seeds: Sequence[int], tolerances: Sequence[Tolerance]) -> list[Needs]:
        pairs = {each.tensor: (each.rtol, each.atol) for each in tolerances}
        replies = workers.map(
            workers.ask, [TryTolerances(t.at(seed), pairs) for seed in seeds for t in targets]
        )
        needs = [reply for reply in replies if not isinstance(reply, Failure)]
        return needs if len(needs) == len(replies) else []

    if not (measured := run(list(itertools.islice(fresh, _CALIBRATION_SEEDS)), ())):
        return None
    for _ in range(_ROUNDS):
        tolerances = list(map(tightest_tolerance, _by_tensor(measured).values()))
        if not (tried := run(list(itertools.islice(fresh, _FRESH_SEEDS)), tolerances)):
            return None
        measured += tried
        failed = {
            at // len(targets) for at, reply in enumerate(tried) if not all(n.passed for n in reply.tensors)
        }
        if not failed:
            break
    caught = {
        name: [need.detects for need in needs if need.passed and need.largest]
        for name, needs in _by_tensor(tried).items()
    }
    tolerances = [
        replace(
            t, detects=max(filter(None, caught[t.tensor]), default=None) if all(caught[t.tensor]) else None
        )
        for t in tolerances
    ]
    blind = [t.tensor for t in tolerances if t.detects is None and caught[t.tensor]]
    dtype = tried[0].dtype
    advice = f"For a test in {targets[0].point.dtype} on inputs like these, use the tolerances below."
    if blind:
        advice += f" No tolerance tells a gross error in the {' or the '.join(blind)} from rounding."
    if failed:
        advice += " None passed on every seed, so expect a rare failure."
    call = [
        "from torch.testing import assert_close",
        f"# _ref: the reference on the same inputs in {dtype}; cotangents from randn",
        *(assertion(each, _by_tensor(tried)[each.tensor][0]) for each in tolerances),
    ]
    detects = None if blind else max(filter(None, (t.detects for t in tolerances)), default=None)
    return Fix(advice, None, _FRESH_SEEDS - len(failed), _FRESH_SEEDS, detects, "\n".join(call), tolerances)


def recommend_tolerances(examined: Sequence[Examination]) -> Fix | None:
    """Returns them for the first dtype, and for its largest choices of parameters."""
    agreed = [e for e in examined if e.point.by_reference and e.scope.thorough and e.facts(Confirmed)]
    alike = [exam for exam in agreed if exam.point.dtype == agreed[0].point.dtype]
    alike.sort(key=lambda exam: -exam.fact(Survey).cost.inputs)
    return _tolerances_for(alike[:_MOST_TARGETS]) if alike else None
