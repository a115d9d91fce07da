"""Writes a finding's scripts without a worker."""

from dataclasses import replace

from gradcheck_cli.checks.findings import point_of
from gradcheck_cli.checks.script import ScriptTask
from gradcheck_cli.repro.data import CallStudy, StudyCall
from gradcheck_cli.repro.script import experiments_for, inputs_file, script_for
from gradcheck_cli.results.model import OpResult
from tests.in_process import ThisProcess


def scripts_for(plan, finding, path, *, device="cpu", plain=True):
    """Returns each script that may show the finding, the plainest first. Without `plain`, no op is called."""
    workers = ThisProcess(replace(plan, device="cpu"))
    study = workers.ask(StudyCall(point_of(finding), may_call=True)) if plain else CallStudy()
    if study.plain and study.plain.saved:
        inputs_file(path).write_bytes(study.plain.saved)
    op = OpResult(plan.name, finding.verdict, finding.cause, finding.defect, [finding], device=device)
    task = ScriptTask(plan, op, study.outputs)
    return [script_for(task, experiment, study.plain, {}, path) for experiment in experiments_for(task)]
