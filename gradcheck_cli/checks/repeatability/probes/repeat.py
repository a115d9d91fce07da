"""Calls the op again and again on the same inputs, with dense cotangents so that sums collide."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.repeatability.data import Fingerprint, Repeat, Repeats, Trace
from gradcheck_cli.isolation.messages import Point, Spread
from gradcheck_cli.numerics.calls import CallResults, CallRunner, attempt, worst
from gradcheck_cli.numerics.cancellation import with_cancellation
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.ops.flat_op import FlatOp
from gradcheck_cli.ops.generators import entropy_reads, generator_states
from gradcheck_cli.ops.tensors import as_real, copies_of, random_signed
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.tolerances import GROSS_ERROR, TRIES_IN_A_ROW, noise_bound

_FINGERPRINT_SUMS = 64
_NOISE_RUNS = 8
_MOST_EXTRA_RUNS = 500
_NUMBERS_IN_EXTRA_RUNS = 2**24


def _is_gross(spread: Spread | None) -> bool:
    return spread is not None and spread.is_gross


def _other_inputs(worker: WorkerState, point: Point, flat: FlatOp) -> list[Tensor]:
    """Returns valid inputs of the same shapes: the next seed's, or else these ones changed a little."""
    mine = flat.tensors
    theirs = worker.flat_op(replace(point, seed=point.seed + 1).wrapped(pinned=False)).tensors
    others = copies_of([*theirs, *mine[len(theirs) :]])
    pairs = list(zip(mine, others, strict=False))
    alike = len(others) == len(mine) and all(a.shape == b.shape and a.dtype == b.dtype for a, b in pairs)
    if alike and not all(torch.equal(a, b) for a, b in pairs if a.requires_grad):
        return others
    return nudged(mine, GROSS_ERROR, point.seed)


