"""Records each gradcheck call, with a way to get it back later: a pickle, a snapshot, or both."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch.autograd.gradcheck import GradcheckError

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import CapturedCall, Ending, Key, PytestItem
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.grouping import ALL_UP_TO, MOST_SAMPLED
from gradcheck_cli.capture.live import snapshot
from gradcheck_cli.capture.live.describing import describe
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.parameters import with_nested
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.system.frames import line_in_test, user_stack

# A long loop over a large model must fill neither the disk nor the memory.
_PAYLOAD_BYTES = 2**30
_MOST_SNAPSHOTS = 32
_SECONDS_TO_START_A_FORK = 10.0
_SLOWDOWN_IN_A_FORK = 3.0


class Recorder:
    """Logs one script's or test's calls. For each, call `begin`, make the check, then `end` and `keep`."""

    def __init__(self, log: CallLog, diagnoses: Diagnoses, *, keeps_passing: bool) -> None:
        """`keeps_passing` says that calls which pass may be diagnosed too."""
        self.log, self._origin, self._diagnoses = log, log.origin, diagnoses
        self._keeps_passing = keeps_passing
        self._made: Counter[str] = Counter()
        self._passed: defaultdict[str, list[str]] = defaultdict(list)  # the variants of each kind of call
        self._kinds_with_defect: set[str] = set()
        self._room, self._snapshots = _PAYLOAD_BYTES, 0
        self._began_at = 0.0

    def next_key(self) -> Key:
        """Returns the key of the call that is on the stack now."""
        test = self._origin if isinstance(self._origin, PytestItem) else None
        site = (test and line_in_test(test.function_name, test.file)) or user_stack()[0]
        self._made[site] += 1
        return Key(site, self._made[site])

    def skip(self, key: Key) -> bool:
        """Whether an earlier run has made this call. If so, the generators move on as they did."""
        if (ending := self.log.ending(key)) and ending.generators:
            restore_generators(ending.generators)
        return ending is not None

    def begin(self, call: LiveCall, key: Key) -> Record:
        """Saves the call before it is made, since making it may kill the process."""
        try:
            call = with_nested(call)
            described = describe(call, key, self.log.path(key, "payload") if self._room > 0 else None)
        except Exception as error:  # the user's code must not see it
            reason = f"gradcheck-doctor itself failed to record this call: {type(error).__name__}: {error}"
            described = CapturedCall(key, call.stock_check, kind=key.site, obstacle=reason)
        self._room -= described.payload.stat().st_size if described.payload else 0
        record = Record(self._made.total(), described)
        if not described.payload or self._is_sampled(described):
            record = self._with_snapshot(record, call)
        self.log.write(record)
        self._began_at = time.monotonic()
        return record

    def _is_sampled(self, call: CapturedCall) -> bool:
        """Whether the call may be diagnosed even if it passes."""
        earlier = self._passed[call.kind]
        return self._keeps_passing and (len(earlier) < ALL_UP_TO or call.variant not in earlier)

    def _with_snapshot(self, record: Record, call: LiveCall) -> Record:
        """Returns the record with a fork that holds the call, where there is room for one and it can be."""
        address = self.log.path(record.call.key, "snapshot")
        if record.snapshot or record.call.obstacle or self._snapshots >= _MOST_SNAPSHOTS:
            return record
        if not snapshot.take(call, address, self._diagnoses.root):
            return record
        self._snapshots += 1
        return replace(record, snapshot=address)

    def _without_snapshot(self, record: Record) -> Record:
        if record.snapshot:
            snapshot.release(record.snapshot)
            self._snapshots -= 1
        return replace(record, snapshot=None)

    def end(self, record: Record, error: BaseException | None, *, reported_as_passed: bool = False) -> Record:
        """Writes down how the check ended."""
        ending = Ending("pass") if error is None else Ending.raised(type(error).__name__, str(error))
        generators = None if ending.spoils_process else save_generators()
        record = replace(
            record, ending=replace(ending, reported_as_passed=reported_as_passed, generators=generators)
        )
        self.log.write(record)
        return record

    def keep(self, record: Record, call: LiveCall) -> Record:
        """Keeps a way to diagnose the call later. Where no other process can have it, diagnoses it now."""
        described, ending, seconds = record.call, record.ending, time.monotonic() - self._began_at
        assert ending is not None
        call = call if described.obstacle else with_nested(call)
        if ending.failed:
            is_wanted, is_urgent = True, described.kind not in self._kinds_with_defect
        else:
            is_wanted = self._is_sampled(described)
            is_urgent = len(set(self._passed[described.kind])) < MOST_SAMPLED and not described.payload
            self._passed[described.kind].append(described.variant)
        patience = _SECONDS_TO_START_A_FORK + _SLOWDOWN_IN_A_FORK * seconds
        if not is_wanted:
            record = self._without_snapshot(record)
        elif described.payload:
            record = self._with_snapshot(record, call)
        elif record.snapshot and not snapshot.works(record.snapshot, ending, patience):
            record = self._without_snapshot(record)
        # A pickle cannot carry the state of native code.
        needs_original = not record.snapshot and (not described.payload or described.is_native)
        is_possible = not ending.spoils_process and not self.log.folder.ran_out_of_room
        if is_wanted and is_urgent and needs_original and is_possible:
            record = self._diagnosed_here(record, call)
        self.log.write(record)
        return record

    def _diagnosed_here(self, record: Record, call: LiveCall) -> Record:
        from gradcheck_cli.capture.live.in_process import InProcessRoute  # which imports every probe

        note = f"The function {record.call.why_no_copy}, and a fork of your process cannot run it."
        route = InProcessRoute(call, note, lambda: protected(self._diagnoses.root))
        result = self._diagnoses.of(self._origin, record, route)
        if result.defect:
            self._kinds_with_defect.add(record.call.kind)
        return replace(record, result=result)


def record_for_probes(log: CallLog, call: LiveCall, key: Key, root: Path) -> Record:
    """Returns a way for workers to get a call that the user has not made: a fork, a pickle, or both."""
    address = log.path(key, "snapshot")
    has_snapshot = snapshot.take(call, address, root)
    described = describe(call, key, log.path(key, "payload"), ())
    return Record(0, described, Ending("pass"), address if has_snapshot else None)


def run_check(call: LiveCall, catching: tuple[type[BaseException], ...]) -> BaseException | None:
    """Runs torch's check and returns what it raised. Restores the input that a failure leaves shifted."""
    __tracebackhide__ = True
    shifted = [tensor for tensor in call.tensors if tensor.requires_grad and tensor.layout == torch.strided]
    before = [tensor.detach().clone() for tensor in shifted]
    try:
        call.run_stock(raise_exception=True)
    except catching as error:
        for tensor, values in zip(shifted, before, strict=True):
            with suppress(RuntimeError):  # gradcheck refused its strides, or the device is lost
                tensor.data.copy_(values)
        return error
    return None


def true_answer(call: LiveCall, error: BaseException | None) -> bool:
    """Returns or raises what torch's check would have."""
    __tracebackhide__ = True
    if error is not None and (call.options["raise_exception"] or not isinstance(error, GradcheckError)):
        raise error
    return error is None
