"""The folder that --save-repro fills."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.report.files import check_writable, write_atomically
from gradcheck_cli.repro.script import script_for
from gradcheck_cli.results.model import Run

_STEM_LENGTH = 80  # well within what any file system allows a name


def file_name(op: str) -> str:
    """Returns the name of an op's script.

    The prefix keeps it from hiding a module. The digest keeps ops apart whose names look alike.
    """
    stem = re.sub(r"[^a-z0-9_-]+", "-", op.lower())[:_STEM_LENGTH]
    digest = hashlib.sha256(op.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"repro_{stem}.py" if stem == op else f"repro_{stem.strip('-')}-{digest}.py"


class ReproFolder:
    """Saves a script for each op with a finding. Raises OSError for what it cannot write."""

    def __init__(self, path: Path, plans: Sequence[OpPlan]) -> None:
        self.path = path
        self._plans = {plan.name: plan for plan in plans}
        path.mkdir(parents=True, exist_ok=True)
        check_writable(path / file_name("op"))

    def save(self, run: Run) -> Iterator[Path]:
        for op in run.ops:
            if op.findings and op.findings[0].dtype:  # one with no dtype is about no inputs
                path = self.path / file_name(op.name)
                write_atomically(path, script_for(self._plans[op.name], op, run.environment, path))
                yield path
