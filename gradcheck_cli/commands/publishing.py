"""The end of every command that gives verdicts: write the files, print the report, gate and exit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import typer

from gradcheck_cli.commands.errors import complain, refuse
from gradcheck_cli.commands.interrupts import Interrupts
from gradcheck_cli.commands.options import ReportOptions
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.report import github, html, json_format, junit, markdown, terminal
from gradcheck_cli.report.document import Report, Shard, run_from_results
from gradcheck_cli.report.files import OutputFiles, check_writable
from gradcheck_cli.report.progress import ProgressDisplay
from gradcheck_cli.report.text import log_line, make_console
from gradcheck_cli.repro.folder import save_scripts
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.gate import Gate
from gradcheck_cli.results.model import ExitCode, Run
from gradcheck_cli.session.runner import unchecked_for_room
from gradcheck_cli.system import disk

Work = Callable[[ProgressDisplay], Run]
_FORMATS: dict[str, Callable[[Report], str]] = {
    "--json": json_format.render,
    "--junit": junit.render,
    "--markdown": markdown.render,
    "--html": html.render,
}


class Publisher:
    """Writes the reports and exits. Made before the work, so that a bad flag or path costs no run."""

    def __init__(self, options: ReportOptions, *, inputs: Iterable[Path] = ()) -> None:
        """`inputs` are the files that the command reads, which no report may replace."""
        taken = dict.fromkeys(inputs, "this command's input")
        if options.baseline:  # which would take in each new defect, and pass it the next time
            taken[options.baseline] = "--baseline"
        self._files = OutputFiles({flag: getattr(options, flag.lstrip("-")) for flag in _FORMATS}, taken)
        self._verbose, problems = options.verbose, self._files.problems
        self._scripts: tuple[Path, Sequence[OpPlan]] | None = None
        try:
            self._baseline = options.baseline and Baseline(json_format.read(options.baseline).run.ops)
        except json_format.UnreadableReport as error:
            problems.append(f"--baseline: {error}")
        try:
            self._gate = Gate.parse(options.fail_on or ())
        except ValueError as error:
            problems.append(f"--fail-on: {error}")
        if problems:
            refuse(*problems)

    def save_scripts_in(self, folder: Path, plans: Sequence[OpPlan]) -> None:
        with self._files.noting_failure("--save-repro", folder):
            folder.mkdir(parents=True, exist_ok=True)
            check_writable(folder / "repro.py")
        if self._files.problems:
            refuse(*self._files.problems)
        self._scripts = folder, plans

    def record_and_exit(self, recording: AbstractContextManager[Work]) -> NoReturn:
        """Enters `recording`, which runs the user's script, and publishes the work that it yields."""
        try:
            with recording as work:
                self.run_and_exit(work)
        except KeyboardInterrupt:
            self.publish_and_exit(run_from_results([], interrupted=True))

    def run_and_exit(self, work: Work, *, total: int | None = None, shard: Shard | None = None) -> NoReturn:
        """Shows the progress of `work` on its `total` ops, and publishes what it finished."""
        progress = ProgressDisplay(make_console(stderr=True), total)
        with Interrupts() as interrupts:
            try:
                with progress:
                    run = work(progress)
                    interrupts.hold()
            except KeyboardInterrupt:
                run = run_from_results(progress.results, interrupted=True)
            except disk.DiskFull as error:
                rest = unchecked_for_room(OpPlan("the rest of the run", OpSource()), error)
                run = run_from_results([*progress.results, rest], interrupted=False)
            self.publish_and_exit(run, shard)

    def publish_and_exit(self, run: Run, shard: Shard | None = None) -> NoReturn:
        if self._baseline:
            run = replace(run, ops=self._baseline.apply(run.ops))
        unmatched = self._baseline.unmatched() if self._baseline else None
        report = Report(run, self._gate, shard, unmatched, self._verbose)
        # Files go first: stdout may be a pager that never reads to the end.
        for flag in self._files.paths:
            self._files.write(flag, _FORMATS[flag](report))
        console = make_console(stderr=self._files.takes_stdout)
        if not self._files.takes_stdout:
            with github.commands_stopped(console) if github.in_actions() else nullcontext():
                terminal.print_report(report, console)
        for annotation in github.annotate(report) if github.in_actions() else ():
            console.out(annotation)
        if self._scripts:
            with self._files.noting_failure("--save-repro", self._scripts[0]):
                for path in save_scripts(*self._scripts, run):
                    make_console(stderr=True).out(log_line(f"Saved {path}"))
        failures = self._files.problems
        if any("disk_full" in found.conditions for op in run.ops for found in op.findings):
            failures.append(f"{disk.DiskFull()}. {disk.ADVICE}")
        for failure in failures:
            complain(failure)
        raise typer.Exit(report.exit_code or (ExitCode.UNSETTLED if failures else ExitCode.OK))
