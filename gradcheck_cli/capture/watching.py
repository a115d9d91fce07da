"""Diagnoses the checks that a script makes."""

from __future__ import annotations

import difflib
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import MESSAGE_LENGTH, Script
from gradcheck_cli.capture.grouping import diagnose_in_groups
from gradcheck_cli.capture.judging import judge, plan_for, script_result
from gradcheck_cli.capture.routes import CaptureSession, Interrupted, StagesOnly, recorded_routes
from gradcheck_cli.capture.supervisor import ScriptEnd, chosen_driver_variables, run_to_the_end
from gradcheck_cli.environment import driver_variables_set
from gradcheck_cli.model import OpResult, Run
from gradcheck_cli.options import PlanOptions
from gradcheck_cli.plan import OpPlan
from gradcheck_cli.session import Progress

_FATAL = ("memory", "error")  # verdicts on ops that can end a process
_DEFAULT_JOBS = 4
_MOST_SUGGESTED = 5  # names in a hint, which a loop of calls would otherwise flood


class UnknownCall(Exception):
    """`only` names a call that the script did not make."""


@dataclass(frozen=True)
class Watch:
    script: Script
    only: Sequence[str]
    timeout: float
    max_error: float
    jobs: int | None
    options: PlanOptions

    @contextmanager
    def recorded(self) -> Iterator[Callable[[Progress], Run]]:
        """Runs the script, which has the terminal to itself, and yields what diagnoses its calls."""
        stages = StagesOnly()
        with (
            tempfile.TemporaryDirectory(prefix="gradcheck-doctor-", ignore_cleanup_errors=True) as folder,
            closing(CaptureSession(jobs=1, progress=stages)) as session,
        ):
            log = CallLog.open(Path(folder), self.script)
            end = run_to_the_end(log, self.timeout)
            records = self._select(log.records(), end)

            def diagnose(progress: Progress) -> Run:
                stages.progress = progress
                if self.options.budget:
                    session.wait_until_ready()
                results = self._diagnose(records, log, session, progress)
                environment = session.environment(record.call.device for record in records)
                return Run(environment, [*results, *self._verdict_on_script(end, results)])

            with driver_variables_set(chosen_driver_variables(log)):
                yield diagnose

    def _select(self, records: list[Record], end: ScriptEnd) -> list[Record]:
        names = [record.call.key.name for record in records]
        if (unknown := [name for name in self.only if name not in names]) and not end.failure:
            close = difflib.get_close_matches(unknown[0], names, n=_MOST_SUGGESTED, cutoff=0)
            hint = f" It made {', '.join(close)}." if close else ""
            raise UnknownCall(f"the script made no check named {unknown[0]!r}.{hint}")
        return [record for record in records if not self.only or record.call.key.name in self.only]

    def _diagnose(
        self, records: list[Record], log: CallLog, session: CaptureSession, progress: Progress
    ) -> list[OpResult]:
        def diagnose(record: Record) -> OpResult:
            call, name = record.call, record.call.key.name
            plan = plan_for(call, name, self._command(name))
            plan = self.options.apply(replace(plan, timeout=self.timeout, max_error=self.max_error))
            routes = recorded_routes(session, log, call)
            try:
                result = judge(plan, call, record.ending, *routes, on_verdict=progress.judged)
            except Interrupted as interrupt:
                if interrupt.result:
                    progress.finished(interrupt.result)
                raise
            progress.finished(result)
            return result

        jobs = self.jobs or min(os.cpu_count() or 1, _DEFAULT_JOBS)
        if session.takes_turns(record.call.device for record in records):
            jobs = 1  # or a call's budget would run while it waits
        with ThreadPoolExecutor(jobs) as threads:
            try:
                if self.only:
                    return list(threads.map(diagnose, records))
                return diagnose_in_groups(records, lambda wanted: threads.map(diagnose, wanted))
            except BaseException:
                session.stop()
                threads.shutdown(cancel_futures=True)
                raise

    def _verdict_on_script(self, end: ScriptEnd, results: list[OpResult]) -> list[OpResult]:
        if end.failure:
            summary = "The script failed outside any check, so it may have checks that were not reached."
            evidence = end.failure[:MESSAGE_LENGTH]
        elif end.stray_crash and not self.only and not any(op.verdict in _FATAL for op in results):
            summary = "The script's process died once, and no probe found a check that would kill it."
            evidence = f"It ended with {end.stray_crash}, and got further with its earlier checks skipped."
        elif not results:
            summary = "The script called neither gradcheck nor gradgradcheck."
            evidence = "For a file of tests, run pytest --gradcheck-doctor. Child processes are not watched."
        else:
            return []
        failed, command = end.failure is not None, self._command(None)
        return [script_result(self.script.path, summary, [evidence], failed=failed, reproduce=command)]

    def _command(self, name: str | None) -> str:
        flags = ["--only", name] if name else []
        if self.script.seed:
            flags += ["--seed", str(self.script.seed)]
        if self.timeout != OpPlan.timeout:
            flags += ["--timeout", f"{self.timeout:g}"]
        flags += self.options.flags()
        if self.max_error != OpPlan.max_error:
            flags += ["--max-error", f"{self.max_error:g}"]
        if self.script.path.startswith("-"):
            flags.append("--")
        return shlex.join(["gradcheck-doctor", "watch", *flags, self.script.path, *self.script.arguments])
