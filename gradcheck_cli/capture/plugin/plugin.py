"""Hooks into pytest. Under xdist, workers diagnose their own tests, and the controller those that crash."""

from __future__ import annotations

import os
import shutil
import tempfile
import traceback
from collections import Counter
from collections.abc import Generator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import PytestItem
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.plugin import reports
from gradcheck_cli.capture.plugin.crash_watcher import CrashWatcher
from gradcheck_cli.capture.plugin.settings import PluginState, Settings
from gradcheck_cli.capture.plugin.time_limit import TimeLimit
from gradcheck_cli.report import json_format
from gradcheck_cli.report.document import Report, run_from_results
from gradcheck_cli.report.text import log_line
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.model import OpResult

if TYPE_CHECKING:
    from gradcheck_cli.capture.plugin.one_test import OneTest

_ROOT = "gradcheck_doctor_root"
_CUT_SHORT = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, Settings.read(config)
        given = getattr(config, "workerinput", {})
        # A worker on another machine cannot share the controller's folder.
        self._owns_root = not (_ROOT in given and Path(given[_ROOT]).is_dir())
        self._root = Path(tempfile.mkdtemp(prefix=f"{reports.TITLE}-") if self._owns_root else given[_ROOT])
        self._crash_watcher = CrashWatcher(self._root) if self._owns_root else None
        self._diagnoses = Diagnoses(self._root)
        baseline = Baseline(self._settings.baseline or ())
        self._state = PluginState(self._settings, self._diagnoses, TimeLimit(), baseline)
        config.pluginmanager.register(self._state.time_limit)
        self._test: OneTest | None = None
        self._kernels: list[OpResult] = []
        self._unjudged: Counter[str] = Counter()
        self._summary: list[str] = []
        self._results: list[OpResult] = []

    def pytest_sessionstart(self) -> None:
        runs_tests = not self._config.pluginmanager.has_plugin("dsession")  # which is xdist's controller
        if self._settings.probe_passing and runs_tests:
            with suppress(OSError):  # the first diagnosis tries again, and reports it
                self._diagnoses.session()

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
        self._test = options = None
        with suppress(ValueError):  # the test's setup reports it
            options = self._settings.options_of(item)
        if options is None:
            yield
            return
        # After collection, so that a conftest can still set torch's environment variables.
        try:
            from gradcheck_cli.capture.plugin.one_test import OneTest
        except Exception:
            reason = f"{reports.TITLE} itself failed to load, so no test was run.\n{traceback.format_exc()}"
            pytest.exit(reason, pytest.ExitCode.INTERNAL_ERROR)

        directory = str(self._config.invocation_params.dir)
        selector = os.path.relpath(item.path, directory) + "".join(item.nodeid.partition("::")[1:])
        origin = PytestItem(item.nodeid, selector, str(item.path), *options)
        self._test = OneTest(origin, self._state)
        with self._test.watched():
            yield
        self._test = None

    @pytest.hookimpl(specname="pytest_runtest_protocol", tryfirst=True)
    def pytest_runtest_protocol_with_reruns(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if self._test and self._settings.strength:
            self._test.run_and_measure_strength(item, nextitem)
            return True
        return None

    @pytest.hookimpl(specname="pytest_runtest_setup", hookwrapper=True)
    def pytest_runtest_setup_on_tape(self) -> Generator[None, Any, None]:
        with self._test.recording() if self._test else nullcontext():
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        with self._test.calling(item) if self._test else nullcontext():
            yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        # A timer that goes off in this hook ends the whole run.
        with self._state.time_limit.paused() if self._test else nullcontext():
            report: pytest.TestReport = (yield).get_result()
            if self._test:
                self._test.diagnose(report, call.excinfo.value if call.excinfo else None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        log = CallLog.of_test(self._root, crashitem)
        with reports.owning_failures(report):
            reports.add(report, reports.CHECKS, self._diagnoses.of_fatal_calls(log), self._settings)
        shutil.rmtree(log.folder.path, ignore_errors=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        checks = reports.results_in(report, reports.CHECKS)
        kernels = reports.results_in(report, reports.KERNELS)
        self._summary += [f"{report.nodeid}  {reports.line_of_check(op)}" for op in checks]
        self._summary += [f"{report.nodeid}  {trouble}" for trouble in getattr(report, reports.TROUBLE, ())]
        self._kernels += kernels
        self._results += [replace(op, name=f"{report.nodeid} {op.name}") for op in (*checks, *kernels)]
        if why := getattr(report, reports.UNJUDGED, None):
            self._unjudged[why] += 1

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if hasattr(self._config, "workerinput"):
            return
        unmatched = None
        if self._settings.baseline is not None:
            baseline = Baseline(self._settings.baseline)  # afresh, since xdist's workers ran the tests
            self._results = baseline.apply(self._results)
            unmatched = baseline.unmatched()
        run = run_from_results(self._results, interrupted=exitstatus in _CUT_SHORT)
        report = Report(run, unmatched=unmatched)
        for title, lines in report.unmatched_lists():
            self._summary += [title, *(f"  {line}" for line in lines)]
        files = self._settings.files
        for flag in files.paths:
            files.write(flag, json_format.render(report))
        if files.problems:
            self._summary += files.problems
            session.exitstatus = exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._config.getoption("collectonly"):
            terminalreporter.section(reports.TITLE)
            unjudged = reports.lines_of_unjudged(self._unjudged, has_results=bool(self._results))
            for line in (*reports.lines_of_kernels(self._kernels), *self._summary, *unjudged):
                indent = line[: len(line) - len(line.lstrip(" "))]
                terminalreporter.line(indent + log_line(line.lstrip(" ")))

    def pytest_unconfigure(self) -> None:
        self._diagnoses.close()
        if self._crash_watcher:
            self._crash_watcher.dismiss()
            shutil.rmtree(self._root, ignore_errors=True)
