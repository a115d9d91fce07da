"""Works out a fix for a harmless finding, runs it on fresh seeds, and plants errors for it to catch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.calibration import CALIBRATION_SEEDS, MOST_TARGETS, FreshSeeds, Tryout
from gradcheck_cli.checks.facts import HeldTo, Survey, WiderForward
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.checks.stock.advice import FixedTest
from gradcheck_cli.checks.stock.data import HEADROOM, JudgeTrials, Margin, MeasureMargins, RunPrintedCall
from gradcheck_cli.checks.stock.settings import AMPLE_DETECTION, GOOD_DETECTION, Proposal, best_setting
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Finding, Fix, Trial
from gradcheck_cli.results.phrases import round_up
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64, Format, coarsest, format_of, widest_dtype
from gradcheck_cli.rounding.tolerances import NEARLY_ALL

_LUCK = 0.01  # the chance that a test which is no better passes on every fresh seed
_FEWEST_SEEDS = 3
_FAR_FROM_ONE = 100  # inputs this much larger or smaller need steps of their own size
_UNPINNED = (
    "seeding torch, numpy and random does not make the op repeat itself: it has a generator of its own, "
    "which you must seed too"
)
_OURS = "with gradcheck_cli.assert_gradients, which needs no tolerances"
_RTOLS = (1e-3, 1e-2, 5e-2)
# The likeliest first: if it is good enough, no other is measured.
_STEPS: dict[Format, tuple[float, ...]] = {
    FLOAT64: (1e-6, 1e-5, 1e-7, 1e-4, 1e-8, 1e-3, 1e-2, 1e-9),
    FLOAT32: (1e-3, 1e-2, 3e-3, 3e-2, 3e-4, 1e-4, 0.1, 1e-5),
}
# Powers of two, which are added exactly. The longest suit an op that is linear in each input.
_STEPS_FOR_16_BITS = (0.125, 0.25, 0.0625, 0.03125, 0.5, 0.0078125, 2.0, 16.0)


def seeds_called_for(trials: Sequence[Trial]) -> int:
    """Returns how many fresh seeds tell a fix from luck, given the rarest failure among these trials."""
    outcomes: dict[object, list[bool]] = {}
    for trial in trials:
        test = trial.check, repr(trial.params), Setting.of(trial)
        outcomes.setdefault(test, []).append(trial.outcome in ("mismatch", "not-reentrant"))
    # Laplace's estimate, so that one failure in one trial is not taken for a certainty.
    rates = [(sum(failed) + 1) / (len(failed) + 2) for failed in outcomes.values() if any(failed)]
    return max([_FEWEST_SEEDS, *(math.ceil(math.log(_LUCK) / math.log(1 - rate)) for rate in rates)])


def _targets(first: Finding, examined: Sequence[Examination]) -> list[Examination]:
    """Returns the examinations that a fix must hold for, the finding's own first."""
    alike = [
        exam
        for exam in examined
        if exam.point.dtype == first.dtype
        and exam.facts(WiderForward)
        and exam.trials
        and not exam.point.by_reference
    ]
    alike.sort(key=lambda e: (e.point.params != first.params, e.point.check != first.check, not e.findings))
    return alike[:MOST_TARGETS]


