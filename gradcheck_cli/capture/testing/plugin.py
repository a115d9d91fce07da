"""Hooks into pytest. Under xdist, workers diagnose their own tests, and the controller those that crash."""

from __future__ import annotations

import os
import shutil
import tempfile
import traceback
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from gradcheck_cli.capture.call_log import CallLog
from gradcheck_cli.capture.calls import PytestItem
from gradcheck_cli.capture.testing.diagnoses import Diagnoses
from gradcheck_cli.capture.testing.survivor import Survivor
from gradcheck_cli.model import OpResult, label
from gradcheck_cli.options import PlanOptions
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import one_line

if TYPE_CHECKING:
    from gradcheck_cli.capture.testing.checks import Checks

_TITLE = "gradcheck-doctor"
_ROOT = "gradcheck_doctor_root"
_VERDICTS = "gradcheck_doctor_verdicts"  # an attribute of a report, which xdist carries across


class Plugin:
    def __init__(
        self, config: pytest.Config, probe_passing: bool, allow_harmless: bool, options: PlanOptions
    ) -> None:
        self._options = options
        self._config, self._probe_passing, self._allow_harmless = config, probe_passing, allow_harmless
        given = getattr(config, "workerinput", {})
        # A worker on another machine cannot share the controller's folder.
        self._owns_root = not (_ROOT in given and Path(given[_ROOT]).is_dir())
        self._root = Path(tempfile.mkdtemp(prefix=f"{_TITLE}-") if self._owns_root else given[_ROOT])
        self._arguments = tuple(
            map(str, given.get("gradcheck_doctor_arguments", config.invocation_params.args))
        )
        self._survivor = Survivor(self._root) if self._owns_root else None
        self._diagnoses = Diagnoses()
        self._checks: Checks | None = None
        self._summary: list[str] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput.update({_ROOT: str(self._root), "gradcheck_doctor_arguments": self._arguments})

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        # After collection, so that a conftest can still set torch's environment variables.
        try:
            from gradcheck_cli.capture.live.ambient import save_generators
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
            self._arguments,
            directory,
            save_generators(),
            self._options,
        )
        log = CallLog.of_test(self._root, item.nodeid)
        self._checks = Checks(log, origin, self._diagnoses, allow_harmless=self._allow_harmless)
        with intercepting(self._checks.handle):
            yield
        self._checks.close()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report: pytest.TestReport = (yield).get_result()
        if checks := self._checks:
            # A check that fails in a test that passes, or is expected to fail, was meant to.
            passing = self._probe_passing and not report.skipped and not hasattr(report, "wasxfail")
            _add(report, lambda: checks.results(failing=report.failed, passing=passing))

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        log = CallLog.of_test(self._root, crashitem)
        _add(report, lambda: self._diagnoses.of_fatal_calls(log))
        shutil.rmtree(log.folder, ignore_errors=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._summary += [f"{one_line(report.nodeid)}  {line}" for line in getattr(report, _VERDICTS, ())]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section(_TITLE)
            for line in self._summary:
                terminalreporter.line(line)

    def pytest_unconfigure(self) -> None:
        self._diagnoses.close()
        if self._survivor:
            self._survivor.dismiss()
            shutil.rmtree(self._root, ignore_errors=True)


def _add(report: pytest.TestReport, diagnose: Callable[[], list[OpResult]]) -> None:
    try:
        results = diagnose()
        text = "\n\n".join(op_section(result, width=shutil.get_terminal_size().columns) for result in results)
    except Exception:
        # An error in a hook would end the user's whole run.
        results, text = [], f"The diagnosis itself failed.\n{traceback.format_exc()}"
        setattr(report, _VERDICTS, ["the diagnosis itself failed"])
    if results:
        setattr(
            report, _VERDICTS, [one_line(f"{op.name}: {label(op)} ({op.seconds:.1f} s)") for op in results]
        )
    if not text:
        return
    if report.passed and any(result.defect for result in results):
        report.outcome, report.longrepr = "failed", f"A check passed, but its op has a defect.\n\n{text}"
    elif hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(_TITLE, text)  # type: ignore[union-attr]
    elif report.failed:
        report.longrepr = f"{report.longrepr}\n\n{text}"
    else:
        report.sections.append((_TITLE, text))
