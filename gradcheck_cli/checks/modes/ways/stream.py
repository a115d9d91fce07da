"""A side stream. A kernel that is launched on the default stream then runs too early, or too late."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.modes.ways.base import ResultPair, Subject, Way
from gradcheck_cli.numerics.rerounding import shaken
from gradcheck_cli.ops.tensors import copies_of
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.torch_internals.modes import keep_stream_busy

# Takes tensors, their stale copies and the seconds to wait, just before the forward or the backward.
Delay = Callable[[Sequence[Tensor], Sequence[Tensor], float], None]

_STALE = 0.25  # relative; far beyond rounding, and it keeps each number's sign
_LEAST_WAIT = 0.05  # seconds
_MOST_WAIT = 2.0
_WAIT_FACTOR = 4  # times the op's own duration, so that all its launches fall within the wait


def stream_ways(subject: Subject) -> Iterator[Way]:
    when = "the op runs on a side stream"
    yield Way("early", f"{when}, behind pending work", partial(_on_side_stream, subject, _arrive_late))
    # An op that waits for its own stream, as .item() does, has no pending work left to overtake.
    yield Way(
        "late", f"{when} while the default one is busy", partial(_on_side_stream, subject, _block_default)
    )


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _arrive_late(tensors: Sequence[Tensor], stale: Sequence[Tensor], seconds: float) -> None:
    """Leaves stale numbers in the tensors, until the current stream has waited and put theirs back."""
    pairs = [(_bytes_of(a), _bytes_of(b)) for a, b in zip(tensors, stale, strict=True) if a.is_cuda]
    own = [target.clone() for target, _ in pairs]
    for target, old in pairs:
        target.copy_(old)
    torch.cuda.synchronize()
    keep_stream_busy(seconds)
    for (target, _), values in zip(pairs, own, strict=True):
        target.copy_(values)


def _block_default(tensors: Sequence[Tensor], stale: Sequence[Tensor], seconds: float) -> None:
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):
        keep_stream_busy(seconds)


def _on_side_stream(subject: Subject, delay: Delay) -> ResultPair:
    plain, stale = subject.pinning(subject.call), shaken(subject.tensors, _STALE, subject.seed, zeros=False)
    cotangents = subject.cotangents

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        delay(tensors, stale, seconds)
        return plain(*tensors)

    def pull(outputs: Sequence[Tensor], inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor]:
        delay(given, [old.neg_() for old in copies_of(given)], seconds)
        return pull_back(outputs, inputs, given)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # This fills the stream's pool of memory with other results, and shows how long the launches take.
        started = time.monotonic()
        subject.at(stale).runs_finitely()
        seconds = min(max(_LEAST_WAIT, _WAIT_FACTOR * (time.monotonic() - started)), _MOST_WAIT)
        try:
            got = subject.run(call, subject.tensors, cotangents, pull=pull)
        finally:
            torch.cuda.synchronize()
    return subject.pair(got)
