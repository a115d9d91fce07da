"""Works out a fix for a harmless finding, runs it on fresh seeds, and plants errors for it to catch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.calibration import CALIBRATION_SEEDS, MOST_TARGETS, FreshSeeds, Tryout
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
from gradcheck_cli.rounding.tolerances import NEARLY_ALL, allowed_error

_LUCK = 0.01  # the chance that a test which is no better passes on every fresh seed
_FEWEST_SEEDS = 3
_FAR_FROM_ONE = 100  # inputs this much larger or smaller need steps of their own size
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
    """A dtype to test in, the values of eps to choose from, and how far to move the inputs off any kink."""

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

    def __init__(self, findings: Sequence[Finding], targets: Sequence[Examination]) -> None:
        self.findings, self.targets, self.main = findings, targets, targets[0]
        self.workers, self.plan = self.main.workers, self.main.plan
        self.arithmetics = [target.fact(WiderForward).arithmetic for target in targets]
        self.all_zero = all(target.resolution is None for target in targets)
        self.is_random = any(target.is_random for target in targets)
        self.repeats_exactly = all(target.repeats_exactly for target in targets)
        self.cost = max((t.fact(Survey).cost for t in targets), key=lambda cost: cost.inputs + cost.outputs)
        fitted = [masking.point.masked for t in targets for masking in t.facts(Masking) if masking.unstored]
        self.masked = all(fitted) if fitted else self.main.point.masked
        self.fresh = FreshSeeds(self.main, seeds_called_for([trial for t in targets for trial in t.trials]))

    def fix(self) -> Fix:
        first = self.findings[0]
        if self.is_random and self.pin is None:
            return stock_cannot_pass(first, _UNPINNED)
        remedy = self.only_masked() or self.search()
        return fix_from(first, remedy) if remedy else no_setting_helps(first)

    def only_masked(self) -> Remedy | None:
        """Returns the user's own setting, if `masked` is all that is amiss with it."""
        if any(found.cause != "sparse" for found in self.findings):
            return None
        own = _Candidate(self.main.point.dtype, ())
        proposal = self.verify(own, self.plan.settings[0], [])
        return self.remedy(own, proposal) if proposal and proposal.always_passed else None

    def search(self) -> Remedy | None:
        best: Remedy | None = None
        for candidate in self.candidates():
            # Moving the inputs is more trouble than a setting, so it has to catch clearly more.
            bar = best.proposal.detects / 2 if best and best.proposal.always_passed else math.inf
            guess, measured = self.calibrate(candidate)
            if not (guess and self.catches_errors(guess) and guess.detects <= bar):
                continue
            found = self.verify(candidate, guess.setting, measured)
            if found and found.detects <= bar and (not best or found.passed >= best.proposal.passed):
                best = self.remedy(candidate, found)
                if found.always_passed and (found.detects <= GOOD_DETECTION or self.all_zero):
                    break
        return best

    def candidates(self) -> Iterator[_Candidate]:
        own = self.main.point.dtype
        dtype = widest_dtype(own) if all(t.fact(WiderForward).runs_wider for t in self.targets) else own
        steps = _STEPS.get(self.rounding(dtype), _STEPS_FOR_16_BITS)
        sizes = sorted(
            s for s in self.main.fact(Survey).sizes if s and not 1 / _FAR_FROM_ONE < s < _FAR_FROM_ONE
        )
        scaled = [round_up(step * size) for size in (*sizes[:1], *sizes[-1:]) for step in steps[:2]]
        # The narrowing may belong to the narrow dtype alone, as autocast's does.
        usual = [] if dtype == own else [Setting().eps]
        yield _Candidate(dtype, tuple(dict.fromkeys((*usual, *steps, *scaled))))
        if self.cost.stepped < self.cost.inputs:
            return  # only stepping every input shows which lie near a kink
        # Fresh seeds can meet kinks that the trials never did, so this is tried whatever the cause.
        if self.rounding(dtype) == FLOAT64:
            yield _Candidate(dtype, steps[:1], clearance=HEADROOM * steps[0])
        else:
            yield from (_Candidate(dtype, (eps,), clearance=2 * eps) for eps in (steps[1], steps[0]))

    def calibrate(self, candidate: _Candidate) -> tuple[Proposal | None, list[Margins]]:
        """Returns the best setting on the seeds that failed, and the measurements behind it."""
        failing = [finding.seed for finding in self.findings if finding.seed is not None]
        seeds = list(dict.fromkeys([*failing, *self.plan.seeds]))[:CALIBRATION_SEEDS]
        points = [replace(point, seed=seed) for seed in seeds for point in self.points(candidate)]
        best, measured = None, list[Margins]()
        # Long steps come last and apart, since they may leave the op's domain.
        first, *rest = candidate.steps
        for steps in filter(None, ([first], [s for s in rest if s < 1], [s for s in rest if s >= 1])):
            replies = self.workers.map(partial(self.margins, steps, _RTOLS, sketch=True), points)
            if None in replies:
                break
            measured += filter(None, replies)
            best = best_proposal(
                measured, self.rounding(candidate.dtype), repeats_exactly=self.repeats_exactly
            )
            if best.detects <= AMPLE_DETECTION or (self.all_zero and self.catches_errors(best)):
                break
        return best, measured

    def verify(self, candidate: _Candidate, setting: Setting, measured: list[Margins]) -> Proposal | None:
        """Runs the setting on fresh seeds, and a wider one if it had no room. Returns the last that held."""

        def widen(tryout: Tryout[Setting, Margins]) -> Setting | None:
            old, rounding = tryout.tolerances, self.rounding(candidate.dtype)
            wider = propose(
                measured, old.eps, old.rtol, rounding, repeats_exactly=self.repeats_exactly, least=old
            )
            new = wider.setting
            is_tight = new.atol > HEADROOM / 2 * old.atol or new.nondet_tol > HEADROOM / 2 * old.nondet_tol
            return new if (tryout.failed or is_tight) and new != old and self.catches_errors(wider) else None

        held = None
        for tryout in self.fresh.rounds(
            self.points(candidate), setting, partial(self.attempt, candidate), widen
        ):
            measured += tryout.measured
            ran = Proposal(
                tryout.tolerances, detection(measured, tryout.tolerances), tryout.passed, len(tryout.seeds)
            )
            # The first seed is the one on which the printed code always runs.
            if (
                ran.passed >= NEARLY_ALL * ran.tried
                and tryout.seeds[0] not in tryout.failed
                and self.catches_errors(ran)
            ):
                held = ran
        return held

    def attempt(
        self, candidate: _Candidate, setting: Setting, first_seed: int, point: Point
    ) -> tuple[bool, Margins | None]:
        """Whether the code to be printed passes here, and by how much.

        That code itself runs on the first seed, and the engine gives gradcheck's outcome on the later ones.
        """
        if self.main.engine == "stock" or (self.cost.method == "whole" and point.seed == first_seed):
            remedy = replace(self.remedy(candidate, Proposal(setting, math.inf)), checks=(point.check,))
            passed = self.workers.ask(RunPrintedCall(point, printed_call(remedy))) is True
        else:
            method = TrialMethod(True, self.repeats_exactly, stock_fits=self.cost.stock_fits)
            (trial,) = run_trials(self.workers, point, [setting], method).trials
            # A trial that is too large has a detail if a sample of its inputs was stepped, and passed.
            passed = trial.outcome == "pass" or (trial.outcome == "too-large" and trial.detail is not None)
        return passed, self.margins([setting.eps], [setting.rtol], point)

    def rounding(self, dtype: str) -> Format:
        """Returns the op's arithmetic in this dtype, which may leave a cast or a 16-bit output in place."""
        own = format_of(self.main.point.dtype)
        hidden = [each.format for each in self.arithmetics if each.how != "tf32" and each.format != own]
        return coarsest(format_of(dtype), *hidden)

    def catches_errors(self, proposal: Proposal) -> bool:
        """Whether it catches a planted error, or for a zero gradient, is as strict as torch."""
        return proposal.setting.atol <= Setting().atol if self.all_zero else math.isfinite(proposal.detects)

    def points(self, candidate: _Candidate) -> list[Point]:
        return [
            replace(target.point, dtype=candidate.dtype, clearance=candidate.clearance)
            .wrapped(pinned=self.is_random, conventions=())
            .with_masked(self.masked)
            for target in self.targets
        ]

    def margins(
        self, steps: Sequence[float], rtols: Sequence[float], point: Point, *, sketch: bool = False
    ) -> Margins | None:
        tolerance = allowed_error(self.rounding(point.dtype), self.plan.max_error)
        request = MeasureMargins(point, tuple(steps), tuple(rtols), tolerance, self.repeats_exactly, sketch)
        return None if isinstance(reply := self.workers.ask(request), Failure) else reply

    @cached_property
    def pin(self) -> str | None:
        """The shortest code under which an op that draws random numbers repeats itself."""
        pins = PINS if self.is_random else ()
        return next(
            (pin for pin in pins if self.workers.ask(RepeatsUnder(self.main.point, pin)) is True), None
        )

    @cached_property
    def skips_undefined(self) -> bool:
        return any(
            t.point.sparse and self.workers.ask(TakesUndefined(t.point)) is False for t in self.targets
        )

    def remedy(self, candidate: _Candidate, proposal: Proposal) -> Remedy:
        return Remedy(
            checks=tuple(dict.fromkeys(target.point.check for target in self.targets)),
            dtype=candidate.dtype,
            proposal=proposal,
            clearance=candidate.clearance,
            pin=self.pin,
            tf32=any(each.how == "tf32" for each in self.arithmetics),
            cost=self.cost,
            masked=self.masked,
            changes_masked=self.masked != self.main.point.masked,
            keeps_setting=proposal.setting in self.plan.settings,
            skips_undefined=self.skips_undefined,
        )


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
    return _Fixer(findings, _targets(first, examined)).fix()
