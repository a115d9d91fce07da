"""Diagnoses the calls in a test's log."""

from __future__ import annotations

import functools
import shlex
from dataclasses import replace

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import CapturedCall, Ending, PytestItem
from gradcheck_cli.capture.judging import judge, plan_for
from gradcheck_cli.capture.routes import CaptureSession, recorded_routes
from gradcheck_cli.model import OpResult


def identity_in_test(item: PytestItem, call: CapturedCall) -> str:
    # Not by the node's id, which depends on the root directory that pytest guesses from its arguments.
    return f"{item.selector}: {call.identity}"


class Diagnoses:
    """Diagnoses recorded calls. It starts its workers only once there is one."""

    @functools.cached_property
    def _session(self) -> CaptureSession:
        return CaptureSession(jobs=1)

    def of(self, log: CallLog, record: Record) -> OpResult:
        item, call, ending = log.origin, record.call, record.ending
        assert isinstance(item, PytestItem) and ending is not None
        flag = "--gradcheck-doctor" if ending.failed else "--gradcheck-doctor-all"
        flags = [flag, *item.options.flags("--gradcheck-doctor-")]
        if item.options.budget:
            self._session.wait_until_ready()
        plan = plan_for(call, call.key.name, shlex.join(["pytest", *flags, item.selector]))
        plan = item.options.apply(plan)
        result = judge(plan, call, ending, *recorded_routes(self._session, log, call))
        return replace(result, identity=identity_in_test(item, call))

    def of_fatal_calls(self, log: CallLog) -> list[OpResult]:
        """Diagnoses the calls that a process was making when it died."""
        ending = Ending("crash", "pytest's process died")
        fatal = [replace(record, ending=ending) for record in log.records() if record.ending is None]
        return [self.of(log, record) for record in fatal]

    def close(self) -> None:
        if "_session" in vars(self):
            self._session.close()
