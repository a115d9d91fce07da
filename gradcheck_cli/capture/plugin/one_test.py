"""Follows one test: its gradient checks, its kernels, and what their diagnoses do to its report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pytest
from _pytest.runner import runtestprotocol

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import PytestItem
from gradcheck_cli.capture.diagnoses import Diagnoses
from gradcheck_cli.capture.live.hook import LiveCall, intercepting
from gradcheck_cli.capture.plugin import reports, summary
from gradcheck_cli.capture.plugin.checks import Checks
from gradcheck_cli.capture.plugin.kernels import Kernels, KernelVerdicts
from gradcheck_cli.capture.plugin.settings import Settings
from gradcheck_cli.capture.plugin.strength import PlantedReruns
from gradcheck_cli.capture.plugin.time_limit import TimeLimit
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.model import label
from gradcheck_cli.tape import hooks


class OneTest:
    def __init__(
        self,
        item: PytestItem,
        settings: Settings,
        diagnoses: Diagnoses,
        time_limit: TimeLimit,
        baseline: Baseline,
    ) -> None:
        self._settings, self._time_limit, self._root = settings, time_limit, diagnoses.root
        log = CallLog.of_test(diagnoses.root, item.node_id)
        self._checks = Checks(
            log,
            item,
            diagnoses,
            time_limit,
            baseline,
            allow_harmless=settings.allow_harmless,
            keeps_passing=settings.probe_passing or settings.baseline is not None,
        )
        self._kernels = Kernels(log, item, diagnoses, baseline)
        self._reruns: PlantedReruns | None = None
        self._awaiting_strength = KernelVerdicts()
        self._is_in_call = False  # so that a report is a subtest's
        self._has_results = False

    @property
    def _rerun(self) -> PlantedReruns | None:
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
            reports.add(report, reports.CHECKS, checks)
            if counts and report.when == "call" and (has_failed or not self._is_in_call):
                self._judge_kernels(report, error if has_failed and not self._checks.has_failed else None)

    def _judge_kernels(self, report: pytest.TestReport, error: BaseException | None) -> None:
        settings, verdicts = self._settings, KernelVerdicts(why_none=summary.PASSED)
        if error or settings.probe_passing or settings.strength or settings.baseline:
            verdicts = self._kernels.verdicts(
                error, everything=settings.probe_passing, compare_only=settings.strength
            )
        self._has_results |= bool(verdicts.results)
        if not self._has_results and not self._is_in_call:
            is_asked = error or settings.probe_passing or settings.strength
            setattr(report, reports.UNJUDGED, verdicts.why_none if is_asked else summary.PASSED)
        if self._reruns and report.passed:
            self._awaiting_strength = verdicts
            return
        reports.add(report, reports.KERNELS, verdicts.results)
        if error and verdicts.is_about_failure and all(op.defect is False for op in verdicts.results):
            known = [label(found) for op in verdicts.results for found in op.allowed]
            is_harmless = settings.allow_harmless and any(op.findings for op in verdicts.results)
            if is_harmless or (
                settings.baseline and known and not any(op.findings for op in verdicts.results)
            ):
                # Not passed, since its later assertions never ran.
                report.outcome, report.wasxfail = (
                    "skipped",
                    f"{reports.TITLE}: {'harmless' if is_harmless else 'known'}",
                )

    def run_and_measure_strength(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        """Takes the place of pytest's own protocol, so that the test's report can wait for its reruns."""
        self._reruns = reruns = PlantedReruns(item, next_item, self._root)
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        made = runtestprotocol(item, log=False, nextitem=next_item)
        for report in made:
            if report.when == "call" and (verdicts := self._awaiting_strength).results:
                with self._time_limit.paused(), reports.owning_failures(report):
                    results = list(map(reruns.with_misses, verdicts.results, verdicts.targets))
                    may_fail = self._settings.probe_passing or self._settings.baseline is not None
                    reports.add(report, reports.KERNELS, results, may_fail=may_fail)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
