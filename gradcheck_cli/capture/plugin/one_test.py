"""Follows one test: its gradient checks, its kernels, and what their diagnoses do to its report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pytest
from _pytest.runner import runtestprotocol

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import PytestItem
from gradcheck_cli.capture.live.hook import LiveCall, intercepting
from gradcheck_cli.capture.plugin import reports
from gradcheck_cli.capture.plugin.checks import Checks
from gradcheck_cli.capture.plugin.kernels import Kernels, KernelVerdicts
from gradcheck_cli.capture.plugin.settings import PluginState
from gradcheck_cli.capture.plugin.strength import PlantedReruns
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.tape import hooks


class OneTest:
    def __init__(self, item: PytestItem, state: PluginState) -> None:
        self._settings, self._time_limit, self._root = state.settings, state.time_limit, state.diagnoses.root
        log = CallLog.of_test(self._root, item.node_id)
        self._checks, self._kernels = Checks(log, item, state), Kernels(log, item, state)
        self._reruns: PlantedReruns | None = None
        self._awaiting_strength = KernelVerdicts()
        self._is_in_call = False  # so that a report is a subtest's
        self._has_results = False

    @property
    def _rerun(self) -> PlantedReruns | None:
        """The reruns with planted errors, while one is under way."""
        return self._reruns if self._reruns and self._reruns.tape else None

    @contextmanager
    def watched(self) -> Iterator[None]:
        with intercepting(self._on_check):
            yield
        self._checks.close()

    def _on_check(self, call: LiveCall) -> bool:
        __tracebackhide__ = True
        return call.run_stock() if self._rerun else self._checks.handle(call)

    @contextmanager
    def recording(self) -> Iterator[None]:
        tape = (self._reruns and self._reruns.tape) or self._kernels.tape
        tape.start()
        try:
            yield
        finally:
            tape.stop()

    @contextmanager
    def calling(self) -> Iterator[None]:
        self._is_in_call = True
        with self._rerun.around_call() if self._rerun else nullcontext(), self.recording():
            yield
        self._is_in_call = False

    def diagnose(self, report: pytest.TestReport, error: BaseException | None) -> None:
        """Adds diagnoses to the report of one phase or subtest, and may change its outcome."""
        if rerun := self._rerun:
            if self._is_in_call and report.failed:  # a subtest's report goes straight to the user
                rerun.has_failed, report.outcome = True, "passed"
            return
        # A check that fails in a test that passes, or is expected to fail, was meant to.
        counts, has_failed = not report.skipped and not hasattr(report, "wasxfail"), report.failed
        passing = counts and self._settings.probe_passing
        with hooks.paused(), reports.owning_failures(report):
            checks = self._checks.results(
                failing=has_failed, passing=passing, known=counts, is_subtest=self._is_in_call
            )
            self._has_results |= bool(checks)
            reports.add(report, reports.CHECKS, checks, self._settings)
            if counts and report.when == "call" and (has_failed or not self._is_in_call):
                self._judge_kernels(report, error if has_failed and not self._checks.has_failed else None)

    def _judge_kernels(self, report: pytest.TestReport, error: BaseException | None) -> None:
        verdicts = self._kernels.verdicts(error)
        self._has_results |= bool(verdicts.results)
        if not self._has_results and not self._is_in_call:
            setattr(report, reports.UNJUDGED, verdicts.why_none)
        if self._reruns and report.passed:
            self._awaiting_strength = verdicts
            return
        reports.add(report, reports.KERNELS, verdicts.results, self._settings)
        if error and verdicts.is_about_failure and (excuse := self._excuse(verdicts.results)):
            # xfailed and not passed, since its later assertions never ran
            report.outcome, report.wasxfail = "skipped", f"{reports.TITLE}: {excuse}"

    def _excuse(self, results: list[OpResult]) -> str | None:
        """Returns why a failed comparison need not fail the run, if an option says so."""
        if any(op.defect is not False for op in results):
            return None
        if any(op.findings for op in results):
            return "harmless" if self._settings.allow_harmless else None
        return "known" if self._settings.baseline and any(op.allowed for op in results) else None

    def run_and_measure_strength(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        """Runs the test in place of pytest's own protocol, so that its report can wait for the reruns."""
        self._reruns = reruns = PlantedReruns(item, next_item, self._root)
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        made = runtestprotocol(item, log=False, nextitem=next_item)
        for report in made:
            if report.when == "call" and (verdicts := self._awaiting_strength).results:
                with self._time_limit.paused(), reports.owning_failures(report):
                    results = list(map(reruns.with_misses, verdicts.results, verdicts.targets))
                    reports.add(report, reports.KERNELS, results, self._settings)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
