"""Examines one recorded step. Ranks whose replays talk to each other take every decision together."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR, NOISE_MARGIN
from gradcheck_cli.scan.journal import HUGE_WEIGHT, SeenOp
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.step import blame
from gradcheck_cli.scan.step.agreement import LEAST_ERROR, Fit, Limits, StepComparison, is_clipped
from gradcheck_cli.scan.step.balances import Balances, Imbalance
from gradcheck_cli.scan.step.measuring import Direction, Move
from gradcheck_cli.scan.step.preparing import NoReplay, Perturbation, PreparedStep, op_key
from gradcheck_cli.scan.step.ranks import Replicas, dense
from gradcheck_cli.scan.step.records import Trained, upstream
from gradcheck_cli.tape.entries import Call

_SOLVERS_ERROR = 0.02  # that a call which runs whole modules may leave in a gradient, as an adjoint does


class StepProof:
    """Tests the three links of the proof on one step, and reports what breaks them."""

    def __init__(self, scan: ScanContext, prepared: PreparedStep) -> None:
        self._scan, self._prepared, self._max_error = scan, prepared, scan.settings.max_error
        self._trained = prepared.record.trained
        self._replicas = Replicas(prepared.record, prepared.peers)
        self._blame = blame.Blame(scan, prepared)
        self._factors = dict.fromkeys(self._trained, 1.0)  # by which the ranks' sync scales each gradient
        self._open = [each for each in self._trained if each.values]  # whose slope is still to be shown
        self._balances = Balances(prepared, self._max_error)
        self._convicted: list[Call] = []
        self.resolution = 0.0  # for an error in any one parameter's gradient
        self.too_noisy: list[str] = []  # parameters whose slope finite differences could not show

    def run(self) -> None:
        prepared, replicas = self._prepared, self._replicas
        if not prepared.peers.any(self._open):
            raise NoReplay("none of the optimizer's parameters leads to a loss; it may hold copies of them")
        if prepared.is_joint and not replicas.are_alike:
            raise NoReplay("the ranks talk to each other in it, and hold parameters of other names or shapes")
        self._open = self._agreed_on(self._open)
        if replicas.apart:
            self._blame.replicas_apart(replicas.apart)
        elif replicas.unsynced and not prepared.is_joint:
            self._blame.unsynced(replicas.unsynced)
        self._wide = replicas.averaged(prepared.wide) if prepared.is_joint else prepared.wide
        self._moves = {each: Move.along(each, dense(each, self._wide.get(each))) for each in self._open}
        mismatches = self._compare_with_replay()
        uphill = Perturbation(dict(self._moves))
        if prepared.group.any(prepared.meter.flows):
            at_random = Perturbation({each: move.at_random(each.name) for each, move in self._moves.items()})
            self._judge_calls([uphill, at_random, *self._around_huge_weights()])
        # A faulty op may well give another gradient each time.
        for each in upstream(self._convicted, mismatches):
            del mismatches[each]
        if mismatches:
            self._blame.mismatch(mismatches)
        self._judge_the_whole(uphill)

    # The script's gradient against a replay's

    def _compare_with_replay(self) -> dict[Trained, Fit]:
        """Returns the parameters whose gradient is neither a replay's nor a slope of the losses."""
        prepared, replicas, ranks = self._prepared, self._replicas, self._prepared.peers.count
        scripts, own = replicas.scripts_gradients(), replicas.averaged(prepared.own)
        precise = replicas.averaged(prepared.precise)
        prepared.own = prepared.precise = {}  # which makes room for the replays
        fits = {
            each: Fit.of(scripts[each], own[each]) for each in self._trained if ranks > 1 and own[each].any()
        }
        if prepared.is_joint:  # which factor is right shows in the slope
            for each, fit in fits.items():
                self._factors[each] = next((f for f in (ranks, 1 / ranks) if fit.is_about(f)), 1.0)
        else:
            for scale in blame.other_objectives(prepared):
                if 2 * sum(fit.is_about(scale) for fit in fits.values()) > len(fits):
                    self._factors = dict.fromkeys(self._trained, scale)
                    self._blame.note_objective(scale)

        def on_device(each: Trained) -> tuple[Tensor, Tensor]:
            """Returns the script's gradient without the ranks' factor, and the replay's."""
            device = each.parameter.device
            return scripts[each].to(device) / self._factors[each], own[each].to(device)

        compared = {
            e: StepComparison.of(*on_device(e), precise[e].to(e.parameter.device)) for e in self._trained
        }
        typical = statistics.median([each.largest for each in compared.values()])
        floor, is_exact = prepared.rounding.eps * typical, prepared.is_exact and ranks == 1
        limits = Limits(prepared.rounding, self._max_error, floor, is_exact)
        telling = [
            e for e in compared.values() if not (limits.is_mostly_noise(e) or limits.are_exceeded_by(e))
        ]
        self.resolution = max(map(limits.resolution, telling), default=0.0)
        differing = [each for each, one in compared.items() if limits.are_exceeded_by(one)]
        hooks = prepared.original.hooks.keys()
        hooked = (each for each in differing if not hooks.isdisjoint(prepared.as_recorded(each).values))
        clipped = {each for each in hooked if is_clipped(scripts[each], own[each])}
        wrong = self._agreed_on(each for each in differing if each not in clipped)
        if not wrong:
            return {}
        moves = {each: Move.along(each, torch.sub(*on_device(each))) for each in wrong}
        # A rank's own replay tells the slope of its own loss, and not of what the others add.
        is_local = not prepared.is_joint and any(len(replicas.ranks[each]) > 1 for each in wrong)
        claimed, replayed = (self._claim(moves, each) for each in (scripts, own))
        self._close(wrong)
        if not is_local and self._is_a_true_slope(moves, claimed, claimed - replayed, same_draws=True):
            return {}
        return {each: compared[each].fit for each in wrong}

    def _agreed_on(self, chosen: Iterable[Trained]) -> list[Trained]:
        """Returns the parameters that any of the ranks has chosen."""
        names = {name for own in self._prepared.group.each([each.name for each in chosen]) for name in own}
        return [each for each in self._trained if each.name in names]

    def _close(self, settled: Iterable[Trained]) -> None:
        closed = set(self._agreed_on(settled))
        self._open = [each for each in self._open if each not in closed]

    def _claim(
        self, direction: Direction, gradients: Mapping[Trained, Tensor], *, scaled: bool = False
    ) -> float:
        """Returns the slope of the ranks' summed losses, if these are the gradients of their mean."""
        prepared, slope = self._prepared, 0.0
        for each, move in direction.items():
            share = prepared.group.count / len(self._replicas.ranks[each]) if prepared.is_joint else 1.0
            slope += share * move.slope(gradients.get(each)) * (self._factors[each] if scaled else 1.0)
        return prepared.total(slope)

    def _wide_claim(self, direction: Direction) -> float:
        """Returns the slope that the wide replay's gradient claims, once the ranks have synced it."""
        return self._claim(direction, self._wide, scaled=self._prepared.is_joint)

    def _is_a_true_slope(
        self, direction: Direction, claimed: float, gap: float, *, same_draws: bool = False
    ) -> bool:
        """Whether the losses bear the claim out after all: two faults cancel, or the gradient is implicit."""
        moves = {each.name: move for each, move in direction.items()}
        slopes = self._prepared.true_slopes(moves, same_draws=same_draws)
        return any(abs(slope.value - claimed) + slope.bar < BEYOND_ROUNDING * abs(gap) for slope in slopes)

    # Each call against its own slope

    def _around_huge_weights(self) -> list[Perturbation]:
        """Returns a move of the calls' huge weights alone, and one of all else.

        Such an op is not checked by itself, so the larger of its gradients must not hide the other's error.
        """
        given = {value for call in self._prepared.meter.flows for value in call.inputs}
        direct = (each for each in self._moves if not given.isdisjoint(each.values))
        huge = self._agreed_on(each for each in direct if each.parameter.numel() > HUGE_WEIGHT)
        parts = (huge, [each for each in self._moves if each not in huge]) if huge else ()
        return [Perturbation({each: self._moves[each] for each in part}) for part in parts]

    def _judge_calls(self, perturbations: list[Perturbation]) -> None:
        prepared, ops = self._prepared, self._scan.journal.ops
        calls = list(prepared.meter.flows)
        wrong, resolutions = self._balances.weigh(perturbations, calls)
        unbalanced = [each.call for each in wrong]
        if prepared.group.any(wrong) and self._are_right_together(perturbations, wrong):
            resolutions |= dict.fromkeys(unbalanced, BEYOND_ROUNDING)
            wrong = []
        worst = {op_key(each.call): each for each in sorted(wrong, key=lambda each: each.severity)}
        self._note_surrogates(perturbations[0], resolutions)
        for key, each in worst.items():
            harmed = None if ops[key].has_surrogate else self._narrowed_for(each)
            own = [other.call for other in wrong if op_key(other.call) == key]
            error = max(each.severity, abs(harmed[1].factor - 1) if harmed else 0.0)
            if prepared.meter.runs_modules(each.call) and error <= _SOLVERS_ERROR:
                resolutions |= dict.fromkeys(own, _SOLVERS_ERROR)
                continue
            self._convicted += own
            self._blame.custom_call(each.call, each.balance, harmed, is_surrogate=ops[key].has_surrogate)
        self._note_confirmed(perturbations[:2], resolutions)
        # A doubt is for the op's own checks to settle.
        if not prepared.is_joint:
            unbalanced += [call for call in calls if call not in resolutions]
        self._close(upstream(unbalanced, self._open))

    def _are_right_together(self, perturbations: list[Perturbation], wrong: list[Imbalance]) -> bool:
        for perturbation in perturbations:
            gaps = [abs(each.balance.gap.value) for each in wrong if each.perturbation is perturbation]
            gap, direction = self._prepared.total(max(gaps, default=0.0)), perturbation.direction
            if gap and not self._is_a_true_slope(direction, self._wide_claim(direction), gap):
                return False
        return True

    def _calls_by_op(self) -> list[tuple[SeenOp, list[Call]]]:
        by_key: dict[str, list[Call]] = defaultdict(list)
        for call in self._prepared.meter.flows:
            by_key[op_key(call)].append(call)
        return [(self._scan.journal.ops[key], calls) for key, calls in by_key.items()]

    def _note_surrogates(self, uphill: Perturbation, resolutions: Mapping[Call, float]) -> None:
        for seen, calls in self._calls_by_op():
            doubted = [call for call in calls if resolutions.get(call, 1.0) >= 1]
            is_stepped = bool(doubted) and all(self._balances.is_stepped(call, uphill) for call in doubted)
            is_identity = not any(self._prepared.meter.flows[call].change for call in calls)
            seen.has_surrogate |= is_stepped or is_identity

    def _note_confirmed(self, of_all: list[Perturbation], resolutions: Mapping[Call, float]) -> None:
        """`of_all` are the perturbations that move every parameter."""
        readings = [reading.calls for each in of_all for reading in each.readings.values()]
        for seen, calls in self._calls_by_op():
            seen.runs_modules = any(map(self._prepared.meter.runs_modules, calls))
            # A call that the parameters hardly move can do no harm.
            slight = LEAST_ERROR * max(readings[0][call].scale for call in calls)
            is_clear = all(
                any(each[call].gap.bar <= max(GROSS_ERROR * each[call].scale, slight) for each in readings)
                for call in calls
            )
            errors = [resolutions.get(call, math.inf) for call in calls]
            is_confirmed = is_clear and max(errors) < math.inf
            seen.confirm(self._prepared.record.step, statistics.median_high(errors) if is_confirmed else None)

    def _narrowed_for(self, wrong: Imbalance) -> tuple[Trained, Fit] | None:
        """Returns a parameter that the call harms, with its gradient as a multiple of the derivative."""
        if self._prepared.is_joint:
            return None
        direction = wrong.perturbation.direction

        def gap(part: list[Trained]) -> float:
            moves = {each: direction[each] for each in part}
            return self._prepared.meter.read(moves, wrong.step).calls[wrong.call].gap.value

        suspects = upstream([wrong.call], direction)
        return self._measured(_halved(suspects, gap)) if suspects else None

    def _measured(self, trained: Trained) -> tuple[Trained, Fit] | None:
        """Returns the gradient's fit to the slopes in two directions, or None if those are too rough."""
        prepared, step, move = self._prepared, self._prepared.steps[0], self._moves[trained]
        pairs = []
        for direction in ({trained: move}, {trained: move.at_random(trained.name)}):
            slope = prepared.slope(prepared.meter.read(direction, step), step)
            pairs.append((self._wide_claim(direction), slope))
        (claimed, slope), (other_claimed, other) = pairs
        if abs(claimed - slope.value) <= slope.bar or abs(slope.value) <= NOISE_MARGIN * slope.bar:
            return None
        factor, size = claimed / slope.value, max(abs(other.value), abs(other_claimed))
        rest = max(0.0, abs(other_claimed - factor * other.value) - other.bar) / (size or 1.0)
        return trained, Fit(factor, min(rest, abs(factor - 1)))

    # The whole gradient against the losses' slope

    def _whole_gap(self, perturbation: Perturbation, scale: float) -> tuple[float, float] | None:
        """Returns the claim's distance from the slope, or 0 within bars, and the step. None is too rough."""
        prepared, off = self._prepared, list[tuple[float, float]]()
        claimed = self._wide_claim(perturbation.direction) / scale
        # Each parameter adds to the slope, so the limit is a share of a typical one's part.
        parts = [abs(move.slope(self._wide.get(each))) for each, move in perturbation.direction.items()]
        limit = self._balances.limit * (
            prepared.total(statistics.median(parts)) if prepared.bits == 64 else abs(claimed)
        )
        for step in prepared.steps:
            slope = prepared.slope(prepared.reading(perturbation, step), step)
            if abs(claimed - slope.value) > NOISE_MARGIN * slope.bar + limit:
                off.append((claimed - slope.value, step))
            elif not off and slope.bar <= GROSS_ERROR * abs(claimed) + limit:
                return 0.0, step
        return off[0] if len(off) > 1 else None

    def _judge_the_whole(self, perturbation: Perturbation) -> None:
        prepared = self._prepared
        has_looked_at_plain_calls = False
        while prepared.group.any(self._open):
            if len(self._open) < len(perturbation.direction):
                perturbation = Perturbation({each: self._moves[each] for each in self._open})
            outcome = self._whole_gap(perturbation, 1.0)
            may_be_scaled = prepared.is_joint and outcome and outcome[0]
            for scale in blame.other_objectives(prepared) if may_be_scaled else ():
                if (other := self._whole_gap(perturbation, scale)) and not other[0]:
                    return self._blame.note_objective(scale)
            if outcome is None:
                # Where torch's own calls alone are too rough, each link has been shown by itself.
                if blame.unwatched_calls(self._scan, prepared):
                    self.too_noisy = [each.name for each in self._open]
                return None
            if not outcome[0]:
                return None
            if has_looked_at_plain_calls or prepared.meter.replay.is_second_order:
                return self._narrow_the_whole(perturbation, *outcome)
            has_looked_at_plain_calls = True
            self._judge_plain_calls(perturbation)
            perturbation = Perturbation({each: self._moves[each] for each in self._open})
        return None

    def _judge_plain_calls(self, perturbation: Perturbation) -> None:
        prepared = self._prepared
        prepared.meter.differentiate([c for c in prepared.calls if blame.can_be_watched(self._scan, c)])
        calls = list(prepared.meter.flows)
        wrong, resolutions = self._balances.weigh([Perturbation(perturbation.direction)], calls)
        for each in wrong:
            self._blame.plain_call(each.call, each.balance)
        self._close(upstream([call for call in calls if call not in resolutions], self._open))
        prepared.meter.flows = {}

    def _narrow_the_whole(self, perturbation: Perturbation, gap: float, step: float) -> None:
        prepared = self._prepared

        def gap_of(part: list[Trained]) -> float:
            moves = {each: self._moves[each] for each in part}
            slope = prepared.slope(prepared.meter.read(moves, step), step)
            return self._wide_claim(moves) - slope.value

        claimed = self._wide_claim(perturbation.direction)
        if self._is_a_true_slope(perturbation.direction, claimed, gap):
            return
        worst = _halved(self._open, gap_of)
        measured = self._measured(worst)
        if measured and abs(measured[1].factor - 1) <= self._balances.limit:
            return
        is_blamed = measured and self._blame.slope(*measured, is_unsynced=worst in self._replicas.unsynced)
        if not is_blamed:
            self.too_noisy = [each.name for each in self._open]


def _halved(suspects: list[Trained], gap_of: Callable[[list[Trained]], float]) -> Trained:
    """Returns a parameter with a large part of a gap that adds up over them."""
    gap = gap_of(suspects) if len(suspects) > 1 else 0.0
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        part = gap_of(first)
        suspects, gap = (first, part) if abs(part) > abs(gap - part) else (second, gap - part)
    return suspects[0]
