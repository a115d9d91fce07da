"""Follows one test: its gradient checks, its kernels, and what their diagnoses do to its report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import PytestItem
from gradcheck_cli.capture.live.hook import LiveCall, intercepting
from gradcheck_cli.capture.plugin import reports
from gradcheck_cli.capture.plugin.checks import Checks
from gradcheck_cli.capture.plugin.kernels import Kernels
from gradcheck_cli.capture.plugin.settings import PluginState
from gradcheck_cli.capture.plugin.strength import PlantingTape, with_misses
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.results.model import OpResult
from gradcheck_cli.tape import hooks


class OneTest:
    def __init__(self, item: PytestItem, state: PluginState) -> None:
        self._settings, self._time_limit, self._root = state.settings, state.time_limit, state.diagnoses.root
        log = CallLog.of_test(self._root, item.node_id)
        self._checks, self._kernels = Checks(log, item, state), Kernels(log, item, state)
        self._rerun: PlantingTape | None = None  # while the test runs again with a planted error
        self._awaiting_strength: list[OpResult] = []
        self._is_in_call = False  # so that a report is a subtest's
        self._has_results = False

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
        tape = self._rerun or self._kernels.tape
        tape.start()
        try:
            yield
        finally:
            tape.stop()

    @contextmanager
    def calling(self, item: pytest.Item) -> Iterator[None]:
        """Surrounds the test's body. What a rerun writes outside tmp_path is discarded."""
        fixtures, self._is_in_call = getattr(item, "funcargs", {}), True
        own = (Path(fixtures[name]) for name in ("tmp_path", "tmpdir") if name in fixtures)
        with protected(self._root, also_free=list(own)) if self._rerun else nullcontext(), self.recording():
            yield
        self._is_in_call = False

    def diagnose(self, report: pytest.TestReport, error: BaseException | None) -> None:
        """Adds diagnoses to the report of one phase or subtest, and may change its outcome."""
        if rerun := self._rerun:
            if self._is_in_call and report.failed:  # a subtest's report goes straight to the user
                rerun.has_failed_subtest, report.outcome = True, "passed"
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
        results = self._kernels.results(error)
        self._has_results |= bool(results)
        if not self._has_results and not self._is_in_call:
            setattr(report, reports.UNJUDGED, self._kernels.why_none)
        if self._settings.strength and report.passed:
            self._awaiting_strength = results
            return
        reports.add(report, reports.KERNELS, results, self._settings)
        is_about_failure = error and any(each.draft.is_about_failure for each in self._kernels.examined)
        if is_about_failure and (excuse := self._excuse(results)):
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
        generators = save_generators()

        def passes(tape: PlantingTape) -> bool:
            """Runs it again from the same seeds."""
            after, self._rerun = save_generators(), tape
            restore_generators(generators)
            try:
                made = runtestprotocol(item, log=False, nextitem=next_item)
            finally:
                self._rerun = None
                restore_generators(after)
            has_passed = any(report.when == "call" and report.passed for report in made)
            return has_passed and tape.has_planted and not tape.has_failed_subtest

        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in runtestprotocol(item, log=False, nextitem=next_item):
            if report.when == "call" and self._awaiting_strength:
                with self._time_limit.paused(), reports.owning_failures(report):
                    pairs = zip(self._awaiting_strength, self._kernels.examined, strict=True)
                    results = [with_misses(result, each.side, passes) for result, each in pairs]
                    reports.add(report, reports.KERNELS, results, self._settings)
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