class _Fixer:
    """Searches for settings with which torch's gradcheck passes, and still catches planted errors."""

    def __init__(self, findings: Sequence[Finding], test: FixedTest) -> None:
        self.findings, self.test, self.targets, self.main = findings, test, test.targets, test.main
        self.workers, self.plan = self.main.workers, self.main.plan
        self.all_zero = all(target.resolution is None for target in self.targets)
        self.repeats_exactly = all(target.repeats_exactly for target in self.targets)
        trials = [trial for target in self.targets for trial in target.trials]
        self.fresh = FreshSeeds(self.main, seeds_called_for(trials))

    def search(self) -> Proposal | None:
        if all(found.cause == "sparse" for found in self.findings):  # `masked` may be all that is amiss
            own = self.verify(Proposal(self.main.point.dtype, setting=self.plan.settings[0]), [])
            if own and own.always_passed:
                return own
        best: Proposal | None = None
        for candidate, steps in self.candidates():
            # Moving the inputs is more trouble than a setting, so it has to catch clearly more.
            bar = best.detects / 2 if best and best.always_passed else math.inf
            guess, measured = self.calibrate(candidate, steps)
            is_promising = measured and self.catches_errors(guess) and guess.detects <= bar
            found = self.verify(guess, measured) if is_promising else None
            if found and found.detects <= bar and (not best or found.passed >= best.passed):
                best = found
                if found.always_passed and (found.detects <= GOOD_DETECTION or self.all_zero):
                    break
        return best

    def candidates(self) -> Iterator[tuple[Proposal, Sequence[float]]]:
        """Yields each dtype and clearance to try, with the values of eps to choose from."""
        own = self.main.point.dtype
        dtype = widest_dtype(own) if all(t.fact(WiderForward).runs_wider for t in self.targets) else own
        steps = _STEPS.get(self.rounding(dtype), _STEPS_FOR_16_BITS)
        sizes = sorted(
            s for s in self.main.fact(Survey).sizes if s and not 1 / _FAR_FROM_ONE < s < _FAR_FROM_ONE
        )
        scaled = [round_up(step * size) for size in (*sizes[:1], *sizes[-1:]) for step in steps[:2]]
        # The narrowing may belong to the narrow dtype alone, as autocast's does.
        usual = [] if dtype == own else [Setting().eps]
        yield Proposal(dtype), list(dict.fromkeys((*usual, *steps, *scaled)))
        if self.test.cost.stepped < self.test.cost.inputs:
            return  # only stepping every input shows which lie near a kink
        # Fresh seeds can meet kinks that the trials never did, so this is tried whatever the cause.
        if self.rounding(dtype) == FLOAT64:
            yield Proposal(dtype, clearance=HEADROOM * steps[0]), steps[:1]
        else:
            yield from ((Proposal(dtype, clearance=2 * eps), [eps]) for eps in (steps[1], steps[0]))

    def calibrate(self, best: Proposal, steps: Sequence[float]) -> tuple[Proposal, list[Margin]]:
        """Returns the candidate with its best setting on the seeds that failed, and the margins behind it."""
        failing = [finding.seed for finding in self.findings if finding.seed is not None]
        seeds = list(dict.fromkeys([*failing, *self.plan.seeds]))[:CALIBRATION_SEEDS]
        points = [replace(point, seed=seed) for seed in seeds for point in self.points(best)]
        measured: list[Margin] = []
        # Long steps come last and apart, since they may leave the op's domain.
        first, *rest = steps
        for some in filter(None, ([first], [s for s in rest if s < 1], [s for s in rest if s >= 1])):
            by_point = self.workers.map(partial(self.margins, some, _RTOLS, sketch=True), points)
            if not all(by_point):
                break
            measured += itertools.chain(*by_point)
            best = best_setting(best, measured)
            if best.detects <= AMPLE_DETECTION or (self.all_zero and self.catches_errors(best)):
                break
        return best, measured

    def verify(self, guess: Proposal, measured: list[Margin]) -> Proposal | None:
        """Runs the guess on fresh seeds, and a wider one if it had no room. Returns the last that held."""

        def widen(tryout: Tryout[Proposal, list[Margin]]) -> Proposal | None:
            wider = tryout.tolerances.widened(measured)
            old, new = tryout.tolerances.setting, wider.setting
            is_tight = new.atol > HEADROOM / 2 * old.atol or new.nondet_tol > HEADROOM / 2 * old.nondet_tol
            return (
                wider if (tryout.failed or is_tight) and new != old and self.catches_errors(wider) else None
            )

        held = None
        for tryout in self.fresh.rounds(self.points(guess), guess, self.attempt, widen):
            measured += itertools.chain(*tryout.measured)
            ran = replace(tryout.tolerances.rated(measured), passed=tryout.passed, tried=len(tryout.seeds))
            # The first seed is the one on which the printed code always runs.
            is_reliable = ran.passed >= NEARLY_ALL * ran.tried and tryout.seeds[0] not in tryout.failed
            if is_reliable and self.catches_errors(ran):
                held = ran
        return held

    def attempt(self, proposal: Proposal, first_seed: int, point: Point) -> tuple[bool, list[Margin]]:
        """Whether the code to be printed passes here, and by how much.

        That code itself runs on the first seed, and wherever the engine cannot give gradcheck's outcome.
        """
        setting, cost = proposal.setting, self.test.cost
        must_run = self.main.engine == "stock" or (cost.method == "whole" and point.seed == first_seed)
        judged = None if must_run else self.workers.ask(JudgeTrials(point, (setting,), self.repeats_exactly))
        if isinstance(judged, tuple) and judged[0]:
            passed = judged[0].outcome in ("pass", "too-large")  # the latter has passed on a sample
        else:
            code = self.test.code(proposal, [point.check])
            request = RunPrintedCall(point if point.clearance else point.unbatched(), code)
            passed = (must_run or cost.stock_fits) and self.workers.ask(request) is True
        return passed, self.margins([setting.eps], [setting.rtol], point, sketch=False)

    def rounding(self, dtype: str) -> Format:
        """Returns the op's arithmetic in this dtype, which may leave a cast or a 16-bit output in place."""
        own, seen = format_of(self.main.point.dtype), (t.fact(WiderForward).arithmetic for t in self.targets)
        hidden = [each.format for each in seen if each.how != "tf32" and each.format != own]
        return coarsest(format_of(dtype), *hidden)

    def catches_errors(self, proposal: Proposal) -> bool:
        """Whether it catches a planted error, or for a zero gradient, is as strict as torch."""
        return proposal.setting.atol <= Setting().atol if self.all_zero else math.isfinite(proposal.detects)

    def points(self, proposal: Proposal) -> list[Point]:
        return [
            replace(target.point, dtype=proposal.dtype, clearance=proposal.clearance)
            .wrapped(pinned=self.test.is_random, conventions=())
            .with_masked(self.test.masked)
            for target in self.targets
        ]

    def margins(
        self, steps: Sequence[float], rtols: Sequence[float], point: Point, *, sketch: bool
    ) -> list[Margin]:
        """Returns one for each step and rtol, or none if the op does not survive the steps."""
        rounding, max_error = self.rounding(point.dtype), self.plan.max_error
        request = MeasureMargins(point, steps, rtols, rounding, max_error, self.repeats_exactly, sketch)
        return [] if isinstance(reply := self.workers.ask(request), Failure) else reply


