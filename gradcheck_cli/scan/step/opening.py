"""Brings the calls inside compiled functions and checkpoints into the open, by recording a replay of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from gradcheck_cli.scan.live.ledger import Ledger
from gradcheck_cli.scan.step.records import HOLE, StepRecord, is_hole
from gradcheck_cli.scan.step.replaying import Observer, StepReplay
from gradcheck_cli.scan.step.tape import StepTape, is_compiled, is_region
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import Call, Value, slice_behind


class _Opener(Observer):
    def __init__(self, ledger: Ledger, tape: StepTape) -> None:
        self._ledger, self._tape = ledger, tape

    @contextmanager
    def around(self, call: Call) -> Iterator[None]:
        self._tape.origin = None if is_region(call) else call.origin
        # The custom ops that the compiler hid are met for the first time.
        with self._ledger.watching() if is_compiled(call) else nullcontext():
            yield
        self._tape.origin = call.origin


def opened(ledger: Ledger, replay: StepReplay) -> StepRecord:
    """Returns the same step with no such regions. Its losses keep the script's own results."""
    record, tape = replay.record, StepTape(ledger, lambda _: True, opens=True)
    tape.start()
    try:
        with hooks.uncompiled(), replay.running(None, _Opener(ledger, tape), with_grad=True) as run:
            roots = tape.roots_of(run.losses)
    finally:
        tape.stop()
    if tape.gave_up:
        raise RuntimeError(tape.gave_up)
    if any(map(is_hole, slice_behind(roots, len(tape.calls)).sources)):
        raise RuntimeError(HOLE)
    values: dict[int, list[Value]] = {}
    for value in dict.fromkeys(each for call in tape.calls for each in (*call.inputs, *call.hidden)):
        values.setdefault(id(value.leaf), []).append(value)

    def in_the_open(old: list[Value]) -> list[Value]:
        return [new for value in old if value in run.leaves for new in values.get(id(run.leaves[value]), ())]

    return replace(
        record,
        losses=[
            replace(loss, value=root, end=len(tape.calls))
            for loss, root in zip(record.losses, roots, strict=True)
        ],
        trained=[replace(each, values=in_the_open(each.values)) for each in record.trained],
    )
