"""Examines an op at one check, dtype and choice of parameters.

The order is that of the evidence: memory, repeatability, autograd's contract, and only then the gradient.
A fault at an earlier step can look like any later one, so it ends the probing.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import cast

from gradcheck_cli.diagnosis.findings import finding
from gradcheck_cli.evidence.base import Failure, Point
from gradcheck_cli.evidence.survey import TakeSurvey
from gradcheck_cli.isolation.crew import Crew
from gradcheck_cli.session.behaviour import ask_for_repeats, check_behaviour
from gradcheck_cli.session.memory import MemoryCheck, check_memory
from gradcheck_cli.session.record import PROBED_SEEDS, Brief, Examination, Scope
from gradcheck_cli.session.repeatability import TRACES
from gradcheck_cli.session.seeds import check_seeds
from gradcheck_cli.session.trials import Manner


def examine(brief: Brief, point: Point, scope: Scope) -> Examination:
    exam = Examination(point, scope)
    runs = _take_survey(brief, exam)
    if exam.rejection and (exam.rejection.stage == "load" or not scope.thorough):
        return exam
    check_seeds(brief, exam, probe=_probe(brief, exam, beyond_memory=runs and not scope.memory_only))
    return exam


def _take_survey(brief: Brief, exam: Examination) -> bool:
    """Whether the op runs in both directions, so that the probes have something to measure."""
    brief.say("first call")
    failures = []
    for point in map(exam.at, exam.scope.seeds[:PROBED_SEEDS]):
        reply = brief.asker.ask(TakeSurvey(point))
        if not isinstance(reply, Failure):
            break
        failures.append(reply)
        exam.fail(reply, point)
        if reply.stage == "load" or reply.spoils_worker:
            break
    if isinstance(reply, Failure):
        exam.rejection = None if reply.spoils_worker and reply.stage != "load" else failures[0]
        return False
    exam.point, exam.survey, exam.manner = point, reply, Manner(too_large=reply.too_large)
    exam.notes += reply.notes
    if reply.too_large and isinstance(brief.asker, Crew):
        brief.asker.most_waiting = 0  # the op needs the memory
    if reply.untracked and reply.differentiable and point.check == "gradcheck":
        outputs = ", ".join(map(str, reply.untracked))
        exam.notes.append(f"Not checked, since it does not require grad: output {outputs}.")
    if reply.backward:
        exam.fail(reply.backward, point)
    elif not reply.dense:
        summary = "The probes take dense tensors only, so stock gradcheck's word is all there is."
        advice = "Wrap the op so that it takes and returns dense tensors, such as a sparse tensor's values."
        exam.findings.append(finding("inconclusive", None, summary, [advice], point))
    return reply.dense and not reply.backward


def _probe(brief: Brief, exam: Examination, *, beyond_memory: bool) -> bool:
    """Returns whether the Jacobian is worth measuring."""
    points = exam.probed_points() if brief.asker.isolated and not exam.rejection else []
    repeats = cache(partial(ask_for_repeats, brief, exam))
    found = _check_memory(brief, exam, points[:1], name_tensor=exam.scope.thorough)
    if points and not found:
        other_seeds = cache(partial(_check_memory, brief, exam, points[1:], name_tensor=False))
        # On the CPU, other work would take the cores on which the repeats' threads race.
        if beyond_memory and exam.scope.thorough and not exam.large and brief.device.startswith("cuda"):
            if exam.survey and not exam.survey.configures_driver:
                cast(Crew, brief.asker).hire_ahead(TRACES)
            brief.asker.map(lambda work: work(), [other_seeds, repeats])
        found = other_seeds()
    if found:
        exam.manner = replace(exam.manner, fresh=found.on_plain_call)
        if found.on_plain_call or exam.large:
            return False
    brief.say("repeatability")
    return beyond_memory and check_behaviour(brief, exam, repeats())


def _check_memory(
    brief: Brief, exam: Examination, points: list[Point], *, name_tensor: bool
) -> MemoryCheck | None:
    """The first check that finds something."""
    for point in points:
        brief.say("memory")
        check = check_memory(cast(Crew, brief.asker), point, name_tensor=name_tensor)
        exam.notes += check.notes
        exam.findings += check.findings
        if check.findings:
            return check
    return None
