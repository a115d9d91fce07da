"""Runs a watched script: once, or with `--keep-going` again after each check that ends its process."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import Ending, Script
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.isolation.signals import allow_interrupts
from gradcheck_cli.results.model import TrialOutcome
from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.supervision.program import Task
from gradcheck_cli.supervision.running import Running, describe_exit
from gradcheck_cli.system.disk import DiskFull

_POLL_SECONDS = 0.1
_OBSERVER = "gradcheck_cli.capture.watch.in_script:watch"
_AFTER_A_FAILED_CHECK = ("GradcheckError", "AssertionError")


@dataclass
class ScriptEnd:
    failure: str | None = None  # why the script failed outside any check
    stray_crash: str | None = None  # a death that did not recur once the checks before it were skipped
    stopped_at: str | None = None  # the check at which it ended, if others may lie behind that one
    full_disk: DiskFull | None = None
    not_recorded: str | None = None  # why its kernel tests, if it has any, were not seen


def run_to_the_end(log: CallLog, script: Script, runs: ExitStack) -> ScriptEnd:
    """Runs the script until each call in the log has an ending. Its snapshots last as long as `runs`."""
    end, is_repeat = ScriptEnd(), False
    while True:
        known = len(log.records())
        run = _run_once(log, script, runs, is_repeat)
        if full_disk := run.full_disk:
            return replace(end, full_disk=full_disk)
        end.not_recorded = log.folder.read(COMMAND, "gave-up")
        code, records = run.exit_code, log.records()
        unfinished = [record for record in records if record.ending is None and not record.draft]
        has_died = code is not None and code < 0
        if script.keep_going and has_died and len(records) - len(unfinished) > known:
            # An earlier check may have done the damage, so this one gets another try without those.
            end.stray_crash = end.stray_crash or describe_exit(code or 0)
            for record in unfinished:
                log.forget(record.call.key)
        elif unfinished:
            outcome: TrialOutcome = "timeout" if code is None else "crash"
            message = f"no return after {script.timeout:g} s" if code is None else describe_exit(code)
            for record in unfinished:
                log.write(
                    replace(record, ending=Ending(outcome, message, reported_as_passed=script.keep_going))
                )
            if not script.keep_going:
                return replace(end, stopped_at=unfinished[0].call.key.name)
        elif code is not None:
            return _explain_exit(end, log, run) if code else end
        place = f" in {unfinished[0].call.key.name}" if unfinished else ""
        print(
            f"The script cannot go on{place}. Running it again, with its writes discarded.", file=sys.stderr
        )
        is_repeat = True


def _explain_exit(end: ScriptEnd, log: CallLog, run: Running) -> ScriptEnd:
    """Tells a script that ended because of a failed check from one that failed by itself."""
    error, code = run.error_in(), run.exit_code or 0
    drafts = [(record.call.key.name, record.draft) for record in log.records() if record.draft]
    if (named := [name for name, draft in drafts if draft.is_about_failure]) and code > 0:
        return replace(end, stopped_at=named[-1] if log.folder.read(COMMAND, "more") else None)
    failed = [r for r in log.records() if r.ending and r.ending.failed and not r.ending.reported_as_passed]
    if failed and code > 0 and (last := failed[-1]).ending:
        expected = (*_AFTER_A_FAILED_CHECK, last.ending.message.partition(":")[0])
        if error is None or error.partition(":")[0] in expected:
            return replace(end, stopped_at=last.call.key.name if log.folder.read(COMMAND, "more") else None)
    return replace(end, failure=error or describe_exit(code))


def _run_once(log: CallLog, script: Script, runs: ExitStack, is_repeat: bool) -> Running:
    """Runs the script until it ends, loses its GPU, or has a call of the op outlast the timeout."""
    folder = log.folder
    folder.file(COMMAND, "spoiled").unlink(missing_ok=True)
    pulse = Pulse(folder.file(COMMAND, "pulse"))
    pulse.enter("load")
    task = Task(_OBSERVER, script.timeout, is_repeat, observes_children=False, seed=script.seed)
    run = runs.enter_context(Running(script.program, folder, task))
    allow_interrupts()
    beats, still_for = pulse.beats, 0.0
    while still_for <= script.timeout and not run.poll(_POLL_SECONDS) and not folder.has(COMMAND, "spoiled"):
        run.check_health()
        is_still = pulse.beats == beats and pulse.stage != "load"
        beats, still_for = pulse.beats, still_for + _POLL_SECONDS if is_still else 0.0
        if not folder.has(COMMAND, "driver"):
            run.say_if_slow("check")
    run.stop()
    run.check_health()
    return run
