"""Puts a script together: what was found, the op and its inputs, the experiment, and any helpers."""

from __future__ import annotations

import ast
import re
import shlex
import sys
import textwrap
from collections.abc import Collection
from pathlib import Path

from gradcheck_cli.checks import CHECKS
from gradcheck_cli.checks.script import Experiment, ScriptTask, failure_experiment
from gradcheck_cli.report import wording
from gradcheck_cli.report.layout import wrap_words
from gradcheck_cli.report.section import place
from gradcheck_cli.report.text import one_line, plain, with_short_paths
from gradcheck_cli.repro.borrowing import Import, borrow, free_names, imports_in
from gradcheck_cli.repro.data import PlainSetup
from gradcheck_cli.repro.setup import definitions, user_imports
from gradcheck_cli.results.model import label
from gradcheck_cli.spec.sources import TargetSource

_WIDTH = 108
_MOST_HELPER_LINES = 40  # more go after the reproduction, which a reader should see first
# What a script's own code may use without importing it.
_USUAL_IMPORTS = ast.parse(
    "import copy, faulthandler, importlib.util, pkgutil, subprocess, sys, tempfile, torch\n"
    "from pathlib import Path"
).body


def experiments_for(task: ScriptTask) -> list[Experiment]:
    """Returns the ways to show the finding, the plainest first."""
    if task.finding.conditions.get("stage") == "load" and isinstance(task.plan.source, TargetSource):
        return [Experiment("", "It only imports the op.")]
    offers = (check.experiment(task) for check in CHECKS if check.experiment)
    return next(filter(None, offers), None) or [failure_experiment(task)]


def inputs_file(script: Path) -> Path:
    return script.with_suffix(".pt")


def script_for(
    task: ScriptTask,
    experiment: Experiment,
    setup: PlainSetup | None,
    environment: dict[str, str],
    path: Path,
) -> str:
    """Returns the text of a script that will lie at `path`."""
    source = task.plan.source
    code = experiment.code and f"{definitions(task, setup, experiment)}\n{experiment.code}"
    code, imports = _without_imports(f"{code.rstrip()}\nprint('Not reproduced.')")
    used, start = free_names(ast.parse(code)), []
    if isinstance(source, TargetSource):
        roles = used if experiment.code else ["target", "factory", "plain"]
        start.append(user_imports(source, path.parent.resolve(), roles))
    if "INPUTS" in used:
        start.append(f"INPUTS = HERE / {inputs_file(path).name!r}")
    if task.on_gpu and task.op.device != "cuda":
        start.append(f"torch.cuda.set_device({task.op.device!r})")
    code = "\n".join([*start, "", code])
    used = free_names(ast.parse(code))
    borrowed = borrow({name: each for name, each in imports.items() if name in used}, code)
    helpers = "\n\n".join(borrowed.definitions)
    if helpers.count("\n") > _MOST_HELPER_LINES:
        note = "# The rest is copied from gradcheck-doctor, so that the script runs without it."
        code = f"def main():\n{textwrap.indent(code.strip(), '    ')}\n\n{note}\n\n{helpers}\n\nmain()"
    else:
        code = f"{helpers}\n\n{code}"
    future = ["from __future__ import annotations"] if helpers else []
    parts = [_header(task, experiment, environment, path), *future, *_import_groups(borrowed.imports), code]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts)) + "\n"


def _without_imports(code: str) -> tuple[str, dict[str, Import]]:
    """Returns the code without its import statements, and those together with the usual ones."""
    statements, lines = ast.parse(code).body, code.split("\n")
    imports = {
        name: each for node in (*_USUAL_IMPORTS, *statements) for name, each in imports_in(node).items()
    }
    dropped = {node.lineno - 1 for node in statements if imports_in(node)}
    return "\n".join(line for at, line in enumerate(lines) if at not in dropped), imports


def _import_groups(imports: Collection[tuple[str | None, str]]) -> list[str]:
    """Returns the imports from the standard library, and then the others."""
    statements = [(name, f"import {name}") for name in sorted(name for origin, name in imports if not origin)]
    for module in sorted({origin for origin, _ in imports if origin}):
        names = sorted(name for origin, name in imports if origin == module)
        statements.append((module, f"from {module} import {', '.join(names)}"))
    standard = [line for name, line in statements if re.split(r"\W", name)[0] in sys.stdlib_module_names]
    return ["\n".join(standard), "\n".join(line for _, line in statements if line not in standard)]


def _header(task: ScriptTask, experiment: Experiment, environment: dict[str, str], path: Path) -> str:
    finding = task.finding
    lines = [
        # Python looks for a file's encoding in its first two lines, so no user's text goes there.
        "Reproduces a finding of gradcheck-doctor. Once that no longer shows, it exits with 0.",
        "",
        f"{one_line(task.op.name)}: {label(finding)}. {finding.summary}",
        *finding.evidence[:1],
        *filter(None, [place(finding) and f"Where: {place(finding)}"]),
        experiment.explanation.format(script=shlex.quote(path.name)),
        f"Found with {wording.versions(environment)}",
    ]
    wrapped = [
        part
        for line in plain(with_short_paths("\n".join(lines))).splitlines()
        for part in ([line] if line.startswith(" ") or not line else wrap_words(line, _WIDTH))
    ]
    return "\n".join(f"# {line}".rstrip() for line in wrapped)
