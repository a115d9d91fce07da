"""The end of every command that gives verdicts: write the files, print the report, gate and exit."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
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
from gradcheck_cli.repro.folder import ReproFolder
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.gate import Gate
from gradcheck_cli.results.model import ExitCode, OpResult, Run
from gradcheck_cli.session.runner import unchecked_for_room
from gradcheck_cli.system import disk


@dataclass(frozen=True)
class _Output:
    flag: str
    path: Path
    render: Callable[[Report], str]


class Publisher:
    """Writes the reports and exits. Made before the work, so that a bad flag or path costs no run."""

    def __init__(self, options: ReportOptions, *, inputs: Iterable[Path] = ()) -> None:
        """`inputs` are the files that the command reads, which no report may replace."""
        formats = (
            ("--json", options.json, json_format.render),
            ("--junit", options.junit, junit.render),
            ("--markdown", options.markdown, markdown.render),
            ("--html", options.html, html.render),
        )
        self._outputs = [_Output(flag, path, render) for flag, path, render in formats if path is not None]
        problems = _path_problems(self._outputs, inputs, options.baseline)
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
        self._scripts: ReproFolder | None = None

    def save_scripts_in(self, folder: Path, plans: Sequence[OpPlan]) -> None:
        try:
            self._scripts = ReproFolder(folder, plans)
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
        for output in self._outputs:
            try:
                files.write_atomically(output.path, output.render(report))
            except OSError as error:
                failures.append(_cannot_write(output, error))
        self._print(report)
        try:
            for path in self._scripts.save(run) if self._scripts else ():
                make_console(stderr=True).out(log_line(f"Saved {path}"))
        except OSError as error:
            failures.append(f"--save-repro: cannot write {error.filename}: {error.strerror}")
        if any("disk_full" in found.conditions for op in run.ops for found in op.findings):
            failures.append(f"{disk.DiskFull()}. {disk.ADVICE}")
        for failure in failures:
            complain(failure)
        raise typer.Exit(report.exit_code or (ExitCode.UNSETTLED if failures else ExitCode.OK))

    def _print(self, report: Report) -> None:
        stdout_is_taken = any(files.is_stdout(output.path) for output in self._outputs)
        console = make_console(stderr=stdout_is_taken)
        if not stdout_is_taken:
            with github.commands_stopped(console) if github.in_actions() else nullcontext():
                terminal.print_report(report, console)
        if github.in_actions():
            for annotation in github.annotate(report):
                console.out(annotation)


def interrupted_run(finished: list[OpResult]) -> Run:
    return run_from_results(finished, interrupted=True)


def _cannot_write(output: _Output, error: OSError) -> str:
    reason = "its directory does not exist" if isinstance(error, FileNotFoundError) else error.strerror
    return f"{output.flag}: cannot write {output.path}: {reason}"


def _path_problems(outputs: list[_Output], inputs: Iterable[Path], baseline: Path | None) -> list[str]:
    problems = []
    users = {os.path.realpath(path): "this command's input" for path in inputs}
    if baseline:  # which would take in each new defect, and pass it the next time
        users[os.path.realpath(baseline)] = "--baseline"
    for output in outputs:
        try:
            files.check_writable(output.path)
        except OSError as error:
            problems.append(_cannot_write(output, error))
            continue
        place = "-" if files.is_stdout(output.path) else os.path.realpath(output.path)
        if place in users and place != os.devnull:
            problems.append(f"{output.flag}: {output.path} is already taken by {users[place]}")
        users.setdefault(place, output.flag)
    return problems
