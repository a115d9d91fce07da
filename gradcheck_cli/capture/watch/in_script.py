"""Runs inside a watched script: records its gradcheck calls, and judges its kernel tests."""

from __future__ import annotations

import atexit
import concurrent.futures.process  # noqa: F401 (torch's compiler needs it, and Python refuses it at exit)
import resource
import sys
import traceback
import unittest
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import CapturedCall, Key, Script
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.live.hook import LiveCall, intercepting
from gradcheck_cli.capture.live.recorder import Recorder, record_for_probes, run_check, true_answer
from gradcheck_cli.capture.watch.later_checks import may_check_later
from gradcheck_cli.isolation.messages import Stage
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.supervision.resident import Resident
from gradcheck_cli.system.environment import driver_variables
from gradcheck_cli.tape.recording import Tape
from gradcheck_cli.torch_internals.graph import surround

_NEVER_CLOSED = ExitStack()


class _Gradchecks:
    """Records and makes each of the script's checks.

    The pulse is at "load" between checks and beats during one, so that a hang in a check can be told.
    """

    def __init__(self, resident: Resident, script: Script) -> None:
        self._resident, self._folder, self._script = resident, resident.folder, script
        diagnoses = Diagnoses(self._folder.path)
        atexit.register(diagnoses.close)
        self._recorder = Recorder(CallLog(self._folder), diagnoses, keeps_passing=True)
        self._pulse = Pulse(self._folder.file(COMMAND, "pulse"))
        self._driver_has_started = False

    def _note_driver_variables(self) -> None:
        if not self._driver_has_started:  # after which it heeds no change
            self._folder.write(COMMAND, "driver", driver_variables())
            self._driver_has_started = torch.cuda.is_initialized()

    def _beating(self, function: Callable[..., Any], stage: Stage) -> Callable[..., Any]:
        def beating(*args: Any, **kwargs: Any) -> Any:
            self._pulse.enter(stage)
            return function(*args, **kwargs)

        return beating

    def handle(self, call: LiveCall) -> bool:
        with self._resident.owning_failures():
            error = self._make(call)
        return true_answer(call, error)

    def _make(self, call: LiveCall) -> BaseException | None:
        """Makes the check, and returns the error that the script is to get."""
        self._resident.pass_safe_point()
        self._note_driver_variables()
        key, keep_going = self._recorder.next_key(), self._script.keep_going
        if self._recorder.skip(key):
            return None
        record = self._recorder.begin(call, key)
        watched = replace(call, function=self._beating(call.function, "forward"))
        with mock.patch.object(torch.autograd, "grad", self._beating(torch.autograd.grad, "backward")):
            error = run_check(watched, (Exception, SystemExit))
        self._pulse.enter("load")
        record = self._recorder.end(record, error, reported_as_passed=keep_going and error is not None)
        ending = self._recorder.keep(record, call).ending
        if error is None or not keep_going:
            self._folder.write(COMMAND, "more", error is not None and may_check_later())
            return error
        print(f"{key.name}: {call.stock_check} failed. The script goes on as if it passed.", file=sys.stderr)
        if ending and ending.spoils_process:  # the GPU is lost to this process, so the next skips the call
            self._folder.mark(COMMAND, "spoiled")
            self._resident.stay_stopped()
        return None


class _KernelTests:
    """Records the script on a tape and judges its kernels: at its end, or as each unittest case ends."""

    def __init__(self, log: CallLog, script: Script) -> None:
        self._log, self._folder, self._script = log, log.folder, script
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
            self._folder.write(COMMAND, "more", may_check_later(traceback.walk_tb(frames)))

    def _on_case(self, original: Any, result: Any, case: Any, *raised: Any) -> Any:
        self._judge(raised[0][1] if raised else None)
        return original(result, case, *raised)

    def _judge(self, error: BaseException | None) -> bool:
        """Writes down what the tape shows, and starts another. Returns whether that explains the error."""
        tape, self._tape = self._tape, Tape()
        tape.stop()
        try:
            if tape.gave_up:
                self._folder.write(COMMAND, "gave-up", tape.gave_up)
            return bool(tape.calls) and self._write_drafts(tape, error)
        except Exception:  # the script goes on, since it may be exiting
            traceback.print_exc()
            self._folder.mark(COMMAND, "broken")
            return False
        finally:
            self._tape.start()

    def _adapt(self, plan: OpPlan) -> OpPlan:
        return replace(self._script.adapt(plan, failed=True), reproduce=self._script.command(None))

    def _write_drafts(self, tape: Tape, error: BaseException | None) -> bool:
        """Logs what each kernel on the tape has shown. Returns whether one of them explains the error."""
        from gradcheck_cli.capture.kernel_tests.examining import examine  # which imports every probe

        checks = [record for record in self._log.records() if not record.draft]
        if any(record.ending and record.ending.failed for record in checks):
            error = None  # which is then the check's
        with protected(self._folder.path):
            examined = examine(tape, error, self._adapt, thorough=True)
        # A script that calls gradcheck has chosen what is to be held to finite differences.
        examined = [each for each in examined if not checks or "reference" in each.draft.result.checked]
        for each in examined:
            site = each.draft.result.declared_at or self._script.program.target
            self._made[site] += 1
            key = Key(site, self._made[site])
            record = Record(0, CapturedCall(key, "gradcheck"))
            if each.call:
                record = record_for_probes(self._log, each.call, key, self._folder.path)
            self._log.write(replace(record, position=self._made.total(), draft=each.draft))
            self._folder.write(COMMAND, "driver", driver_variables())
        return any(each.draft.is_about_failure for each in examined)


def watch(resident: Resident) -> None:
    """Takes over torch's checks and starts the tape, as soon as the script has imported torch."""
    script = resident.folder.read(COMMAND, "origin")
    # Stock gives this for every call, and the report says whether the dtype is to blame.
    warnings.filterwarnings("ignore", "Input #.* is not a double precision")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Never left, since threads and exit handlers may make checks after the script's last line.
    _NEVER_CLOSED.enter_context(intercepting(_Gradchecks(resident, script).handle))
    _KernelTests(CallLog(resident.folder), script).install()
