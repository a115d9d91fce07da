"""The checks of one test: made as usual, recorded, and diagnosed when its report is."""

from __future__ import annotations

import functools
import shutil
from dataclasses import replace

from torch.autograd.gradcheck import GradcheckError

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import Key, PytestItem
from gradcheck_cli.capture.grouping import diagnose_in_groups
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.recorder import Recorder, attempt
from gradcheck_cli.capture.testing.diagnoses import Diagnoses
from gradcheck_cli.model import OpResult


class Checks:
    def __init__(self, log: CallLog, item: PytestItem, diagnoses: Diagnoses, *, allow_harmless: bool) -> None:
        self._log, self._item, self._diagnoses = log, item, diagnoses
        self._allow_harmless = allow_harmless
        self._results: dict[Key, OpResult] = {}
        self._reported: set[Key] = set()

    @functools.cached_property
    def _recorder(self) -> Recorder:
        # On first use, since most tests make no check.
        return Recorder(CallLog.open(self._log.folder, self._item))

    def handle(self, call: LiveCall) -> bool:
        __tracebackhide__ = True
        record = self._recorder.begin(call, self._recorder.next_key())
        # pytest's own skips and timeouts are no Exceptions, and must not look like a crash later.
        error = attempt(call, (BaseException,))
        record = self._recorder.end(record, error)
        if error is None:
            return True
        if not isinstance(error, GradcheckError):
            raise error
        if self._allow_harmless and self._diagnose(record).defect is False:
            assert record.ending is not None
            self._log.write(replace(record, ending=replace(record.ending, waved_through=True)))
            return True
        if call.options["raise_exception"]:
            raise error
        return False

    def _diagnose(self, record: Record) -> OpResult:
        key = record.call.key
        if key not in self._results:
            self._results[key] = self._diagnoses.of(self._log, record)
        return self._results[key]

    def results(self, *, failing: bool, passing: bool) -> list[OpResult]:
        """Diagnoses the calls since the last report: `failing` ones, `passing` ones, and any let through."""
        records = [record for record in self._log.records() if record.call.key not in self._reported]
        self._reported.update(record.call.key for record in records)
        wanted = [
            record
            for record in records
            if record.ending
            and (record.ending.waved_through or (failing if record.ending.failed else passing))
        ]
        return diagnose_in_groups(wanted, lambda sample: map(self._diagnose, sample))

    def close(self) -> None:
        shutil.rmtree(self._log.folder, ignore_errors=True)
