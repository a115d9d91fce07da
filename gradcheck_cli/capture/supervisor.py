"""Runs a script in a process of its own, and again whenever a check crashes or hangs it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, replace

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import Ending
from gradcheck_cli.environment import driver_variables
from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.launching import kill_group, start_python
from gradcheck_cli.model import TrialOutcome
from gradcheck_cli.pulse import Pulse

_POLL_SECONDS = 0.1
_STDERR = 2


@dataclass
class ScriptEnd:
    failure: str | None = None  # why the script failed outside any check
    stray_crash: str | None = None  # a death that did not recur once the checks before it were skipped


def run_to_the_end(log: CallLog, timeout: float) -> ScriptEnd:
    """Runs the script until every call in the log has an ending. Each further run skips those that do."""
    allow_interrupts()
    end = ScriptEnd()
    while True:
        known = len(log.records())
        code = _run_once(log, timeout)
        if not (log.folder / "healthy").exists():
            raise RuntimeError("the watcher beside the script failed; see the error above")
        records = log.records()
        unfinished = [record for record in records if record.ending is None]
        finished_some = len(records) - len(unfinished) > known
        if code is not None and code < 0 and finished_some:
            # An earlier check may have done the damage, so this one gets another try without those.
            end.stray_crash = end.stray_crash or _describe(code)
            for record in unfinished:
                log.forget(record.call.key)
        elif unfinished:
            outcome: TrialOutcome = "timeout" if code is None else "crash"
            message = f"no return after {timeout:g} s" if code is None else _describe(code)
            for record in unfinished:
                log.write(replace(record, ending=Ending(outcome, message, waved_through=True)))
        elif code is not None:
            error = log.folder / "error"
            reason = error.read_text("utf-8") if error.exists() else _describe(code)
            # If a true answer led to no further check, the script's first failure stands.
            end.failure = None if code == 0 else reason if finished_some else end.failure or reason
            if end.failure is None or not finished_some or not _reveal_failure(log, records[-1]):
                return end
            error.unlink(missing_ok=True)
        place = f" in {unfinished[0].call.key.name}" if unfinished else ""
        how = "hung" if code is None else f"ended with {_describe(code)}"
        print(f"The script {how}{place}. Running it again.", file=sys.stderr)


def chosen_driver_variables(log: CallLog) -> dict[str, str]:
    """Returns those under which the script made its checks, by which it may have chosen its GPU."""
    saved = log.folder / "driver"
    return dict(json.loads(saved.read_text())) if saved.exists() else driver_variables()


def _reveal_failure(log: CallLog, last: Record) -> bool:
    """Marks the last check to fail for real in the next run, and returns whether it did so.

    A script that fails right after being told that a failing check passed may expect it to fail.
    """
    if last.ending is None or not last.ending.waved_through or last.ending.outcome in ("crash", "timeout"):
        return False
    log.write(replace(last, ending=replace(last.ending, waved_through=False)))
    return True


def _run_once(log: CallLog, timeout: float) -> int | None:
    """Runs the script. Returns its exit code, or None if a call of the op outlasted the timeout."""
    pulse = Pulse(log.folder / "pulse")
    pulse.enter("load")
    lifeline, our_end = os.pipe()  # its closing ends the script, even if this process is killed
    process = start_python(
        "gradcheck_cli.capture.live.script",
        [log.folder, lifeline],
        own_path=True,
        unbuffered=True,
        stdout=_STDERR,
        pass_fds=[lifeline],
    )
    try:
        beats, still_for = pulse.beats, 0.0
        while still_for <= timeout:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_SECONDS)
            is_still = pulse.beats == beats and pulse.stage != "load"
            beats, still_for = pulse.beats, still_for + _POLL_SECONDS if is_still else 0.0
        return None
    finally:
        kill_group(process.pid)
        process.wait()
        os.close(lifeline)
        os.close(our_end)


def _describe(code: int) -> str:
    return f"exit status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
