"""Examines one recorded step. Ranks whose replays talk to each other take every decision together."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR, NOISE_MARGIN
from gradcheck_cli.scan.journal import HUGE_WEIGHT
from gradcheck_cli.scan.step import blame
from gradcheck_cli.scan.step.agreement import LEAST_ERROR, Fit, Limits, StepComparison, is_clipped
from gradcheck_cli.scan.step.balances import Imbalance, is_stepped, limit_of, weigh
from gradcheck_cli.scan.step.measuring import ParameterMove, Reading, StepDirection
from gradcheck_cli.scan.step.preparing import PreparedStep
from gradcheck_cli.scan.step.ranks import Replicas, dense
from gradcheck_cli.scan.step.records import NoReplay, Trained
from gradcheck_cli.tape.entries import Call, Kind

_SOLVERS_ERROR = 0.02  # that a call which runs whole modules may leave in a gradient, as an adjoint does


class StepProof:
    """Tests the three links of the proof on one step, and reports what breaks them."""

    def __init__(self, prepared: PreparedStep) -> None:
        self._prepared, self._record, self._meter = prepared, prepared.record, prepared.meter
        self._trained, self._ops = prepared.record.trained, prepared.scan.journal.ops
        self._replicas = Replicas(self._trained, prepared.peers)
        self._factors = dict.fromkeys(self._trained, 1.0)  # by which the ranks' sync scales each gradient
        self._open: list[Trained] = []  # whose slope is still to be shown
        self.resolution = 0.0  # for an error in any one parameter's gradient
        self.too_noisy: list[str] = []  # parameters whose slope finite differences could not show

    def run(self) -> None:
        prepared, replicas = self._prepared, self._replicas
        if not prepared.peers.any(self._record.owners):
            raise NoReplay("none of the optimizer's parameters leads to a loss; it may hold copies of them")
        if prepared.is_joint and not replicas.are_alike:
            raise NoReplay("the ranks talk to each other in it, and hold parameters of other names or shapes")
        self._open = self._agreed_on(self._record.owners.values())
        if replicas.apart:
            blame.replicas_apart(prepared, replicas.apart)
        elif replicas.unsynced and not prepared.is_joint:
            blame.unsynced(prepared, replicas.unsynced)
        self._wide = replicas.averaged(prepared.wide) if prepared.is_joint else prepared.wide
        self._moves = {
            each: ParameterMove.along(each, dense(each, self._wide.get(each))) for each in self._open
        }
        mismatches = self._compare_with_replay()
        uphill = StepDirection(self._moves)
        convicted = self._judge_calls(uphill) if prepared.group.any(self._meter.flows) else []
        for each in self._record.upstream(*convicted):  # a faulty op may well give another gradient each time
            mismatches.pop(each, None)
        if mismatches:
            blame.mismatch(prepared, mismatches)
        self._judge_the_whole(uphill)

    def _agreed_on(self, chosen: Iterable[Trained]) -> list[Trained]:
        """Returns the parameters that any of the ranks has chosen."""
        names = {name for own in self._prepared.group.each([each.name for each in chosen]) for name in own}
        return [each for each in self._trained if each.name in names]

    def _close(self, settled: Iterable[Trained]) -> None:
        closed = set(self._agreed_on(settled))
        self._open = [each for each in self._open if each not in closed]

    def _uphill(self, part: Iterable[Trained]) -> StepDirection:
        return StepDirection({each: self._moves[each] for each in part})

    def _claim(self, direction: StepDirection, gradients: Mapping[Trained, Tensor] | None = None) -> float:
        """Returns the slope of the ranks' summed losses, if these are the gradients of their mean.

        By default they are the wide replay's, as the ranks would sync them.
        """
        prepared, slope = self._prepared, 0.0
        for each, move in direction.moves.items():
            part = move.slope((self._wide if gradients is None else gradients).get(each))
            if prepared.is_joint:
                part *= prepared.group.count / len(self._replicas.ranks[each])
                part *= self._factors[each] if gradients is None else 1.0
            slope += part
        return prepared.group.total(slope)

    # The script's gradient against a replay's

    def _compare_with_replay(self) -> dict[Trained, Fit]:
        """Returns the parameters whose gradient is neither a replay's nor a slope of the losses."""
        prepared, replicas = self._prepared, self._replicas
        scripts, own = replicas.scripts_gradients(), replicas.averaged(prepared.own)
        precise = replicas.averaged(prepared.precise)
        prepared.own = prepared.precise = {}  # which makes room for the replays
        if prepared.peers.count > 1:
            self._find_factors({e: Fit.of(scripts[e], own[e]) for e in self._trained if own[e].any()})

        def on_device(each: Trained) -> tuple[Tensor, Tensor]:
            """Returns the script's gradient without the ranks' factor, and the replay's."""
            device = each.parameter.device
            return scripts[each].to(device) / self._factors[each], own[each].to(device)

        compared = {e: StepComparison.of(*on_device(e), precise[e].to(e.parameter.device)) for e in own}
        floor = prepared.rounding.eps * statistics.median([each.largest for each in compared.values()])
        is_exact = prepared.is_exact and prepared.peers.count == 1
        limits = Limits(prepared.rounding, prepared.scan.settings.max_error, floor, is_exact)
        self.resolution = max(map(limits.resolution, compared.values()))
        differing = {each for each, one in compared.items() if limits.are_exceeded_by(one)}
        hooked = differing & prepared.original.among(prepared.original.hooks)
        wrong = self._agreed_on(differing - {each for each in hooked if is_clipped(scripts[each], own[each])})
        if not wrong:
            return {}
        apart = StepDirection(
            {each: ParameterMove.along(each, torch.sub(*on_device(each))) for each in wrong}
        )
        # A rank's own replay tells the slope of its own loss, and not of what the others add.
        is_local = not prepared.is_joint and any(len(replicas.ranks[each]) > 1 for each in wrong)
        claimed, replayed = self._claim(apart, scripts), self._claim(apart, own)
        self._close(wrong)
        if not is_local and prepared.bears_out(apart.moves, claimed, claimed - replayed, same_draws=True):
            return {}
        return {each: compared[each].fit for each in wrong}

    def _find_factors(self, fits: Mapping[Trained, Fit]) -> None:
        """Notes where the script's gradient is the ranks' mean times their number, or divided by it."""
        prepared, ranks = self._prepared, self._prepared.peers.count
        if prepared.is_joint:  # which factor is right shows in the slope
            for each, fit in fits.items():
                self._factors[each] = next((f for f in (ranks, 1 / ranks) if fit.is_about(f)), 1.0)
            return
        for scale in prepared.other_objectives():
            if 2 * sum(fit.is_about(scale) for fit in fits.values()) > len(fits):
                self._factors = dict.fromkeys(self._trained, scale)
                blame.note_objective(prepared, scale)

    # Each call against its own slope

    def _judge_calls(self, uphill: StepDirection) -> list[Call]:
        """Reports the custom calls whose backward is wrong, and returns them."""
        prepared, meter, convicted = self._prepared, self._meter, []
        at_random = StepDirection({each: move.at_random(each.name) for each, move in self._moves.items()})
        directions = [uphill, at_random, *self._around_huge_weights()]
        wrong, resolutions = weigh(prepared, directions)
        unbalanced = [each.call for each in wrong]
        if prepared.group.any(wrong) and all(self._are_right_together(each, wrong) for each in directions):
            resolutions |= dict.fromkeys(unbalanced, BEYOND_ROUNDING)
            wrong = []
        by_op: dict[str, list[Call]] = defaultdict(list)
        for call in meter.flows:
            by_op[call.key].append(call)
        for key, calls in by_op.items():
            op, own = self._ops[key], [each for each in wrong if each.call.key == key]
            doubted = [call for call in calls if resolutions.get(call, 1.0) >= 1]
            is_stepped_op = bool(doubted) and all(is_stepped(c, meter.flows[c], uphill) for c in doubted)
            op.has_surrogate |= is_stepped_op or not any(meter.flows[call].change for call in calls)
            op.runs_modules = any(map(meter.runs_modules, calls))
            if own and self._convict(max(own, key=lambda each: each.severity), op.has_surrogate):
                convicted += [each.call for each in own]
            else:
                resolutions |= {each.call: _SOLVERS_ERROR for each in own}
            readings = [*uphill.readings.values(), *at_random.readings.values()]
            op.confirm(self._record.step, _error_excluded(calls, readings, resolutions))
        if not prepared.is_joint:  # a doubt is for the op's own checks to settle
            unbalanced += [call for call in meter.flows if call not in resolutions]
        self._close(self._record.upstream(*unbalanced))
        return convicted

    def _around_huge_weights(self) -> list[StepDirection]:
        """Returns a move of the calls' huge weights alone, and one of all else.

        Such an op is not checked by itself, so the larger of its gradients must not hide the other's error.
        """
        direct = self._record.among(value for call in self._meter.flows for value in call.inputs)
        huge = self._agreed_on(each for each in direct if each.parameter.numel() > HUGE_WEIGHT)
        return [self._uphill(huge), self._uphill(e for e in self._moves if e not in huge)] if huge else []

    def _are_right_together(self, direction: StepDirection, wrong: list[Imbalance]) -> bool:
        """Whether the calls that are wrong in this direction still give the losses' slope."""
        gaps = [abs(each.balance.gap.value) for each in wrong if each.direction is direction]
        gap = self._prepared.group.total(max(gaps, default=0.0))
        return not gap or self._prepared.bears_out(direction.moves, self._claim(direction), gap)

    def _convict(self, wrong: Imbalance, is_surrogate: bool) -> bool:
        """Reports the call and a parameter that it harms, unless it is a solver within its tolerance."""
        moves, upstream = wrong.direction.moves, self._record.upstream(wrong.call)

        def gap_of(part: list[Trained]) -> float:
            direction = StepDirection({each: moves[each] for each in part})
            return self._meter.read(direction, wrong.step).calls[wrong.call].gap.value

        suspects = [] if is_surrogate or self._prepared.is_joint else [e for e in moves if e in upstream]
        harmed = self._measured(_halved(suspects, gap_of)) if suspects else None
        error = max(wrong.severity, abs(harmed[1].factor - 1) if harmed else 0.0)
        if self._meter.runs_modules(wrong.call) and error <= _SOLVERS_ERROR:
            return False
        blame.custom_call(self._prepared, wrong, harmed, is_surrogate=is_surrogate)
        return True

    def _measured(self, trained: Trained) -> tuple[Trained, Fit] | None:
        """Returns the gradient's fit to the slopes in two directions, or None if those are too rough."""
        move = self._moves[trained]
        directions = StepDirection({trained: move}), StepDirection({trained: move.at_random(trained.name)})
        slope, other = (self._meter.read(each, self._prepared.steps[0]).losses for each in directions)
        claimed, other_claimed = map(self._claim, directions)
        if abs(claimed - slope.value) <= slope.bar or abs(slope.value) <= NOISE_MARGIN * slope.bar:
            return None
        factor, size = claimed / slope.value, max(abs(other.value), abs(other_claimed))
        rest = max(0.0, abs(other_claimed - factor * other.value) - other.bar) / (size or 1.0)
        return trained, Fit(factor, min(rest, abs(factor - 1)))

    # The whole gradient against the losses' slope

    def _judge_the_whole(self, direction: StepDirection, *, may_be_torch: bool = True) -> None:
        """Tests the open parameters together. If they are off, torch's own calls are the first suspects."""
        prepared = self._prepared
        if not prepared.group.any(self._open):
            return
        if len(self._open) < len(direction.moves):
            direction = self._uphill(self._open)
        if (outcome := self._whole_gap(direction)) is None:
            # Where torch's own calls alone are too rough, each link has been shown by itself.
            self.too_noisy = [each.name for each in self._open] if prepared.unwatched else []
            return
        if not outcome[0]:
            return
        for scale in prepared.other_objectives() if prepared.is_joint else ():
            if (scaled := self._whole_gap(direction, scale)) and not scaled[0]:
                blame.note_objective(prepared, scale)
                return
        if may_be_torch and not self._meter.replay.is_second_order:
            self._judge_plain_calls()
            self._judge_the_whole(self._uphill(self._open), may_be_torch=False)
        elif not prepared.bears_out(direction.moves, self._claim(direction), outcome[0]):
            self._blame_a_parameter(outcome[1])

    def _whole_gap(self, direction: StepDirection, scale: float = 1.0) -> tuple[float, float] | None:
        """Returns the claim's distance from the slope, or 0 within bars, and the step. None is too rough."""
        prepared, off = self._prepared, list[tuple[float, float]]()
        claimed = self._claim(direction) / scale
        # Each parameter adds to the slope, so the limit is a share of a typical one's part.
        parts = [abs(move.slope(self._wide.get(each))) for each, move in direction.moves.items()]
        size = prepared.group.total(statistics.median(parts)) if prepared.bits == 64 else abs(claimed)
        limit = limit_of(prepared) * size
        for step in prepared.steps:
            slope = self._meter.read(direction, step).losses
            if abs(claimed - slope.value) > NOISE_MARGIN * slope.bar + limit:
                off.append((claimed - slope.value, step))
            elif not off and slope.bar <= GROSS_ERROR * abs(claimed) + limit:
                return 0.0, step
        return off[0] if len(off) > 1 else None

    def _judge_plain_calls(self) -> None:
        """Weighs each of torch's own calls that would act the same on copies of its inputs."""
        prepared, meter = self._prepared, self._meter

        def can_be_watched(call: Call) -> bool:
            is_own = call.kind is not Kind.COMPILED and call.key not in self._ops
            is_view = any(value.base and value.producer is call for value in call.outputs)
            return is_own and call.carries_gradient and not is_view and not prepared.talks(call)

        meter.differentiate(set(filter(can_be_watched, self._record.calls)))
        wrong, resolutions = weigh(prepared, [self._uphill(self._open)])
        for each in wrong:
            blame.plain_call(prepared, each)
        self._close(self._record.upstream(*meter.flows.keys() - resolutions))
        meter.flows = {}

    def _blame_a_parameter(self, step: float) -> None:
        def gap_of(part: list[Trained]) -> float:
            direction = self._uphill(part)
            return self._claim(direction) - self._meter.read(direction, step).losses.value

        worst = _halved(self._open, gap_of)
        measured = self._measured(worst)
        if measured and abs(measured[1].factor - 1) <= limit_of(self._prepared):
            return
        if measured and worst in self._replicas.unsynced and measured[1].is_about(self._prepared.peers.count):
            blame.unsynced(self._prepared, [worst])
        elif not (measured and blame.slope(self._prepared, *measured)):
            self.too_noisy = [each.name for each in self._open]


def _error_excluded(
    calls: list[Call], readings: list[Reading], resolutions: Mapping[Call, float]
) -> float | None:
    """Returns the error that would have shown in a typical call of an op, or None if any is in doubt."""
    slight = LEAST_ERROR * max(readings[0].calls[call].scale for call in calls)  # which can do no harm
    for call in calls:
        balances = (reading.calls[call] for reading in readings)
        is_clear = any(each.gap.bar <= max(GROSS_ERROR * each.scale, slight) for each in balances)
        if not (is_clear and resolutions.get(call, math.inf) < math.inf):
            return None
    return statistics.median_high(resolutions[call] for call in calls)


def _halved(suspects: list[Trained], gap_of: Callable[[list[Trained]], float]) -> Trained:
    """Returns a parameter with a large part of a gap that adds up over them."""
    gap = gap_of(suspects) if len(suspects) > 1 else 0.0
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        part = gap_of(first)
        suspects, gap = (first, part) if abs(part) > abs(gap - part) else (second, gap - part)
    return suspects[0]
