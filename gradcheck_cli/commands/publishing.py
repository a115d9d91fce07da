"""The end of every command that gives verdicts: write the files, print the report, gate and exit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import typer

from gradcheck_cli.commands.errors import complain, refuse
from gradcheck_cli.commands.interrupts import Interrupts
from gradcheck_cli.commands.options import ReportOptions
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.report import files, github, html, json_format, junit, markdown, terminal
from gradcheck_cli.report.document import Report, Shard, run_from_results
from gradcheck_cli.report.progress import ProgressDisplay
from gradcheck_cli.report.text import log_line, make_console
from gradcheck_cli.repro.folder import save_scripts
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.gate import Gate
from gradcheck_cli.results.model import ExitCode, OpResult, Run
from gradcheck_cli.session.runner import unchecked_for_room
from gradcheck_cli.system import disk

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
        self._outputs = {flag: path for flag in _FORMATS if (path := getattr(options, flag.lstrip("-")))}
        taken = dict.fromkeys(inputs, "this command's input")
        if options.baseline:  # which would take in each new defect, and pass it the next time
            taken[options.baseline] = "--baseline"
        problems = files.problems_with(self._outputs, taken)
        try:
            self._baseline = (
                Baseline(json_format.read(options.baseline).run.ops) if options.baseline else None
            )
        except json_format.UnreadableReport as error:
            problems.append(f"--baseline: {error}")
        try:
            self._gate = Gate.parse(options.fail_on or ())
        except ValueError as error:
            problems.append(f"--fail-on: {error}")
        if problems:
            refuse(*problems)
        self._verbose = options.verbose
        self._scripts: tuple[Path, Sequence[OpPlan]] | None = None

    def save_scripts_in(self, folder: Path, plans: Sequence[OpPlan]) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            files.check_writable(folder / "repro.py")
            self._scripts = folder, plans
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            refuse(f"--save-repro: cannot write in {folder}: {reason}")

    def run_and_exit(
        self, work: Callable[[ProgressDisplay], Run], *, total: int | None = None, shard: Shard | None = None
    ) -> NoReturn:
        """Shows the progress of `work` on its `total` ops, and publishes what it finished."""
        progress = ProgressDisplay(make_console(stderr=True), total)
        with Interrupts() as interrupts:
            try:
                with progress:
                    run = work(progress)
                    interrupts.hold()
            except KeyboardInterrupt:
                run = interrupted_run(progress.results)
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
        failures = []
        for flag, path in self._outputs.items():
            try:
                files.write_atomically(path, _FORMATS[flag](report))
            except OSError as error:
                failures.append(files.cannot_write(flag, path, error))
        self._print(report)
        try:
            for path in save_scripts(*self._scripts, run) if self._scripts else ():
                make_console(stderr=True).out(log_line(f"Saved {path}"))
        except OSError as error:
            failures.append(f"--save-repro: cannot write {error.filename}: {error.strerror}")
        if any("disk_full" in found.conditions for op in run.ops for found in op.findings):
            failures.append(f"{disk.DiskFull()}. {disk.ADVICE}")
        for failure in failures:
            complain(failure)
        raise typer.Exit(report.exit_code or (ExitCode.UNSETTLED if failures else ExitCode.OK))

    def _print(self, report: Report) -> None:
        stdout_is_taken = any(map(files.is_stdout, self._outputs.values()))
        console = make_console(stderr=stdout_is_taken)
        if not stdout_is_taken:
            with github.commands_stopped(console) if github.in_actions() else nullcontext():
                terminal.print_report(report, console)
        if github.in_actions():
            for annotation in github.annotate(report):
                console.out(annotation)


def interrupted_run(finished: list[OpResult]) -> Run:
    return run_from_results(finished, interrupted=True)
