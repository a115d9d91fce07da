"""The gradcheck calls of one test."""

from __future__ import annotations

import functools
import shutil
from dataclasses import replace

from torch.autograd.gradcheck import GradcheckError

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import Key, PytestItem
from gradcheck_cli.capture.grouping import diagnose_in_groups
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.recorder import Recorder, run_check, true_answer
from gradcheck_cli.capture.plugin.settings import PluginState
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.system.disk import DiskFull


class Checks:
    """Records one test's gradcheck calls, and diagnoses those that its report needs."""

    def __init__(self, log: CallLog, item: PytestItem, state: PluginState) -> None:
        self._log, self._item, self._settings, self._diagnoses = log, item, state.settings, state.diagnoses
        self._time_limit, self._baseline = state.time_limit, state.baseline
        self._results: dict[Key, OpResult] = {}
        self._reported: set[Key] = set()

    @functools.cached_property
    def _recorder(self) -> Recorder:
        # On first use, since most tests make no check.
        log = CallLog.open(self._log.folder.path, self._item)
        return Recorder(log, self._diagnoses, keeps_passing=self._settings.may_fail_passing)

    def handle(self, call: LiveCall) -> bool:
        """Makes the check in torch's place, and returns or raises its answer unless that is excused."""
        __tracebackhide__ = True
        with self._time_limit.paused():
            record = self._recorder.begin(call, self._recorder.next_key())
        # pytest's own skips and timeouts are no Exceptions, and must not look like a crash later.
        error = run_check(call, (BaseException,))
        record = self._recorder.end(record, error)
        if isinstance(error, Exception | None):
            with self._time_limit.paused():
                record = self._recorder.keep(record, call)
        if error is not None and self._is_excused(record, error):
            assert record.ending is not None
            self._log.write(replace(record, ending=replace(record.ending, reported_as_passed=True)))
            return True
        return true_answer(call, error)

    def _is_excused(self, record: Record, error: BaseException) -> bool:
        """Whether a failing check may pass: it is harmless and that is allowed, or it shows nothing new."""
        may_be_harmless = self._settings.allow_harmless and isinstance(error, GradcheckError)
        may_be_known = self._is_in_baseline(record) and isinstance(error, Exception)
        if not (may_be_harmless or may_be_known):
            return False
        with self._time_limit.paused():
            result = self._diagnose(record)
        [judged] = self._baseline.apply([result])
        return judged.defect is False and (may_be_harmless or bool(judged.allowed))

    def _is_in_baseline(self, record: Record) -> bool:
        return self._baseline.knows(self._item.identity_of(record.call.identity))

    def _diagnose(self, record: Record) -> OpResult:
        key = record.call.key
        if key not in self._results:
            self._results[key] = self._diagnoses.of(self._item, record)
        return self._results[key]

    def results(self, *, failing: bool, passing: bool, known: bool, is_subtest: bool) -> list[OpResult]:
        """Diagnoses the calls since the last report that were let through, and those asked for.

        `known` asks for the passing calls that the baseline holds, whose findings may be gone.
        """
        if "_recorder" in vars(self) and self._log.folder.ran_out_of_room:
            raise DiskFull
        records = [record for record in self._log.records() if record.call.key not in self._reported]

        def is_wanted(record: Record) -> bool:
            if record.ending and record.ending.failed:
                return failing or record.ending.reported_as_passed
            return bool(record.ending) and (passing or (known and self._is_in_baseline(record)))

        wanted = list(filter(is_wanted, records))
        # A subtest's report leaves a check that failed before it for the test's own.
        self._reported.update(record.call.key for record in (wanted if is_subtest else records))
        return self._baseline.apply(diagnose_in_groups(wanted, lambda sample: map(self._diagnose, sample)))

    @property
    def has_failed(self) -> bool:
        endings = (record.ending for record in self._log.records())
        return any(ending and ending.failed and not ending.reported_as_passed for ending in endings)

    def close(self) -> None:
        shutil.rmtree(self._log.folder.path, ignore_errors=True)
