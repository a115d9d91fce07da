"""Works out assert_close's tolerances for each tensor, and runs them on fresh seeds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.calibration import CALIBRATION_SEEDS, MOST_TARGETS, FreshSeeds, Tryout
from gradcheck_cli.checks.facts import Confirmed, Survey
from gradcheck_cli.checks.reference.assertions import assertion, tightest_tolerance
from gradcheck_cli.checks.reference.data import Need, Needs, TryTolerances
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.model import Fix, Tolerance

_FRESH_SEEDS = 5
_Tryout = Tryout[list[Tolerance], Needs]


def _by_tensor(replies: Sequence[Needs]) -> dict[str, list[Need]]:
    found: dict[str, list[Need]] = {}
    for need in (need for reply in replies for need in reply.tensors):
        found.setdefault(need.name, []).append(need)
    return found


def _calibrate(targets: Sequence[Examination]) -> _Tryout:
    """Returns the last tryout of tolerances that cover all the errors seen before it."""
    workers, points = targets[0].workers, [target.point for target in targets]
    measured: list[Needs] = []

    def attempt(tolerances: list[Tolerance], first_seed: int, point: Point) -> tuple[bool, Needs | None]:
        reply = workers.ask(
            TryTolerances(point, {each.tensor: (each.rtol, each.atol) for each in tolerances})
        )
        return (False, None) if isinstance(reply, Failure) else (all(n.passed for n in reply.tensors), reply)

    def fit(tryout: _Tryout) -> list[Tolerance]:
        measured.extend(tryout.measured)
        return list(map(tightest_tolerance, _by_tensor(measured).values()))

    fresh = FreshSeeds(targets[0], _FRESH_SEEDS)
    first: _Tryout = fresh.run(points, [], attempt, CALIBRATION_SEEDS)
    if not first.is_complete:
        return first
    *_, last = fresh.rounds(
        points, fit(first), attempt, lambda t: fit(t) if t.failed and t.is_complete else None
    )
    return last


def _fix_from(tryout: _Tryout, dtype: str) -> Fix:
    needs, tolerances, blind = _by_tensor(tryout.measured), [], []
    for each in tryout.tolerances:
        caught = [need.detects for need in needs[each.tensor] if need.passed and need.largest]
        tolerances.append(
            replace(each, detects=max(filter(None, caught), default=None) if all(caught) else None)
        )
        if not all(caught):
            blind.append(each.tensor)
    advice = f"For a test in {dtype} on inputs like these, use the tolerances below."
    if blind:
        advice += f" No tolerance tells a large error in the {' or the '.join(blind)} from rounding."
    if tryout.failed:
        advice += " None passed on every seed, so expect a rare failure."
    call = [
        "from torch.testing import assert_close",
        f"# _ref: the reference on the same inputs in {tryout.measured[0].dtype}; grad_outputs from randn",
        *(assertion(each, needs[each.tensor][0]) for each in tolerances),
    ]
    detects = None if blind else max(filter(None, (t.detects for t in tolerances)), default=None)
    return Fix(advice, None, tryout.passed, len(tryout.seeds), detects, "\n".join(call), tolerances)


def recommend_tolerances(examined: Sequence[Examination]) -> Fix | None:
    """Returns them for the first dtype, and for its largest choices of parameters."""
    agreed = [e for e in examined if e.point.by_reference and e.scope.thorough and e.facts(Confirmed)]
    alike = [exam for exam in agreed if exam.point.dtype == agreed[0].point.dtype]
    alike.sort(key=lambda exam: -exam.fact(Survey).cost.inputs)
    tryout = _calibrate(alike[:MOST_TARGETS]) if alike else None
    return _fix_from(tryout, alike[0].point.dtype) if tryout and tryout.is_complete else None
