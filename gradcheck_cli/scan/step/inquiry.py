"""Examines one recorded step. Ranks whose replays talk to each other take every decision together."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, GROSS_ERROR, NOISE_MARGIN
from gradcheck_cli.scan.journal import SeenOp
from gradcheck_cli.scan.live.ledger import Ledger
from gradcheck_cli.scan.step import blame
from gradcheck_cli.scan.step.agreement import LEAST_ERROR, Fit, Limits, StepComparison, is_clipped
from gradcheck_cli.scan.step.balances import Balances, Imbalance
from gradcheck_cli.scan.step.bench import Bench, NoReplay, Probe, op_key
from gradcheck_cli.scan.step.measuring import Direction, Move
from gradcheck_cli.scan.step.records import Trained, upstream
from gradcheck_cli.scan.step.replicas import Replicas, dense
from gradcheck_cli.tape.entries import Call

_SOLVERS_ERROR = 0.02  # that a call which runs whole modules may leave in a gradient, as an adjoint does


@dataclass
class Proof:
    """What was shown for one step."""

    resolution: float = 0.0  # for an error in any one parameter's gradient
    unsettled: list[str] = field(default_factory=list)  # parameters whose slope no difference could show


class Inquiry:
    def __init__(self, ledger: Ledger, bench: Bench) -> None:
        self._ledger, self._bench, self._max_error = ledger, bench, ledger.settings.max_error
        self._trained = bench.record.trained
        self._replicas = Replicas(bench.record, bench.peers)
        self._blame = blame.Blame(ledger, bench)
        self._factors = dict.fromkeys(self._trained, 1.0)  # by which the ranks' sync scales each gradient
        self._open = [each for each in self._trained if each.values]  # whose slope is still to be shown
        self._balances = Balances(bench, self._max_error)
        self._convicted: list[Call] = []
        self.proof = Proof()

    def run(self) -> Proof:
        bench, replicas = self._bench, self._replicas
        if not bench.peers.any(self._open):
            raise NoReplay(
                "no parameter of the optimizer leads to a loss, as when it holds copies of the weights"
            )
        if bench.is_joint and not replicas.are_alike:
            raise NoReplay("the ranks talk to each other in it, and hold parameters of other names or shapes")
        if bench.is_joint:
            read = {name for names in bench.peers.each([each.name for each in self._open]) for name in names}
            self._open = [each for each in self._trained if each.name in read]
        if replicas.apart:
            self._blame.replicas_apart(replicas.apart)
        elif replicas.unsynced and not bench.is_joint:
            self._blame.unsynced(replicas.unsynced)
        self._wide = replicas.averaged(bench.wide) if bench.is_joint else bench.wide
        self._moves = {each: Move.along(each, dense(each, self._wide.get(each))) for each in self._open}
        mismatches = self._compare_with_replay()
        uphill = Probe(dict(self._moves))
        if bench.group.any(bench.meter.flows):
            self._judge_calls([uphill, Probe({e: m.at_random(e.name) for e, m in self._moves.items()})])
        # A faulty op may well give another gradient each time.
        for each in upstream(self._convicted, mismatches):
            del mismatches[each]
        if mismatches:
            self._blame.mismatch(mismatches)
        self._judge_the_whole(uphill)
        return self.proof

    # The script's gradient against a replay's

    def _compare_with_replay(self) -> dict[Trained, Fit]:
        """Returns the parameters whose gradient is neither a replay's nor a slope of the losses."""
        bench, replicas, ranks = self._bench, self._replicas, self._bench.peers.count
        scripts, own = replicas.scripts_gradients(), replicas.averaged(bench.own)
        precise = replicas.averaged(bench.precise)
        bench.own = bench.precise = {}  # which makes room for the replays
        fits = {
            each: Fit.of(scripts[each], own[each]) for each in self._trained if ranks > 1 and own[each].any()
        }
        if bench.is_joint:  # which factor is right shows in the slope
            for each, fit in fits.items():
                self._factors[each] = next((f for f in (ranks, 1 / ranks) if fit.is_about(f)), 1.0)
        else:
            for scale in blame.other_objectives(bench):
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
        limits = Limits(
            bench.rounding, self._max_error, bench.rounding.eps * typical, bench.is_exact and ranks == 1
        )
        telling = [
            e for e in compared.values() if not (limits.is_mostly_noise(e) or limits.are_exceeded_by(e))
        ]
        self.proof.resolution = max(map(limits.resolution, telling), default=0.0)
        differing = [each for each, one in compared.items() if limits.are_exceeded_by(one)]
        hooked = {
            each
            for each in differing
            if not bench.original.hooks.keys().isdisjoint(bench.as_recorded(each).values)
        }
        wrong = self._agreed_on(e for e in differing if not (e in hooked and is_clipped(scripts[e], own[e])))
        if not wrong:
            return {}
        moves = {each: Move.along(each, torch.sub(*on_device(each))) for each in wrong}
        # A rank's own replay tells the slope of its own loss, and not of what the others add.
        is_local = not bench.is_joint and any(len(replicas.ranks[each]) > 1 for each in wrong)
        claimed, replayed = (self._claim(moves, each) for each in (scripts, own))
        self._close(wrong)
        if not is_local and self._is_a_true_slope(moves, claimed, claimed - replayed, same_draws=True):
            return {}
        return {each: compared[each].fit for each in wrong}

    def _agreed_on(self, chosen: Iterable[Trained]) -> list[Trained]:
        names = {name for own in self._bench.group.each([each.name for each in chosen]) for name in own}
        return [each for each in self._trained if each.name in names]

    def _close(self, settled: Iterable[Trained]) -> None:
        closed = set(self._agreed_on(settled))
        self._open = [each for each in self._open if each not in closed]

    def _claim(
        self, direction: Direction, gradients: Mapping[Trained, Tensor], *, scaled: bool = False
    ) -> float:
        """Returns the slope of the ranks' summed losses, if these are the gradients of their mean."""
        bench, slope = self._bench, 0.0
        for each, move in direction.items():
            share = bench.group.count / len(self._replicas.ranks[each]) if bench.is_joint else 1.0
            slope += share * move.slope(gradients.get(each)) * (self._factors[each] if scaled else 1.0)
        return bench.total(slope)

    def _wide_claim(self, direction: Direction) -> float:
        """Returns the slope that the wide replay's gradient claims, once the ranks have synced it."""
        return self._claim(direction, self._wide, scaled=self._bench.is_joint)

    def _is_a_true_slope(
        self, direction: Direction, claimed: float, gap: float, *, same_draws: bool = False
    ) -> bool:
        """Whether the losses bear the claim out after all: two faults cancel, or the gradient is implicit."""
        moves = {each.name: move for each, move in direction.items()}
        for slope in self._bench.true_slopes(moves, same_draws=same_draws):
            if abs(slope.value - claimed) + slope.bar < BEYOND_ROUNDING * abs(gap):
                return True
        return False

    # Each call against its own slope

    def _judge_calls(self, probes: list[Probe]) -> None:
        bench, ops = self._bench, self._ledger.journal.ops
        calls = list(bench.meter.flows)
        wrong, resolutions = self._balances.weigh(probes, calls)
        unbalanced = [each.call for each in wrong]
        if bench.group.any(wrong) and self._are_right_together(probes, wrong):
            resolutions |= dict.fromkeys(unbalanced, BEYOND_ROUNDING)
            wrong = []
        worst = {op_key(each.call): each for each in sorted(wrong, key=lambda each: each.severity)}
        self._note_surrogates(probes[0], resolutions)
        for key, each in worst.items():
            harmed = None if ops[key].has_surrogate else self._narrowed_for(each)
            own = [other.call for other in wrong if op_key(other.call) == key]
            error = max(each.severity, abs(harmed[1].factor - 1) if harmed else 0.0)
            if bench.meter.runs_modules(each.call) and error <= _SOLVERS_ERROR:
                resolutions |= dict.fromkeys(own, _SOLVERS_ERROR)
                continue
            self._convicted += own
            self._blame.custom_call(each.call, each.balance, harmed, is_surrogate=ops[key].has_surrogate)
        self._note_confirmed(probes, resolutions)
        # A doubt is for the op's own checks to settle.
        if not bench.is_joint:
            unbalanced += [call for call in calls if call not in resolutions]
        self._close(upstream(unbalanced, self._open))

    def _are_right_together(self, probes: list[Probe], wrong: list[Imbalance]) -> bool:
        for probe in probes:
            gaps = [abs(each.balance.gap.value) for each in wrong if each.probe is probe]
            gap = self._bench.total(max(gaps, default=0.0))
            if gap and not self._is_a_true_slope(probe.direction, self._wide_claim(probe.direction), gap):
                return False
        return True

    def _calls_by_op(self) -> list[tuple[SeenOp, list[Call]]]:
        by_key: dict[str, list[Call]] = defaultdict(list)
        for call in self._bench.meter.flows:
            by_key[op_key(call)].append(call)
        return [(self._ledger.journal.ops[key], calls) for key, calls in by_key.items()]

    def _note_surrogates(self, probe: Probe, resolutions: Mapping[Call, float]) -> None:
        for seen, calls in self._calls_by_op():
            doubted = [call for call in calls if resolutions.get(call, 1.0) >= 1]
            is_stepped = bool(doubted) and all(self._balances.is_stepped(call, probe) for call in doubted)
            seen.has_surrogate |= is_stepped or not any(
                self._bench.meter.flows[call].change for call in calls
            )

    def _note_confirmed(self, probes: list[Probe], resolutions: Mapping[Call, float]) -> None:
        for seen, calls in self._calls_by_op():
            seen.runs_modules = any(map(self._bench.meter.runs_modules, calls))
            readings = [reading.calls for probe in probes for reading in probe.readings.values()]
            # A call that the parameters hardly move can do no harm.
            slight = LEAST_ERROR * max(readings[0][call].scale for call in calls)
            is_clear = all(
                call in resolutions
                and any(
                    each[call].gap.bar <= max(GROSS_ERROR * each[call].scale, slight) for each in readings
                )
                for call in calls
            )
            typical = statistics.median_high(resolutions[call] for call in calls) if is_clear else None
            seen.confirm(self._bench.record.step, typical)

    def _narrowed_for(self, wrong: Imbalance) -> tuple[Trained, Fit] | None:
        """Returns a parameter that the call harms, with its gradient as a multiple of the derivative."""
        if self._bench.is_joint:
            return None
        direction = wrong.probe.direction

        def gap(part: list[Trained]) -> float:
            moves = {each: direction[each] for each in part}
            return self._bench.meter.read(moves, wrong.step).calls[wrong.call].gap.value

        suspects = upstream([wrong.call], direction)
        return self._measured(_halved(suspects, gap)) if suspects else None

    def _measured(self, trained: Trained) -> tuple[Trained, Fit] | None:
        """Returns the gradient's fit to the slopes in two directions, or None if those are too rough."""
        bench, step, move = self._bench, self._bench.steps[0], self._moves[trained]
        pairs = []
        for direction in ({trained: move}, {trained: move.at_random(trained.name)}):
            slope = bench.slope(bench.meter.read(direction, step), step)
            pairs.append((self._wide_claim(direction), slope))
        (claimed, slope), (other_claimed, other) = pairs
        if abs(claimed - slope.value) <= slope.bar or abs(slope.value) <= NOISE_MARGIN * slope.bar:
            return None
        factor, size = claimed / slope.value, max(abs(other.value), abs(other_claimed))
        rest = max(0.0, abs(other_claimed - factor * other.value) - other.bar) / (size or 1.0)
        return trained, Fit(factor, min(rest, abs(factor - 1)))

    # The whole gradient against the losses' slope

    def _whole_gap(self, probe: Probe, scale: float) -> tuple[float, float] | None:
        """Returns the claim's distance from the slope, or 0 within bars, and the step. None is too rough."""
        bench, off = self._bench, list[tuple[float, float]]()
        claimed = self._wide_claim(probe.direction) / scale
        # Each parameter adds to the slope, so the limit is a share of a typical one's part.
        parts = [abs(move.slope(self._wide.get(each))) for each, move in probe.direction.items()]
        limit = self._balances.limit * (
            bench.total(statistics.median(parts)) if bench.bits == 64 else abs(claimed)
        )
        for step in bench.steps:
            slope = bench.slope(bench.reading(probe, step), step)
            if abs(claimed - slope.value) > NOISE_MARGIN * slope.bar + limit:
                off.append((claimed - slope.value, step))
            elif not off and slope.bar <= GROSS_ERROR * abs(claimed) + limit:
                return 0.0, step
        return off[0] if len(off) > 1 else None

    def _judge_the_whole(self, probe: Probe) -> None:
        bench = self._bench
        has_looked_at_plain_calls = False
        while bench.group.any(self._open):
            if len(self._open) < len(probe.direction):
                probe = Probe({each: self._moves[each] for each in self._open})
            outcome = self._whole_gap(probe, 1.0)
            for scale in blame.other_objectives(bench) if bench.is_joint and outcome and outcome[0] else ():
                if (other := self._whole_gap(probe, scale)) and not other[0]:
                    return self._blame.note_objective(scale)
            if outcome is None:
                # Where torch's own calls alone are too rough, each link has been shown by itself.
                if blame.unwatched_calls(self._ledger, bench):
                    self.proof.unsettled = [each.name for each in self._open]
                return None
            if not outcome[0]:
                return None
            if has_looked_at_plain_calls or bench.meter.replay.is_second_order:
                return self._narrow_the_whole(probe, *outcome)
            has_looked_at_plain_calls = True
            self._judge_plain_calls(probe)
            probe = Probe({each: self._moves[each] for each in self._open})
        return None

    def _judge_plain_calls(self, probe: Probe) -> None:
        bench = self._bench
        bench.meter.differentiate([call for call in bench.calls if blame.can_be_watched(self._ledger, call)])
        calls = list(bench.meter.flows)
        wrong, resolutions = self._balances.weigh([Probe(probe.direction)], calls)
        for each in wrong:
            self._blame.plain_call(each.call, each.balance)
        self._close(upstream([call for call in calls if call not in resolutions], self._open))
        bench.meter.flows = {}

    def _narrow_the_whole(self, probe: Probe, gap: float, step: float) -> None:
        bench = self._bench

        def gap_of(part: list[Trained]) -> float:
            moves = {each: self._moves[each] for each in part}
            slope = bench.slope(bench.meter.read(moves, step), step)
            return self._wide_claim(moves) - slope.value

        claimed = self._wide_claim(probe.direction)
        if self._is_a_true_slope(probe.direction, claimed, gap):
            return
        worst = _halved(self._open, gap_of)
        measured = self._measured(worst)
        if measured and abs(measured[1].factor - 1) <= self._balances.limit:
            return
        is_blamed = measured and self._blame.slope(*measured, is_unsynced=worst in self._replicas.unsynced)
        if not is_blamed:
            self.proof.unsettled = [each.name for each in self._open]


def _halved(suspects: list[Trained], gap_of: Callable[[list[Trained]], float]) -> Trained:
    """Returns a parameter with a large part of a gap that adds up over them."""
    gap = gap_of(suspects) if len(suspects) > 1 else 0.0
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        part = gap_of(first)
        suspects, gap = (first, part) if abs(part) > abs(gap - part) else (second, gap - part)
    return suspects[0]
