"""Works out a fix for a harmless finding, runs it on fresh seeds, and plants errors for it to catch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.facts import HeldTo, Survey, WiderForward
from gradcheck_cli.checks.stock.advice import (
    PINS,
    Remedy,
    fix_from,
    no_setting_helps,
    printed_call,
    stock_cannot_pass,
)
from gradcheck_cli.checks.stock.data import (
    HEADROOM,
    Margins,
    Masking,
    MeasureMargins,
    RepeatsUnder,
    RunPrintedCall,
    TakesUndefined,
    TrialMethod,
)
from gradcheck_cli.checks.stock.settings import (
    AMPLE_DETECTION,
    GOOD_DETECTION,
    Proposal,
    best_proposal,
    detection,
    propose,
)
from gradcheck_cli.checks.stock.trials import run_trials
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Finding, Fix, Trial
from gradcheck_cli.results.phrases import round_up
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64, Format, coarsest, format_of, widest_dtype
from gradcheck_cli.rounding.tolerances import MANY, NEARLY_ALL, allowed_error

_LUCK = 0.01  # the chance that a test which is no better passes on every fresh seed
_FEWEST_SEEDS = 3
_CALIBRATION_SEEDS = 3
_MOST_TARGETS = 3  # checks and choices of parameters that one fix is run on
_UNPINNED = (
    "seeding torch, numpy and random does not make the op repeat itself: it has a generator of its own, "
    "which you must seed too"
)
_RTOLS = (1e-3, 1e-2, 5e-2)
# The likeliest first: if it is good enough, no other is measured.
_STEPS: dict[Format, tuple[float, ...]] = {
    FLOAT64: (1e-6, 1e-5, 1e-7, 1e-4, 1e-8, 1e-3, 1e-2, 1e-9),
    FLOAT32: (1e-3, 1e-2, 3e-3, 3e-2, 3e-4, 1e-4, 0.1, 1e-5),
}
# Powers of two, which are added exactly. The longest suit an op that is linear in each input.
_STEPS_FOR_16_BITS = (0.125, 0.25, 0.0625, 0.03125, 0.5, 0.0078125, 2.0, 16.0)


@dataclass(frozen=True)
class _Candidate:
    dtype: str
    steps: tuple[float, ...]
    clearance: float = 0.0


def seeds_called_for(trials: Sequence[Trial]) -> int:
    """Returns how many fresh seeds tell a fix from luck, given the rarest failure among these trials."""
    outcomes: dict[object, list[bool]] = {}
    for trial in trials:
        test = trial.check, repr(trial.params), Setting.of(trial)
        outcomes.setdefault(test, []).append(trial.outcome in ("mismatch", "not-reentrant"))
    # Laplace's estimate, so that one failure in one trial is not taken for a certainty.
    rates = [(sum(failed) + 1) / (len(failed) + 2) for failed in outcomes.values() if any(failed)]
    return max([_FEWEST_SEEDS, *(math.ceil(math.log(_LUCK) / math.log(1 - rate)) for rate in rates)])


class _Fixer:
    def __init__(self, findings: Sequence[Finding], examined: Sequence[Examination]) -> None:
        self.workers, self.plan, self.fast = (
            examined[0].workers,
            examined[0].plan,
            examined[0].engine == "fast",
        )
        self.findings = findings
        first = findings[0]
        same_dtype = [
            e
            for e in examined
            if e.point.dtype == first.dtype
            and e.facts(WiderForward)
            and e.trials
            and not e.point.by_reference
        ]
        same_dtype.sort(
            key=lambda e: (e.point.params != first.params, e.point.check != first.check, not e.findings)
        )
        self.targets = same_dtype[:_MOST_TARGETS]
        wider_forward = [target.fact(WiderForward) for target in self.targets]
        self.runs_wider = all(w.runs_wider for w in wider_forward)
        # Narrow arithmetic that a wider dtype may leave in place, such as a cast or a half-precision output.
        found = [w.arithmetic.format for w in wider_forward if w.arithmetic.how != "tf32"]
        self.hidden = coarsest(FLOAT64, *(f for f in found if f != format_of(self.targets[0].point.dtype)))
        self.all_zero = all(target.resolution is None for target in self.targets)
        self.tf32 = any(w.arithmetic.how == "tf32" for w in wider_forward)
        self.random = any(target.is_random for target in self.targets)
        self.pin: str | None = None
        self.repeats_exactly = all(target.repeats_exactly for target in self.targets)
        self.cost = max(
            (t.fact(Survey).cost for t in self.targets), key=lambda cost: cost.inputs + cost.outputs
        )
        fitted = [m.point.masked for t in self.targets for m in t.facts(Masking) if m.unstored]
        self.masked = all(fitted) if fitted else self.targets[0].point.masked
        self.fresh_seeds = seeds_called_for([trial for target in self.targets for trial in target.trials])
        self.seeds = itertools.count(self.plan.seed + self.plan.repeats)

    def rounding(self, dtype: str) -> Format:
        return coarsest(format_of(dtype), self.hidden)

    def is_sighted(self, proposal: Proposal) -> bool:
        """Whether it catches a planted error, or for a zero gradient, is as strict as torch."""
        return proposal.setting.atol <= Setting().atol if self.all_zero else math.isfinite(proposal.detects)

    def candidates(self) -> Iterator[_Candidate]:
        own = self.targets[0].point.dtype
        dtype = widest_dtype(own) if self.runs_wider else own
        steps = _STEPS.get(self.rounding(dtype), _STEPS_FOR_16_BITS)
        # Inputs far from 1 in size need steps of their own size.
        sizes = sorted(
            size for size in self.targets[0].fact(Survey).sizes if size and not 1 / MANY < size < MANY
        )
        scaled = [round_up(step * size) for size in (*sizes[:1], *sizes[-1:]) for step in steps[:2]]
        steps = tuple(dict.fromkeys((*steps, *scaled)))
        # The narrowing may belong to the narrow dtype alone, as autocast's does.
        yield _Candidate(dtype, steps if dtype == own else tuple(dict.fromkeys((Setting().eps, *steps))))
        if self.cost.stepped < self.cost.inputs:
            return  # only stepping every input shows which lie near a kink
        # Fresh seeds can meet kinks that the trials never did, so this is tried whatever the cause.
        for eps in steps[:1] if self.rounding(dtype) == FLOAT64 else steps[1::-1]:
            yield _Candidate(
                dtype, (eps,), clearance=HEADROOM * eps if self.rounding(dtype) == FLOAT64 else 2 * eps
            )

    def points(self, candidate: _Candidate, seed: int) -> list[Point]:
        return [
            replace(t.point, dtype=candidate.dtype, seed=seed, clearance=candidate.clearance)
            .wrapped(pinned=self.random, conventions=())
            .with_masked(self.masked)
            for t in self.targets
        ]

    def margins(
        self, steps: Sequence[float], rtols: Sequence[float], point: Point, *, sketch: bool = False
    ) -> Margins | None:
        tolerance = allowed_error(self.rounding(point.dtype), self.plan.max_error)
        reply = self.workers.ask(
            MeasureMargins(point, tuple(steps), tuple(rtols), tolerance, self.repeats_exactly, sketch)
        )
        return None if isinstance(reply, Failure) else reply

    def calibrate(self, candidate: _Candidate) -> tuple[Proposal, list[Margins]] | None:
        failing = [finding.seed for finding in self.findings if finding.seed is not None]
        seeds = list(dict.fromkeys([*failing, *self.plan.seeds]))[:_CALIBRATION_SEEDS]
        points = [point for seed in seeds for point in self.points(candidate, seed)]
        best, measured = None, []
        # Long steps come last and apart, since they may leave the op's domain.
        rest = candidate.steps[1:]
        for steps in filter(
            None, (candidate.steps[:1], [s for s in rest if s < 1], [s for s in rest if s >= 1])
        ):
            replies = self.workers.map(partial(self.margins, steps, _RTOLS, sketch=True), points)
            if None in replies:
                break
            measured += [reply for reply in replies if reply]
            best = best_proposal(
                measured, self.rounding(candidate.dtype), repeats_exactly=self.repeats_exactly
            )
            if best.detects <= AMPLE_DETECTION or (self.all_zero and self.is_sighted(best)):
                break
        return (best, measured) if best and self.is_sighted(best) else None

    @cached_property
    def skips_undefined(self) -> bool:
        return any(
            t.point.sparse and self.workers.ask(TakesUndefined(t.point)) is False for t in self.targets
        )

    def remedy(self, candidate: _Candidate, proposal: Proposal) -> Remedy:
        return Remedy(
            tuple(dict.fromkeys(target.point.check for target in self.targets)),
            candidate.dtype,
            proposal,
            candidate.clearance,
            self.pin,
            self.tf32,
            self.cost,
            self.masked,
            self.masked != self.targets[0].point.masked,
            proposal.setting in self.plan.settings,
            self.skips_undefined,
        )

    def try_out(self, remedy: Remedy, first_seed: int, point: Point) -> tuple[bool, Margins | None]:
        """Whether the remedy's own code passes here, and by how much.

        Where that code only sets tolerances, the engine gives stock's outcome on the later seeds.
        """
        setting, is_whole = remedy.proposal.setting, self.cost.method == "whole"
        if not self.fast or (is_whole and (remedy.pin or point.seed == first_seed)):
            code = printed_call(replace(remedy, checks=(point.check,)))
            passed = self.workers.ask(RunPrintedCall(point, code)) is True
        else:
            method = TrialMethod(True, self.repeats_exactly, stock_fits=self.cost.stock_fits)
            (trial,) = run_trials(self.workers, point, [setting], method).trials
            # A trial that is too large has a detail if a sample of its inputs was stepped, and passed.
            passed = trial.outcome == "pass" or (trial.outcome == "too-large" and trial.detail is not None)
        return passed, self.margins([setting.eps], [setting.rtol], point)

    def pin_that_works(self) -> str | None:
        """Returns the shortest code under which the op repeats itself."""
        point = self.targets[0].point
        return next((pin for pin in PINS if self.workers.ask(RepeatsUnder(point, pin)) is True), None)

    def verify(self, candidate: _Candidate, proposal: Proposal, measured: list[Margins]) -> Proposal | None:
        """Runs the proposal on fresh seeds, then a wider one if it had no room. Returns the last run."""
        rounding, setting, ran = self.rounding(candidate.dtype), proposal.setting, None
        for _ in range(2):
            by_seed = [
                self.points(candidate, seed) for seed in itertools.islice(self.seeds, self.fresh_seeds)
            ]
            points = [point for points in by_seed for point in points]
            remedy = self.remedy(candidate, Proposal(setting, math.inf))
            outcomes = self.workers.map(partial(self.try_out, remedy, points[0].seed), points)
            failed = {point.seed for point, (passed, _) in zip(points, outcomes, strict=True) if not passed}
            measured += [margins for _, margins in outcomes if margins]
            result = Proposal(setting, detection(measured, setting), len(by_seed) - len(failed), len(by_seed))
            # The first seed is the one on which the printed code always runs.
            holds = result.passed >= NEARLY_ALL * result.tried and points[0].seed not in failed
            ran = result if self.is_sighted(result) and holds else ran
            wider = propose(
                measured,
                setting.eps,
                setting.rtol,
                rounding,
                repeats_exactly=self.repeats_exactly,
                least=setting,
            )
            tight = (
                wider.setting.atol > HEADROOM / 2 * setting.atol
                or wider.setting.nondet_tol > HEADROOM / 2 * setting.nondet_tol
            )
            if not (failed or tight) or wider.setting == setting or not self.is_sighted(wider):
                break
            setting = wider.setting
        return ran

    def only_masked(self) -> tuple[Proposal, _Candidate] | None:
        """Returns the user's own setting, if `masked` is all that is amiss with it."""
        if any(found.cause != "sparse" for found in self.findings):
            return None
        own, setting = _Candidate(self.targets[0].point.dtype, ()), self.plan.settings[0]
        proposal = self.verify(own, Proposal(setting, math.inf), [])
        return (proposal, own) if proposal and proposal.passed == proposal.tried else None

    def search(self) -> tuple[Proposal, _Candidate] | None:
        best: tuple[Proposal, _Candidate] | None = None
        for candidate in self.candidates():
            # Moving the inputs is more trouble than a setting, so it has to catch clearly more.
            flawless = best is not None and best[0].passed == best[0].tried
            bar = best[0].detects / 2 if best and flawless else math.inf
            calibrated = self.calibrate(candidate)
            proposal = (
                self.verify(candidate, *calibrated) if calibrated and calibrated[0].detects <= bar else None
            )
            if proposal and proposal.detects <= bar and (not best or proposal.passed >= best[0].passed):
                best = proposal, candidate
            if (
                best
                and best[0].passed == best[0].tried
                and (best[0].detects <= GOOD_DETECTION or self.all_zero)
            ):
                break
        return best

    def fix(self) -> Fix:
        first = self.findings[0]
        if self.random:
            self.pin = self.pin_that_works()
            if self.pin is None:
                return stock_cannot_pass(first, _UNPINNED)
        if (best := self.only_masked() or self.search()) is None:
            return no_setting_helps(first)
        proposal, candidate = best
        return fix_from(first, self.remedy(candidate, proposal))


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
    if reason := next(filter(None, (_obstacle(e) for e in examined if e.point.dtype == first.dtype)), None):
        return stock_cannot_pass(first, reason)
    return _Fixer(findings, examined).fix()
