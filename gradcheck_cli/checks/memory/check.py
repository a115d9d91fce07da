"""Probes the first seeds' memory, and traces the error that an op's verdict rests on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise
from gradcheck_cli.checks.facts import Rejection
from gradcheck_cli.checks.failures import headline
from gradcheck_cli.checks.findings import point_of
from gradcheck_cli.checks.memory.data import MemoryReport, RunSetup, Scenario, Setup
from gradcheck_cli.checks.memory.inquiry import check_memory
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
    reports = []
    for index, point in enumerate(exam.probed_points()):
        name_tensor = exam.scope.thorough and not index
        reports.append(report := check_memory(exam.workers, point, name_tensor=name_tensor))
        if report.findings:
            # A large op is spared the other probes after any memory error, since they take long.
            unsafe = report.on_plain_call or (report.scenario is not None and exam.is_large)
            disproves = {Premise.SAFE_MEMORY} if unsafe else set()
            return Outcome(report.findings, facts=[report] if name_tensor else [], disproves=disproves)
    left_out = []
    if (failure := reports[0].gave_up) and all(report.gave_up for report in reports):
        # The first call is the control: if it failed too, that is the op's own finding.
        status = Status.BLOCKED if Premise.RUNS in exam.disproved and exam.findings else Status.FAILED
        stage = "backward" if failure.kind == "exception" and failure.stage == "backward" else "call"
        why = f"the {stage} failed on guarded tensors: {headline(failure)}"
        left_out.append(Obligation(MEMORY.name, status, why))
    if reason := next((report.unguarded for report in reports if report.unguarded), None):
        left_out.append(Obligation("stray accesses to some tensors", Status.NOT_APPLICABLE, reason))
    return Outcome(notes=[note for report in reports for note in report.notes], obligations=left_out)


def locate(finding: Finding, examined: Sequence[Examination]) -> Finding | None:
    """Returns a memory finding with its tensor, and with the native line where that can be had."""
    exam = examined[0]
    if finding.verdict != "memory" or not exam.workers.isolated or "periods" in finding.conditions:
        return None
    point = point_of(finding)
    # Naming takes several workers, each with a CUDA context, so it is not repeated.
    named = (r for e in examined for r in e.facts(MemoryReport) if point_of(r.findings[0]) == point)
    report = next(named, None) or check_memory(exam.workers, point)
    if report.scenario:
        finding = replace(report.findings[0], boundary=finding.boundary)
    if finding.cause == "uninitialized":
        return with_native_line(finding, report.frames, "It was allocated")
    if exam.on_gpu:
        unguarded = RunSetup(point, Setup(report.scenario or Scenario(), side=None))
        exam.workers.ask(VacateGpu())
        return with_kernel_line(
            finding, Assignment(exam.plan.source, exam.device), unguarded, exam.plan.timeout
        )
    return with_native_line(finding, report.frames, "The fault is")


MEMORY = Check(
    "memory",
    _run,
    applies=lambda exam: not exam.facts(Rejection),
    seeks_crashes=True,
    refine=locate,
    experiment=memory_experiment,
)
