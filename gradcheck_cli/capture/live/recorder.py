"""Writes each call to a log, makes it, and writes down how it ended."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import torch

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import CapturedCall, Ending, Key, PytestItem
from gradcheck_cli.capture.live.ambient import restore_generators, save_generators
from gradcheck_cli.capture.live.describing import describe
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.shipping import pack_values
from gradcheck_cli.capture.live.stack import line_in_test, user_stack

# A long loop over a large model must not fill the disk. Later calls are rerun instead.
_PAYLOAD_BYTES = 2**30


class Recorder:
    def __init__(self, log: CallLog) -> None:
        self.log, self._origin = log, log.origin
        self._made: Counter[str] = Counter()
        self._room = _PAYLOAD_BYTES

    def next_key(self) -> Key:
        """Returns the key of the call that is on the stack now."""
        test = self._origin if isinstance(self._origin, PytestItem) else None
        site = (test and line_in_test(test.function_name, test.file)) or user_stack()[0]
        self._made[site] += 1
        return Key(site, self._made[site])

    def skip(self, key: Key) -> bool:
        """Whether an earlier run answered this call with True. If so, the generators move on as they did."""
        ending = self.log.ending(key)
        if ending is None or (ending.failed and not ending.waved_through):
            return False
        if ending.generators:
            restore_generators(ending.generators)
        return True

    def begin(self, call: LiveCall, key: Key) -> Record:
        try:
            described = describe(call, key, self.log.path(key, "payload") if self._room > 0 else None)
        except Exception as error:  # the user's code must not see it
            reason = f"gradcheck-doctor itself failed to record this call: {type(error).__name__}: {error}"
            described = CapturedCall(key, call.stock_check, kind=key.site, obstacle=reason)
        self._room -= described.payload.stat().st_size if described.payload else 0
        record = Record(self._made.total(), described)
        # A rerun has to arrive at the same inputs even where no generator that we know of made them.
        with suppress(Exception):
            self.log.path(key, "inputs").write_bytes(pack_values(call.tensors))
        self.log.write(record)
        return record

    def end(self, record: Record, error: BaseException | None, *, waved_through: bool = False) -> Record:
        ending = Ending("pass") if error is None else Ending.raised(type(error).__name__, str(error))
        generators = None if ending.spoils_process else save_generators()
        record = replace(record, ending=replace(ending, waved_through=waved_through, generators=generators))
        self.log.write(record)
        return record


def attempt(call: LiveCall, catching: tuple[type[BaseException], ...]) -> BaseException | None:
    """Runs torch's check and returns what it raised. Restores the input that a failure leaves shifted."""
    __tracebackhide__ = True
    shifted = [tensor for tensor in call.tensors if tensor.requires_grad and tensor.layout == torch.strided]
    before = [tensor.detach().clone() for tensor in shifted]
    try:
        call.run_stock(raise_exception=True)
    except catching as error:
        for tensor, values in zip(shifted, before, strict=True):
            with suppress(RuntimeError):  # stock refused its strides, or the device is lost
                tensor.data.copy_(values)
        return error
    return None
