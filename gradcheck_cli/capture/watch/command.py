"""The command's side of watch: runs the script, and then diagnoses what it recorded."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gradcheck_cli.capture.call_log import CallLog, Record
from gradcheck_cli.capture.calls import MESSAGE_LENGTH, Script
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.grouping import diagnose_in_groups
from gradcheck_cli.capture.reconciling import blank_result, doubt, led_by
from gradcheck_cli.capture.routes import Interrupted, StagesOnly
from gradcheck_cli.capture.watch.runs import ScriptEnd, run_to_the_end
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.model import Finding, OpResult, Run
from gradcheck_cli.results.quoting import suggestion
from gradcheck_cli.session import Progress
from gradcheck_cli.session.runner import unchecked_for_room
from gradcheck_cli.supervision.folder import COMMAND
from gradcheck_cli.supervision.secrets import without_secrets
from gradcheck_cli.system.environment import driver_variables, driver_variables_set

_FATAL = ("memory", "error")  # verdicts on ops that can end a process
_DEFAULT_JOBS = 4
_KEEP_GOING = "Fix that one first, or pass --keep-going, which tells the script that a failed check passed."


class UnknownCall(Exception):
    """`only` names a call that the script did not make."""


@dataclass(frozen=True)
class Watch:
    """One run of the command. `only` names the calls to diagnose, if not all."""

    script: Script
    only: Sequence[str]
    jobs: int | None

    @contextmanager
    def recorded(self) -> Iterator[Callable[[Progress], Run]]:
        """Runs the script, which has the terminal to itself, and yields what diagnoses its calls."""
        stages = StagesOnly()
        with ExitStack() as stack:
            temporary = tempfile.TemporaryDirectory(prefix="gradcheck-doctor-", ignore_cleanup_errors=True)
            log = CallLog.open(Path(stack.enter_context(temporary)), self.script)
            diagnoses = stack.enter_context(closing(Diagnoses(log.folder.path, stages)))
            session = diagnoses.session()  # which imports torch while the script does
            end = run_to_the_end(log, self.script, stack)
            records = self._select([record for record in log.records() if record.ending or record.draft], end)

            def diagnose(progress: Progress) -> Run:
                stages.progress = progress
                results = self._diagnose([r for r in records if not r.draft], diagnoses, progress)
                results += [self._complete(r, diagnoses, progress) for r in records if r.draft]
                environment = session.environment(record.call.device for record in records)
                return Run(environment, [*results, *self._verdict_on_script(end, results)])

            # The script may have chosen its GPU by them.
            chosen = log.folder.read(COMMAND, "driver")
            with driver_variables_set(driver_variables() if chosen is None else chosen):
                yield diagnose

    def _select(self, records: list[Record], end: ScriptEnd) -> list[Record]:
        """Returns the records that `only` names, or all. Raises UnknownCall."""
        names = [record.call.key.name for record in records]
        unknown = [name for name in self.only if name not in names]
        if unknown and not (end.failure or end.stopped_at or end.full_disk):
            raise UnknownCall(f"the script made no check named {unknown[0]!r}{suggestion(unknown[0], names)}")
        if not unknown and self.only:
            end.stopped_at = None  # all that was asked for was reached
        return [record for record in records if not self.only or record.call.key.name in self.only]

    def _diagnose(self, records: list[Record], diagnoses: Diagnoses, progress: Progress) -> list[OpResult]:
        """Diagnoses gradcheck calls, several at once."""

        def diagnose(record: Record) -> OpResult:
            try:
                result = diagnoses.of(self.script, record, on_verdict=progress.judged)
            except Interrupted as interrupt:
                if interrupt.result:
                    progress.finished(without_secrets(interrupt.result, self.script.program))
                raise
            progress.finished(result)
            return result

        jobs = self.jobs or min(os.cpu_count() or 1, _DEFAULT_JOBS)
        if diagnoses.session().takes_turns(record.call.device for record in records):
            jobs = 1  # or a call's budget would run while it waits
        with ThreadPoolExecutor(jobs) as threads:
            try:
                if self.only:
                    return list(threads.map(diagnose, records))
                return diagnose_in_groups(records, lambda wanted: threads.map(diagnose, wanted))
            except BaseException:
                diagnoses.session().stop()
                threads.shutdown(cancel_futures=True)
                raise

    def _complete(self, record: Record, diagnoses: Diagnoses, progress: Progress) -> OpResult:
        """Returns a kernel test's result: what the script's own process found, with the workers' checks."""
        assert record.draft is not None
        result, key = record.draft.result, record.call.key
        if record.ending:
            result = diagnoses.kernel_probes.complete(record.draft, lambda: record)
        result = replace(
            result,
            name=key.name,
            identity=f"{key.file}: {result.name}",
            notes=[f"The kernel is {result.name}.", *result.notes],
        )
        progress.finished(result := without_secrets(result, self.script.program))
        return result

    def _verdict_on_script(self, end: ScriptEnd, results: list[OpResult]) -> list[OpResult]:
        """Returns a result for the script itself, if it failed or may have checks that were not seen."""
        program = self.script.program
        plan = OpPlan(program.target, OpSource(), reproduce=self.script.command(None))
        if end.full_disk:
            return [unchecked_for_room(plan, end.full_disk)]
        if end.failure:
            summary = "The script failed outside any check, so it may have checks that were not reached."
            error = end.failure[:MESSAGE_LENGTH]
            found = Finding("error", "exception", None, summary, [error])
            found = replace(found, conditions={"stage": "script", "raised": error})
        elif end.stopped_at:
            summary = f"The script ended at the failed check {end.stopped_at}, so no later check was reached."
            found = doubt("later checks", summary, _KEEP_GOING)
        elif end.stray_crash and not self.only and not any(op.verdict in _FATAL for op in results):
            summary = "The script's process died once, and no probe found a check that would kill it."
            said = f"It ended with {end.stray_crash}, and got further with its earlier checks skipped."
            found = doubt("stray crash", summary, said)
        elif end.not_recorded and not results:
            summary = "The script's kernels were not checked, and it never called gradcheck."
            found = doubt("not recorded", summary, f"Its calls were not recorded, since {end.not_recorded}.")
        elif not results:
            summary = (
                "The script called neither gradcheck nor gradgradcheck, and ran no custom op's backward."
            )
            said = "For a file of tests, run pytest --gradcheck-doctor. Child processes are not watched."
            found = doubt("no check", summary, said)
        else:
            return []
        return [without_secrets(led_by(found, blank_result(plan)), program)]
