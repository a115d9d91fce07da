"""The folder that --save-repro fills."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from gradcheck_cli.checks.findings import point_of
from gradcheck_cli.checks.script import ScriptTask
from gradcheck_cli.isolation.fork_server import ForkServer, ForkServerError
from gradcheck_cli.isolation.messages import Assignment, Failure, Request, Wrappers
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.report.files import check_writable, write_atomically
from gradcheck_cli.repro.data import CallStudy, RunScript, StudyCall
from gradcheck_cli.repro.script import experiments_for, inputs_file, script_for
from gradcheck_cli.results.model import Finding, OpResult, Run
from gradcheck_cli.system.disk import DiskFull

_STEM_LENGTH = 80  # well within what any file system allows a name

# Answers a request in a new worker with this source, or gives None if there are no workers.
Ask = Callable[[OpSource, Request[Any]], Any]


def file_name(op: str) -> str:
    """Returns the name of an op's script.

    The prefix keeps it from hiding a module. The digest keeps ops apart whose names look alike.
    """
    stem = re.sub(r"[^a-z0-9_-]+", "-", op.lower())[:_STEM_LENGTH]
    digest = hashlib.sha256(op.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"repro_{stem}.py" if stem == op else f"repro_{stem.strip('-')}-{digest}.py"


def _study(plan: OpPlan, op: OpResult, ask: Ask) -> CallStudy:
    finding = op.findings[0]
    if finding.conditions.get("stage") == "load":
        return CallStudy()
    may_hang = finding.cause == "timeout" or (finding.verdict, finding.cause) == ("inconclusive", None)
    reply = ask(
        plan.source, StudyCall(replace(point_of(finding), wrappers=Wrappers()), may_call=not may_hang)
    )
    if isinstance(reply, Failure):
        reply = reply.journal[-1] if reply.journal else None
    return reply or CallStudy()


def _shows(finding: Finding, ending: bool | Failure | None) -> bool:
    """Whether a script ended as the finding says: with its own verdict, the same exception, or a crash."""
    if not isinstance(ending, Failure):
        return bool(ending)
    if ending.kind != "exception":
        return ending.kind == "signal" and finding.verdict == "memory"
    # A message may hold sizes and addresses, which differ from one call to the next.
    words = re.sub(r"\d+", "", f"{ending.name}: {ending.message}".partition("\n")[0])[:80]
    return any(words in re.sub(r"\d+", "", line) for line in finding.evidence)


def write_script(plan: OpPlan, op: OpResult, environment: dict[str, str], path: Path, ask: Ask) -> None:
    """Writes the first of the finding's scripts that is seen to show it, or else the last."""
    study = _study(plan, op, ask)
    task = ScriptTask(plan, op, study.outputs)
    experiments = experiments_for(task)
    for experiment in experiments:
        text = script_for(task, experiment, study.plain, environment, path)
        if study.plain and study.plain.saved and inputs_file(path).name in text:
            inputs_file(path).write_bytes(study.plain.saved)
        write_atomically(path, text)
        if experiment is experiments[-1] or _shows(task.finding, ask(OpSource(), RunScript(path.resolve()))):
            return


class ReproFolder:
    """Saves a script for each op with a finding. Raises OSError for what it cannot write."""

    def __init__(self, path: Path, plans: Sequence[OpPlan]) -> None:
        self.path = path
        self._plans = {plan.name: plan for plan in plans}
        path.mkdir(parents=True, exist_ok=True)
        check_writable(path / file_name("op"))

    def save(self, run: Run) -> Iterator[Path]:
        with ExitStack() as stack:
            fork_server = cache(lambda: stack.enter_context(closing(ForkServer())))
            for op in run.ops:
                if not (op.findings and op.findings[0].dtype):  # one with no dtype is about no inputs
                    continue
                plan, path = self._plans[op.name], self.path / file_name(op.name)

                def ask(source: OpSource, request: Request[Any], op: OpResult = op) -> Any:
                    assignment = Assignment(source, op.device or "cpu")
                    try:
                        with closing(
                            OpWorkers(fork_server(), assignment, self._plans[op.name].timeout)
                        ) as workers:
                            return workers.ask(request)
                    except (ForkServerError, DiskFull):
                        return None

                write_script(plan, op, run.environment, path, ask)
                yield path
