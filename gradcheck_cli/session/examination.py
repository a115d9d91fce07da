"""Examines an op at one check, dtype and choice of parameters.

The order is that of the evidence: memory, repeatability, autograd's contract, and only then the gradient.
A fault at an earlier step can look like any later one, so it ends the probing.
"""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from gradcheck_cli.diagnosis.findings import finding
from gradcheck_cli.evidence.base import Failure, Point
from gradcheck_cli.evidence.survey import TakeSurvey
from gradcheck_cli.isolation.crew import Crew
from gradcheck_cli.session.behaviour import check_behaviour
from gradcheck_cli.session.memory import check_memory
from gradcheck_cli.session.record import PROBED_SEEDS, Brief, Examination, Scope
from gradcheck_cli.session.seeds import check_seeds
from gradcheck_cli.session.trials import Manner


def examine(brief: Brief, point: Point, scope: Scope) -> Examination:
    exam = Examination(point, scope)
    runs = _take_survey(brief, exam)
    if exam.rejection and (exam.rejection.stage == "load" or not scope.thorough):
        return exam
    sound = _check_memory(brief, exam) and runs and not scope.memory_only and check_behaviour(brief, exam)
    check_seeds(brief, exam, probe=sound)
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
    if isinstance(brief.asker, Crew):
        # Waiting workers hold device memory, which a large op needs.
        brief.asker.takes_head_starts = not (reply.too_large or reply.configures_driver)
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


def _check_memory(brief: Brief, exam: Examination) -> bool:
    """Whether the op's other measurements can be trusted."""
    if not brief.asker.isolated or exam.rejection:
        return True
    brief.say("memory")
    for index, point in enumerate(exam.probed_points()):
        check = check_memory(cast(Crew, brief.asker), point, name_tensor=exam.scope.thorough and not index)
        exam.notes += check.notes
        exam.findings += check.findings
        if check.findings:
            exam.manner = replace(exam.manner, fresh=check.on_plain_call)
            return not check.on_plain_call and not exam.large
    return True
