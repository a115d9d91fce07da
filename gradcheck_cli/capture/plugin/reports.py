"""Adds diagnoses to a test's report, as attributes that xdist carries across, and words the final summary."""

from __future__ import annotations

import shutil
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pytest

from gradcheck_cli.capture.plugin.settings import Settings
from gradcheck_cli.report import json_format
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import without_commands
from gradcheck_cli.results.catalog import precedence
from gradcheck_cli.results.model import OpResult, Run, label
from gradcheck_cli.results.phrases import count, listed, percent
from gradcheck_cli.system import disk

TITLE = "gradcheck-doctor"
CHECKS, KERNELS = "gradcheck_doctor_checks", "gradcheck_doctor_kernels"
UNJUDGED, TROUBLE = "gradcheck_doctor_unjudged", "gradcheck_doctor_trouble"
PASSED = "it passed, and only --gradcheck-doctor-all judges passing tests"
_MOST_TESTS = 10  # named under one kernel and verdict


def results_in(report: pytest.TestReport, attribute: str) -> list[OpResult]:
    return json_format.parse(getattr(report, attribute)).run.ops if hasattr(report, attribute) else []


def add(report: pytest.TestReport, attribute: str, results: Sequence[OpResult], settings: Settings) -> None:
    """Adds the results to the report. A defect fails a test that has passed, if the options ask for that."""
    if not results:
        return
    setattr(report, attribute, json_format.render(Report(Run({}, list(results)))))
    width = shutil.get_terminal_size().columns
    text = "\n\n".join(
        op_section(result, width=width, verbose=settings.verbose, switch="pytest -v") for result in results
    )
    may_fail = attribute == CHECKS or settings.may_fail_passing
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
    """Puts an exception of ours in the report, since one in a hook would end the user's whole run."""
    try:
        yield
    except disk.DiskFull as error:
        setattr(report, TROUBLE, [f"Nothing was diagnosed, since {error}. {disk.ADVICE}"])
    except Exception:
        _append(report, f"The diagnosis itself failed.\n{traceback.format_exc()}")
        setattr(report, TROUBLE, ["the diagnosis itself failed"])


def _outcome(op: OpResult) -> str:
    allowed = ", ".join(dict.fromkeys(found.rule or label(found) for found in op.allowed))
    return f"{label(op)}, allowing {allowed}" if allowed else label(op)


def line_of_check(op: OpResult) -> str:
    return f"{op.name}: {_outcome(op)} ({op.seconds:.1f} s)"


def lines_of_kernels(ops: Sequence[OpResult]) -> Iterator[str]:
    """Yields a line for each kernel and verdict, the gravest first, and then its tests' findings."""
    groups: dict[tuple[str, str], list[OpResult]] = {}
    for op in sorted(ops, key=lambda op: (precedence(op.verdict, op.cause), op.name)):
        groups.setdefault((op.name, _outcome(op)), []).append(op)
    for (kernel, outcome), group in groups.items():
        seconds = sum(op.seconds for op in group)
        yield f"{kernel}: {outcome} in {count(len(group), 'test')} ({seconds:.1f} s)"
        told = [(op.test, said) for op in group if (said := _claim(op))]
        yield from (f"  {test}: {said}" for test, said in told[:_MOST_TESTS])
        if len(told) > _MOST_TESTS:
            yield f"  and {len(told) - _MOST_TESTS:,} more"


def _claim(op: OpResult) -> str:
    """Returns the op's first finding, and what its test misses."""
    claims = [found.summary for found in op.findings[:1]]
    if misses := [f"{name} {percent(error)} off" for name, error in (op.test_misses or {}).items() if error]:
        claims.append(f"It passes with the gradient of {listed(misses, len(misses))}.")
    elif op.test_misses:
        claims.append("It failed for every error that was put into its gradients on purpose.")
    return " ".join(claims)


def lines_of_unjudged(reasons: Counter[str], *, has_results: bool) -> Iterator[str]:
    if not has_results:
        yield "Nothing was diagnosed." if reasons else "Nothing was diagnosed, since no test ran."
    for reason, tests in reasons.most_common():
        if reason != PASSED or not has_results:
            yield f"Not judged, {count(tests, 'test')}: {reason}."