def _obstacle(exam: Examination) -> str | None:
    """Returns why stock gradcheck fails on the bare op whatever its settings, if it does."""
    if exam.point.wrappers.shielded:
        return "the op works in place, and needs fresh copies for each forward and backward"
    if exam.point.wrappers.through_grad:
        return "the op's gradients must be read from .grad"
    stops = any("stop-gradient" in held.point.wrappers.conventions for held in exam.facts(HeldTo))
    return "the op stops a gradient on purpose" if stops else None


def find_fix(findings: Sequence[Finding], examined: Sequence[Examination]) -> Fix | None:
    first = findings[0]
    if first.defect is not False:
        return None
    remedy = advice_for(first).advice
    cannot_pass = f"{remedy} That alone will not make torch's gradcheck pass, since"
    if reason := next(filter(None, (_obstacle(e) for e in examined if e.point.dtype == first.dtype)), None):
        return Fix(f"{cannot_pass} {reason}. Test {_OURS}.")
    test = FixedTest(_targets(first, examined))
    if test.is_random and not test.pin:
        return Fix(f"{cannot_pass} {_UNPINNED}. Test {_OURS}.")
    if proposal := _Fixer(findings, test).search():
        return test.fix(first, proposal)
    in_vain = "No eps and tolerances were found that both pass and still catch a large error."
    return Fix(f"{in_vain} {remedy} Or test {_OURS}.")
