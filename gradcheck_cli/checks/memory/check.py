"""Probes the first seeds' memory, and traces the error that an op's verdict rests on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.facts import Rejection
from gradcheck_cli.checks.findings import point_of
from gradcheck_cli.checks.memory.data import MemoryReport, RunSetup, Scenario, Setup
from gradcheck_cli.checks.memory.inquiry import check_memory
from gradcheck_cli.checks.memory.judge import why_unchecked
from gradcheck_cli.checks.memory.script import memory_experiment
from gradcheck_cli.isolation.messages import Assignment
from gradcheck_cli.isolation.op_workers import VacateGpu
from gradcheck_cli.native.faults import with_native_line
from gradcheck_cli.native.sanitizer import with_kernel_line
from gradcheck_cli.results.model import Finding, Obligation, Status


def _run(exam: Examination) -> Outcome:
    if not exam.workers.isolated:
        why = "the op could not be sent to a worker process"
        return Outcome(obligations=[Obligation(MEMORY.name, Status.NOT_APPLICABLE, why)])
    reports: list[MemoryReport] = []
    for index, point in enumerate(exam.probed_points()):
        reports.append(
            report := check_memory(exam.workers, point, name_tensor=exam.scope.thorough and not index)
        )
        if report.findings:
            # A large op is spared the other probes after any memory error, since they take long.
            unsafe = report.on_plain_call or (report.scenario is not None and exam.is_large)
            return Outcome(
                report.findings, report.notes, [report], {Premise.SAFE_MEMORY} if unsafe else set()
            )
    notes = [note for report in reports for note in report.notes]
    return Outcome(notes=notes, obligations=list(_left_out(exam, reports)))


def _left_out(exam: Examination, reports: Sequence[MemoryReport]) -> Iterator[Obligation]:
    failures = [report.gave_up for report in reports if report.gave_up]
    if len(failures) == len(reports):
        # The first call is the control: if it failed too, that is the op's own finding.
        status = Status.BLOCKED if Premise.RUNS in exam.disproved and exam.findings else Status.FAILED
        yield Obligation(MEMORY.name, status, why_unchecked(failures[0]))
    if reason := next((report.unguarded for report in reports if report.unguarded), None):
        yield Obligation("stray accesses to some tensors", Status.NOT_APPLICABLE, reason)


def locate(finding: Finding, examined: Sequence[Examination]) -> Finding | None:
    """Returns a memory finding with its tensor, and with the native line where that can be had."""
    exam = examined[0]
    if finding.verdict != "memory" or not exam.workers.isolated or "periods" in finding.conditions:
        return None
    point = point_of(finding)
    # Naming takes several workers, each with a CUDA context, so it is not repeated.
    named = (
        r for e in examined for r in e.facts(MemoryReport) if r.named and point_of(r.findings[0]) == point
    )
    report = next(named, None) or check_memory(exam.workers, point)
    if report.scenario:
        finding = replace(report.findings[0], boundary=finding.boundary)
    if finding.cause == "uninitialized":
        return with_native_line(finding, report.allocator, "It was allocated")
    if exam.on_gpu:
        unguarded = RunSetup(point, Setup(report.scenario or Scenario(), side=None))
        exam.workers.ask(VacateGpu())
        return with_kernel_line(
            finding, Assignment(exam.plan.source, exam.device), unguarded, exam.plan.timeout
        )
    return with_native_line(finding, report.native.frames, "The fault is") if report.native else finding


MEMORY = Check(
    "memory",
    _run,
    applies=lambda exam: not exam.facts(Rejection),
    seeks_crashes=True,
    refine=locate,
    experiment=memory_experiment,
)
