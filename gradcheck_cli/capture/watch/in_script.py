"""Records the checks that a watched script makes, from inside its process."""

from __future__ import annotations

import atexit
import resource
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import Script
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.kernel_tests.in_script import KernelWatch
from gradcheck_cli.capture.live.hook import LiveCall, intercepting
from gradcheck_cli.capture.live.recorder import Recorder, attempt, true_answer
from gradcheck_cli.capture.watch.later_checks import may_check_later
from gradcheck_cli.isolation.messages import Stage
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.supervision.resident import Resident
from gradcheck_cli.system.environment import driver_variables

_NEVER_CLOSED = ExitStack()


class _Watcher:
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
        """Returns the error that the script is to get."""
        self._resident.pass_safe_point()
        self._note_driver_variables()
        key, keep_going = self._recorder.next_key(), self._script.keep_going
        if self._recorder.skip(key):
            return None
        record = self._recorder.begin(call, key)
        watched = replace(call, function=self._beating(call.function, "forward"))
        with mock.patch.object(torch.autograd, "grad", self._beating(torch.autograd.grad, "backward")):
            error = attempt(watched, (Exception, SystemExit))
        self._pulse.enter("load")
        record = self._recorder.end(record, error, waved_through=keep_going and error is not None)
        ending = self._recorder.keep(record, call).ending
        if error is None or not keep_going:
            self._folder.write(COMMAND, "more", error is not None and may_check_later())
            return error
        print(f"{key.name}: {call.stock_check} failed. The script goes on as if it passed.", file=sys.stderr)
        if ending and ending.spoils_process:  # the GPU is lost to this process, so the next skips the call
            self._folder.mark(COMMAND, "spoiled")
            self._resident.stay_stopped()
        return None


def watch(resident: Resident) -> None:
    """Takes over torch's checks, as soon as the script has imported torch."""
    script = resident.folder.read(COMMAND, "origin")
    # Stock gives this for every call, and the report says whether the dtype is to blame.
    warnings.filterwarnings("ignore", "Input #.* is not a double precision")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Never left, since threads and exit handlers may make checks after the script's last line.
    _NEVER_CLOSED.enter_context(intercepting(_Watcher(resident, script).handle))
    KernelWatch(CallLog(resident.folder), script).install()