class _Repeater:
    """Makes one call, and measures how far later ones on the same inputs differ from it."""

    def __init__(self, worker: WorkerState, point: Point) -> None:
        self.worker, self.point = worker, point
        self.runner = CallRunner(worker.op_at(point), point.seed)
        self.threads = max(2, worker.threads)  # one thread cannot race
        torch.set_num_threads(self.threads)
        self.first = self.runner.call()
        self.single_precision_values = True
        self.runs, self.gross_runs, self.forward_varies = 1, 0, False

    def spread(self, calls: Iterable[CallResults]) -> Spread | None:
        """Returns the worst difference of these calls from the first."""
        first = self.first
        spreads: list[Spread | None] = [None for _ in first.results]
        for call in calls:
            found = self.runner.spreads(first, call)
            self.gross_runs += any(map(_is_gross, found))
            self.forward_varies |= any(found[: len(first.outputs)])
            pairs = zip(spreads, found, strict=True)
            spreads = [max(filter(None, pair), key=lambda s: s.size, default=None) for pair in pairs]
        if not any(spreads):
            return None
        varying = [
            as_real(r) for r, spread in zip(first.results, spreads, strict=True) if spread and r is not None
        ]
        self.single_precision_values &= all(
            r.any() and torch.equal(r.float().to(r.dtype), r) for r in varying
        )
        return worst(self._weighed(spreads))

    def _weighed(self, spreads: list[Spread | None]) -> list[Spread | None]:
        """Returns the spreads, measured against the terms that cancel in them if one seems gross."""
        return (
            with_cancellation(self.runner, self.first, spreads) if any(map(_is_gross, spreads)) else spreads
        )

    def repeated(self, runs: int, *, persist: bool = False) -> Spread | None:
        """Returns the spread of the runs. `persist` adds many, for a rare difference."""
        numbers = sum(result.numel() for result in self.first.results if result is not None)
        extra = min(_MOST_EXTRA_RUNS, _NUMBERS_IN_EXTRA_RUNS // max(1, numbers)) if persist else 0
        self.runs += runs + extra
        return self.spread(itertools.chain((self.runner.call() for _ in range(runs)), self._extremes(extra)))

    def _extremes(self, runs: int) -> Iterator[CallResults]:
        """Yields each entry's least and greatest value over the runs. Comparing each would wait for a GPU."""
        ends: list[CallResults] = []
        for _ in range(runs):
            call = self.runner.call()
            ends = ends or [call, copy.deepcopy(call)]
            for new, low, high in zip(call.results, *(end.results for end in ends), strict=True):
                if new is None or low is None or high is None or new.shape != low.shape:
                    yield call
                    break
                torch.minimum(as_real(low), as_real(new), out=as_real(low))
                torch.maximum(as_real(high), as_real(new), out=as_real(high))
        yield from ends

    def interleaved(self) -> Spread | None:
        """Measures a call with another's forward before its backward, and that one's backward after."""
        runner, others = self.runner, _other_inputs(self.worker, self.point, self.runner.op.flat)
        torch.set_num_threads(self.threads)
        tensors = runner.op.fresh_tensors()
        outputs = runner.forward(tensors)
        attempt(lambda: runner.forward(others))
        values = [output.detach().clone() for output in outputs]
        inputs = [tensors[index] for index in runner.op.checked]
        gradients = runner.op.backward(outputs, inputs, copies_of(runner.cotangents))
        attempt(lambda: runner.call(copies_of(others)))
        return self.spread([CallResults(values, list(gradients))])

    def draws_system_noise(self) -> bool:
        """Whether the op reads entropy and never gives a value twice. Lost updates leave one of a few."""
        with entropy_reads() as reads:
            runs = [self.runner.forward(self.runner.op.fresh_tensors()) for _ in range(_NOISE_RUNS)]
        values = torch.stack(
            [torch.cat([as_real(o.detach()).flatten().double() for o in run]) for run in runs]
        )
        steps = values.sort(0).values.diff(dim=0) > noise_bound(self.runner.format.eps) * values.abs().amax(0)
        return reads() and bool(steps.any()) and bool((steps.all(0) == steps.any(0)).all())

    def threads_matter(self) -> bool:
        torch.set_num_threads(1)
        return any(map(_is_gross, self._weighed(self.runner.spreads(self.first, self.runner.call()))))


def repeat_calls(worker: WorkerState, request: Repeat) -> Repeats:
    """Measures repeats as they are, then with pinned generators, then with other calls in between."""
    repeater = _Repeater(worker, request.point)
    before = generator_states(worker.device)
    free = repeater.repeated(request.runs)
    if request.persist and free and not _is_gross(free):
        # Sums that reorder come from threads, and so would a race.
        free = max(free, repeater.repeated(0, persist=True) or free, key=lambda spread: spread.relative)
    after = generator_states(worker.device)
    generators = tuple(name for name in before if before[name] != after[name])
    runs, forward_varies, pinned = repeater.runs, repeater.forward_varies, free
    if _is_gross(free) or (generators and not free):
        # A rare difference may stay away from a few pinned runs by chance.
        rare = _is_gross(free) and 2 * repeater.gross_runs < runs
        repeater = _Repeater(worker, request.point.wrapped(pinned=True))
        pinned = repeater.repeated(request.runs, persist=rare)
        if rare and not generators and not forward_varies:
            pinned = free
    interleaved = repeater.interleaved()
    if _is_gross(interleaved) and not all(
        _is_gross(repeater.interleaved()) for _ in range(TRIES_IN_A_ROW - 1)
    ):
        # State would show on every try, so that was a rare race.
        if not _is_gross(pinned):
            free = pinned = interleaved
        interleaved = None
    return Repeats(
        request.point,
        runs,
        repeater.runner.format,
        free,
        pinned,
        generators,
        interleaved,
        repeater.threads_matter(),
        repeater.single_precision_values,
        forward_varies,
        system_noise=pinned is not None and pinned.stage == "forward" and repeater.draws_system_noise(),
    )


def _fingerprint(call: CallResults, weights: dict[int, Tensor]) -> Fingerprint:
    """Returns a few randomly signed sums of each result, for a process without torch to compare.

    `weights` keeps the signs from one call to the next, since drawing them takes longer than a call.
    """
    prints = []
    for result in call.results:
        values = as_real(torch.zeros(0) if result is None else result).flatten().double().nan_to_num(0, 0, 0)
        if len(values) not in weights:
            weights[len(values)] = random_signed(values, 0)
        values *= weights[len(values)].to(values.device)
        padded = torch.nn.functional.pad(values, (0, -len(values) % _FINGERPRINT_SUMS))
        prints.append(tuple(padded.view(-1, _FINGERPRINT_SUMS).sum(0).tolist()))
    return tuple(prints)


def trace(worker: WorkerState, request: Trace) -> tuple[Fingerprint, ...]:
    """Returns a fingerprint of each call in the request's order."""
    point = request.point.wrapped(pinned=False)
    flat = worker.flat_op(point)
    # The op's very first call must be on the inputs that the order begins with.
    tensors = {"A": list(flat.tensors), "B": _other_inputs(worker, point, flat)}
    flat = replace(flat, tensors=tuple(tensors[request.order[0]]))
    # The very first call counts too, since one that tunes or fills a cache may be the only wrong one. An op
    # that must be pinned has spent it on showing its generators.
    flat = worker.pin(flat, point.seed) if request.point.wrappers.pinned else flat
    runner = CallRunner(OpUnderTest(flat, worker.pulse), point.seed, keep_first=True)
    weights: dict[int, Tensor] = {}
    assert runner.first_call
    later = (runner.call(copies_of(tensors[name])) for name in request.order[1:])
    return tuple(_fingerprint(call, weights) for call in itertools.chain([runner.first_call], later))
