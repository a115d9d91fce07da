"""Runs the user's script as `python script` would, with every check recorded and answered with True."""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import Script
from gradcheck_cli.capture.live.hook import LiveCall, intercepting
from gradcheck_cli.capture.live.recorder import Recorder, attempt
from gradcheck_cli.environment import INHERITED_DRIVER_VARIABLES, driver_variables, set_driver_variables
from gradcheck_cli.messages import Stage
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.pulse import Pulse

_NEVER_CLOSED = ExitStack()


def run_script(script: Script) -> None:
    os.chdir(script.directory)
    path = Path(script.path).absolute()
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [script.path, *script.arguments]
    seed_generators(script.seed, idle_gpus=True)
    # By now a worker has opened and counted the script's GPUs, which it may choose from those it inherits.
    set_driver_variables(INHERITED_DRIVER_VARIABLES)
    # Not runpy, which changes argv and takes the module away while the script's threads may still need it.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


class _Watcher:
    """Records and makes each of the script's checks.

    The pulse is at "load" between checks and beats during one, so that a hang in a check can be told.
    """

    def __init__(self, log: CallLog) -> None:
        self._recorder = Recorder(log)
        self._pulse = Pulse(log.folder / "pulse")
        self._pulse.enter("load")
        self._driver_has_started = False

    def _note_driver_variables(self) -> None:
        if not self._driver_has_started:  # after which it heeds no change
            draft = self._recorder.log.folder / f"driver.{threading.get_ident()}"
            draft.write_text(json.dumps(driver_variables()))
            draft.replace(draft.with_suffix(""))
            self._driver_has_started = torch.cuda.is_initialized()

    def _beating(self, function: Callable[..., Any], stage: Stage) -> Callable[..., Any]:
        def beating(*args: Any, **kwargs: Any) -> Any:
            self._pulse.enter(stage)
            return function(*args, **kwargs)

        return beating

    def handle(self, call: LiveCall) -> bool:
        self._note_driver_variables()
        key = self._recorder.next_key()
        if self._recorder.skip(key):
            return True
        if self._recorder.log.ending(key):
            return call.run_stock()  # the script counts on its failure
        record = self._recorder.begin(call, key)
        watched = replace(call, function=self._beating(call.function, "forward"))
        with mock.patch.object(torch.autograd, "grad", self._beating(torch.autograd.grad, "backward")):
            error = attempt(watched, (Exception, SystemExit))
        self._pulse.enter("load")
        ending = self._recorder.end(record, error, waved_through=error is not None).ending
        if ending and ending.failed:
            print(
                f"{key.name}: {call.stock_check} failed. The script goes on as if it passed.", file=sys.stderr
            )
            if ending.spoils_process:
                # The GPU is lost to this process. The next one skips the call.
                signal.raise_signal(signal.SIGKILL)
        return True


def _end_with_supervisor(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _is_ours(error: Exception) -> bool:
    """Whether the watcher raised it. Arguments that stock would refuse are refused by `inspect`."""
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    return Path(innermost.filename).parent == Path(__file__).parent and innermost.name != "run_script"


def main() -> None:
    log = CallLog(Path(sys.argv[1]))
    script = log.origin
    assert isinstance(script, Script)
    threading.Thread(target=_end_with_supervisor, args=[int(sys.argv[2])], daemon=True).start()
    # Stock gives this for every call, and the report says whether the dtype is to blame.
    warnings.filterwarnings("ignore", "Input #.* is not a double precision")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Never left, since threads and exit handlers may make checks after the script's last line.
    _NEVER_CLOSED.enter_context(intercepting(_Watcher(log).handle))
    (log.folder / "healthy").touch()
    try:
        run_script(script)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        if _is_ours(error):
            (log.folder / "healthy").unlink()
        (log.folder / "error").write_text(f"{type(error).__name__}: {error}", "utf-8", "backslashreplace")
        sys.exit(1)
