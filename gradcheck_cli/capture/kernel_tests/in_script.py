"""Judges the kernel tests of a watched script, from inside its process."""

from __future__ import annotations

import atexit
import concurrent.futures.process  # noqa: F401 (torch's compiler needs it, and Python refuses it at exit)
import sys
import traceback
import unittest
from collections import Counter
from dataclasses import replace
from typing import Any

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import CapturedCall, Key, Script
from gradcheck_cli.capture.live.recorder import record_for_probes
from gradcheck_cli.capture.watch.later_checks import may_check_later
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.system.environment import driver_variables
from gradcheck_cli.tape.recording import Tape
from gradcheck_cli.torch_internals.graph import surround


class KernelWatch:
    """A script is one test, unless it runs unittest's cases. Each is judged as it ends."""

    def __init__(self, log: CallLog, script: Script) -> None:
        self._log, self._script = log, script
        self._tape = Tape()
        self._made: Counter[str] = Counter()

    def install(self) -> None:
        self._tape.start()
        surround(sys, "excepthook", self._on_uncaught)
        for name in ("addSuccess", "addFailure", "addError"):
            surround(unittest.TestResult, name, self._on_case)
        atexit.register(self._judge, None)

    def _on_uncaught(self, original: Any, kind: Any, error: BaseException, frames: Any) -> None:
        original(kind, error, frames)
        if self._judge(error):
            self._log.folder.write(COMMAND, "more", may_check_later(traceback.walk_tb(frames)))

    def _on_case(self, original: Any, result: Any, case: Any, *raised: Any) -> Any:
        self._judge(raised[0][1] if raised else None)
        return original(result, case, *raised)

    def _judge(self, error: BaseException | None) -> bool:
        """Writes down what the tape shows, and starts another. Returns whether that explains the error."""
        tape, self._tape = self._tape, Tape()
        tape.stop()
        try:
            if tape.gave_up:
                self._log.folder.write(COMMAND, "gave-up", tape.gave_up)
            return bool(tape.calls) and self._write_drafts(tape, error)
        except Exception:
            traceback.print_exc()
            self._log.folder.mark(COMMAND, "broken")
            return False
        finally:
            self._tape.start()

    def _write_drafts(self, tape: Tape, error: BaseException | None) -> bool:
        from gradcheck_cli.capture.kernel_tests.examining import examine  # which imports every probe

        def plan_for(name: str) -> OpPlan:
            plan = self._script.adapt(
                OpPlan(name, OpSource(), op_names=(name, *name.split("+"))), failed=True
            )
            return replace(plan, reproduce=self._script.command(None))

        checks = [record for record in self._log.records() if not record.draft]
        if any(record.ending and record.ending.failed for record in checks):
            error = None  # which is then the check's
        with protected(self._log.folder.path):
            examined = examine(tape, error, plan_for, all_of_it=True)
        # A script that calls gradcheck has chosen what is to be held to finite differences.
        examined = [each for each in examined if not checks or "reference" in each.draft.result.checked]
        for each in examined:
            site = each.draft.result.declared_at or self._script.program.target
            self._made[site] += 1
            key = Key(site, self._made[site])
            record = Record(0, CapturedCall(key, "gradcheck"))
            if each.call:
                record = record_for_probes(self._log, each.call, key, self._log.folder.path)
            self._log.write(replace(record, position=self._made.total(), draft=each.draft))
            self._log.folder.write(COMMAND, "driver", driver_variables())
        return any(each.draft.is_about_failure for each in examined)
