"""Fills the folder of --save-repro."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from gradcheck_cli.checks.findings import point_of
from gradcheck_cli.checks.script import ScriptTask
from gradcheck_cli.isolation.fork_server import ForkServer, ForkServerError
from gradcheck_cli.isolation.messages import Assignment, Failure, Reply, Request, Wrappers
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.report.files import write_atomically
from gradcheck_cli.repro.data import CallStudy, RunScript, StudyCall
from gradcheck_cli.repro.script import experiments_for, inputs_file, script_for
from gradcheck_cli.results.model import OpResult, Run
from gradcheck_cli.system.disk import DiskFull

_STEM_LENGTH = 80  # well within what any file system allows a name


def file_name(op: str) -> str:
    """Returns the name of an op's script.

    The prefix keeps it from hiding a module. The digest keeps ops apart whose names look alike.
    """
    stem = re.sub(r"[^a-z0-9_-]+", "-", op.lower())[:_STEM_LENGTH]
    digest = hashlib.sha256(op.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"repro_{stem}.py" if stem == op else f"repro_{stem.strip('-')}-{digest}.py"


def save_scripts(folder: Path, plans: Sequence[OpPlan], run: Run) -> Iterator[Path]:
    """Saves a script for each op with a finding. Raises OSError for what it cannot write."""
    plan_of = {plan.name: plan for plan in plans}
    # A finding with no dtype is about no inputs.
    if ops := [op for op in run.ops if op.findings and op.findings[0].dtype]:
        with closing(ForkServer()) as fork_server:
            for op in ops:
                path = folder / file_name(op.name)
                _ScriptWriter(plan_of[op.name], op, fork_server).write(path, run.environment)
                yield path


@dataclass(frozen=True)
class _ScriptWriter:
    plan: OpPlan
    op: OpResult
    fork_server: ForkServer

    def write(self, path: Path, environment: dict[str, str]) -> None:
        """Writes the first of the finding's scripts that is seen to show it, or else the last."""
        study = self._study()
        task = ScriptTask(self.plan, self.op, study.outputs)
        experiments = experiments_for(task)
        for experiment in experiments:
            text = script_for(task, experiment, study.plain, environment, path)
            if study.plain and study.plain.saved and inputs_file(path).name in text:
                inputs_file(path).write_bytes(study.plain.saved)
            write_atomically(path, text)
            if experiment is experiments[-1] or self._shows_the_finding(path):
                return

    def _study(self) -> CallStudy:
        finding = self.op.findings[0]
        if finding.conditions.get("stage") == "load":
            return CallStudy()
        may_hang = finding.cause == "timeout" or (finding.verdict, finding.cause) == ("inconclusive", None)
        point = replace(point_of(finding), wrappers=Wrappers())
        request = StudyCall(point, may_call=not may_hang, may_read_garbage=finding.verdict == "memory")
        reply = self._ask(self.plan.source, request)
        if isinstance(reply, Failure):
            reply = reply.journal[-1] if reply.journal else None
        return reply or CallStudy()

    def _shows_the_finding(self, script: Path) -> bool:
        """Whether it ends as the finding says: with its own verdict, the same exception, or a crash."""
        ending = self._ask(OpSource(), RunScript(script.resolve()))
        if not isinstance(ending, Failure):
            return bool(ending)
        if ending.kind != "exception":
            return ending.kind == "signal" and self.op.verdict == "memory"
        # A message may hold sizes and addresses, which differ from one call to the next.
        words = re.sub(r"\d+", "", f"{ending.name}: {ending.message}".partition("\n")[0])[:80]
        return any(words in re.sub(r"\d+", "", line) for line in self.op.findings[0].evidence)

    def _ask(self, source: OpSource, request: Request[Reply]) -> Reply | Failure | None:
        """Returns a new worker's answer, or None if no worker can be had."""
        assignment = Assignment(source, self.op.device or "cpu")
        try:
            with closing(OpWorkers(self.fork_server, assignment, self.plan.timeout)) as workers:
                return workers.ask(request)
        except (ForkServerError, DiskFull):
            return None
