"""Hooks into pytest. Under xdist, workers diagnose their own tests, and the controller those that crash."""

from __future__ import annotations

import os
import shutil
import tempfile
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from gradcheck_cli import disk
from gradcheck_cli.baseline import Baseline
from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import PytestItem
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.testing.settings import Settings, cannot_write
from gradcheck_cli.capture.testing.survivor import Survivor
from gradcheck_cli.capture.testing.time_limit import TimeLimit
from gradcheck_cli.model import OpResult, Run, label
from gradcheck_cli.report import files, json_format
from gradcheck_cli.report.document import Report, run_from_results
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import log_line, without_commands

if TYPE_CHECKING:
    from gradcheck_cli.capture.testing.checks import Checks

_TITLE = "gradcheck-doctor"
_ROOT = "gradcheck_doctor_root"
_CUT_SHORT = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
# Attributes of a test's report, which xdist carries across.
_VERDICTS, _RESULTS = "gradcheck_doctor_verdicts", "gradcheck_doctor_results"


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, Settings.read(config)
        self._baseline = Baseline(self._settings.baseline or ())
        self._time_limit = TimeLimit()
        config.pluginmanager.register(self._time_limit)
        given = getattr(config, "workerinput", {})
        # A worker on another machine cannot share the controller's folder.
        self._owns_root = not (_ROOT in given and Path(given[_ROOT]).is_dir())
        self._root = Path(tempfile.mkdtemp(prefix=f"{_TITLE}-") if self._owns_root else given[_ROOT])
        self._survivor = Survivor(self._root) if self._owns_root else None
        self._diagnoses = Diagnoses(self._root)
        self._checks: Checks | None = None
        self._is_in_test = False  # so that a report is a subtest's
        self._summary: list[str] = []
        self._results: list[OpResult] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_ROOT] = str(self._root)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            self._settings.options_of(item)
        except ValueError as error:
            raise pytest.fail.Exception(f"Bad gradcheck_doctor marker: {error}", pytrace=False) from None

    # First, so that no timer is running yet while torch is imported.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._checks = options = None
        with suppress(ValueError):  # the test's setup reports it
            options = self._settings.options_of(item)
        if options is None:
            yield
            return
        # After collection, so that a conftest can still set torch's environment variables.
        try:
            from gradcheck_cli.capture.live.hook import intercepting
            from gradcheck_cli.capture.testing.checks import Checks
        except Exception:
            reason = f"{_TITLE} itself failed to load, so no test was run.\n{traceback.format_exc()}"
            pytest.exit(reason, pytest.ExitCode.INTERNAL_ERROR)

        directory = str(self._config.invocation_params.dir)
        origin = PytestItem(
            item.nodeid,
            os.path.relpath(item.path, directory) + "".join(item.nodeid.partition("::")[1:]),
            str(item.path),
            options,
        )
        log = CallLog.of_test(self._root, item.nodeid)
        self._checks = Checks(
            log,
            origin,
            self._diagnoses,
            self._time_limit,
            self._baseline,
            allow_harmless=self._settings.allow_harmless,
            keeps_passing=self._settings.probe_passing or self._settings.baseline is not None,
        )
        with intercepting(self._checks.handle):
            yield
        self._checks.close()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        self._is_in_test = True
        yield
        self._is_in_test = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        if not (checks := self._checks):
            yield
            return
        # A timer that goes off in this hook ends the whole run.
        with self._time_limit.paused():
            report: pytest.TestReport = (yield).get_result()
            # A check that fails in a test that passes, or is expected to fail, was meant to.
            counts = not report.skipped and not hasattr(report, "wasxfail")
            passing = counts and self._settings.probe_passing
            _add(
                report,
                lambda: checks.results(
                    failing=report.failed, passing=passing, known=counts, is_subtest=self._is_in_test
                ),
            )

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        log = CallLog.of_test(self._root, crashitem)
        _add(report, lambda: self._diagnoses.of_fatal_calls(log))
        shutil.rmtree(log.folder.path, ignore_errors=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._summary += [f"{report.nodeid}  {line}" for line in getattr(report, _VERDICTS, ())]
        if hasattr(report, _RESULTS) and (self._settings.json or self._settings.baseline):
            ops = json_format.parse(getattr(report, _RESULTS)).run.ops
            self._results += [replace(op, name=f"{report.nodeid} {op.name}") for op in ops]

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if hasattr(self._config, "workerinput"):
            return
        unmatched = None
        if self._settings.baseline is not None:
            baseline = Baseline(
                self._settings.baseline
            )  # afresh, since other processes may have done the tests
            self._results = baseline.apply(self._results)
            unmatched = baseline.unmatched()
        run = run_from_results(self._results, interrupted=exitstatus in _CUT_SHORT)
        report = Report(run, unmatched=unmatched)
        for title, lines in report.unmatched_lists():
            self._summary += [title, *(f"  {line}" for line in lines)]
        if path := self._settings.json:
            try:
                files.write_atomically(path, json_format.render(report))
            except OSError as error:
                self._summary.append(cannot_write(path, error))
                session.exitstatus = exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section(_TITLE)
            for line in self._summary:
                terminalreporter.line(log_line(line))

    def pytest_unconfigure(self) -> None:
        self._diagnoses.close()
        if self._survivor:
            self._survivor.dismiss()
            shutil.rmtree(self._root, ignore_errors=True)


def _summary_line(op: OpResult) -> str:
    allowed = ", ".join(dict.fromkeys(found.rule or label(found) for found in op.allowed))
    return f"{op.name}: {label(op)}{f', allowing {allowed}' * bool(allowed)} ({op.seconds:.1f} s)"


def _add(report: pytest.TestReport, diagnose: Callable[[], list[OpResult]]) -> None:
    try:
        results = diagnose()
        text = "\n\n".join(op_section(result, width=shutil.get_terminal_size().columns) for result in results)
    except disk.DiskFull as error:
        results, text = [], f"Nothing was diagnosed, since {error}. {disk.ADVICE}"
        setattr(report, _VERDICTS, [text])
    except Exception:
        # An error in a hook would end the user's whole run.
        results, text = [], f"The diagnosis itself failed.\n{traceback.format_exc()}"
        setattr(report, _VERDICTS, ["the diagnosis itself failed"])
    if results:
        setattr(report, _VERDICTS, list(map(_summary_line, results)))
        setattr(report, _RESULTS, json_format.render(Report(Run({}, results))))
    if not (text := without_commands(text)):
        return
    if report.passed and any(result.defect for result in results):
        report.outcome, report.longrepr = "failed", f"A check passed, but its op has a defect.\n\n{text}"
    elif hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(_TITLE, text)  # type: ignore[union-attr]
    elif report.failed:
        report.longrepr = f"{report.longrepr}\n\n{text}"
    else:
        report.sections.append((_TITLE, text))
