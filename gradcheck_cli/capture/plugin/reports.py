"""Adds diagnoses to a test's report. They travel as its attributes, which xdist carries across."""

from __future__ import annotations

import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pytest

from gradcheck_cli.report import json_format
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import without_commands
from gradcheck_cli.results.model import OpResult, Run
from gradcheck_cli.system import disk

TITLE = "gradcheck-doctor"
CHECKS, KERNELS = "gradcheck_doctor_checks", "gradcheck_doctor_kernels"
UNJUDGED, TROUBLE = "gradcheck_doctor_unjudged", "gradcheck_doctor_trouble"


def results_in(report: pytest.TestReport, attribute: str) -> list[OpResult]:
    return json_format.parse(getattr(report, attribute)).run.ops if hasattr(report, attribute) else []


def add(
    report: pytest.TestReport, attribute: str, results: Sequence[OpResult], *, may_fail: bool = True
) -> None:
    """With `may_fail`, a defect fails a test that has passed."""
    if not results:
        return
    setattr(report, attribute, json_format.render(Report(Run({}, list(results)))))
    text = "\n\n".join(op_section(result, width=shutil.get_terminal_size().columns) for result in results)
    if may_fail and report.passed and any(result.defect for result in results):
        report.outcome = "failed"
        report.longrepr = f"The test passed, but its op has a defect.\n\n{without_commands(text)}"
    else:
        _append(report, text)


def _append(report: pytest.TestReport, text: str) -> None:
    text = without_commands(text)
    if hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection(TITLE, text)  # type: ignore[union-attr]
    elif report.failed:
        report.longrepr = f"{report.longrepr}\n\n{text}"
    else:
        report.sections.append((TITLE, text))


@contextmanager
def owning_failures(report: pytest.TestReport) -> Iterator[None]:
    """An error in a hook would end the user's whole run."""
    try:
        yield
    except disk.DiskFull as error:
        setattr(report, TROUBLE, [f"Nothing was diagnosed, since {error}. {disk.ADVICE}"])
    except Exception:
        _append(report, f"The diagnosis itself failed.\n{traceback.format_exc()}")
        setattr(report, TROUBLE, ["the diagnosis itself failed"])
