"""Puts a script together: what was found, the op and its inputs, the experiment, and any helpers."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from gradcheck_cli.checks import CHECKS
from gradcheck_cli.checks.script import Experiment, ScriptTask, failure_experiment
from gradcheck_cli.report import wording
from gradcheck_cli.report.layout import wrap_words
from gradcheck_cli.report.section import place
from gradcheck_cli.report.text import one_line, plain, with_short_paths
from gradcheck_cli.repro.borrowing import borrow, globals_read
from gradcheck_cli.repro.data import OpCode
from gradcheck_cli.repro.setup import definitions, user_imports
from gradcheck_cli.results.model import label
from gradcheck_cli.results.quoting import shell_command
from gradcheck_cli.spec.sources import TargetSource

_WIDTH = 108
_MOST_HELPER_LINES = 40  # more go after the reproduction, which a reader should see first
_OWN_IMPORT = re.compile(r"(?m)^from (?:gradcheck_cli|torch)\b.*\n")
# What a script's own code may use without importing it. It gets only what it uses.
_USUAL_IMPORTS = """
import copy, ctypes, faulthandler, importlib.util, mmap, numpy, pkgutil, subprocess, sys, tempfile, torch
from pathlib import Path
from gradcheck_cli.ops.accumulating import through_grad
from gradcheck_cli.ops.autotune import ForcedConfigs
from gradcheck_cli.ops.conventions import Conventions
from gradcheck_cli.ops.cotangents import Unused, sliced, stride_zero, transposed
from gradcheck_cli.ops.generators import Pins, seed_generators
from gradcheck_cli.ops.holders import Holders
from gradcheck_cli.ops.patterns import drawn_sparse
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.sparse import with_dense_gradients
from gradcheck_cli.ops.target import flatten_target
from gradcheck_cli.ops.under_test import draw_cotangents
from gradcheck_cli.ops.variations import for_frequent_indices, in_sizes_of, with_values_of
from gradcheck_cli.plans.cases import Case
"""


def experiments_for(task: ScriptTask) -> list[Experiment]:
    """Returns the ways to show the finding, the plainest first."""
    if task.finding.conditions.get("stage") == "load" and isinstance(task.plan.source, TargetSource):
        return [Experiment("", "It only imports the op.")]
    offers = (check.experiment(task) for check in CHECKS if check.experiment)
    return next(filter(None, offers), None) or [failure_experiment(task)]


def inputs_file(script: Path) -> Path:
    return script.with_suffix(".pt")


def script_for(
    task: ScriptTask, experiment: Experiment, plain: OpCode | None, environment: dict[str, str], path: Path
) -> str:
    """Returns the text of a script that will lie at `path`."""
    code = f"{definitions(task, plain, experiment)}\n{experiment.code.rstrip()}\n" if experiment.code else ""
    imports, code = _USUAL_IMPORTS + "".join(_OWN_IMPORT.findall(code)), _OWN_IMPORT.sub("", code)
    used, start = globals_read(code), []
    if isinstance(task.plan.source, TargetSource):
        start += user_imports(task.plan.source, path.parent.resolve(), used if experiment.code else None)
    if "INPUTS" in used:
        start.append(f"INPUTS = HERE / {inputs_file(path).name!r}")
    if task.on_gpu and task.op.device != "cuda":
        start.append(f"torch.cuda.set_device({task.op.device!r})")
    code = "\n".join([*start, "", f"{code}print('Not reproduced.')"])
    statements, helpers = borrow(imports, code)
    if helpers:
        statements.insert(0, "from __future__ import annotations")
    if helpers.count("\n") > _MOST_HELPER_LINES:
        note = "# The rest is copied from gradcheck-doctor, so that the script runs without it."
        body = [f"def main():\n{textwrap.indent(code.strip(), '    ')}", note, helpers, "main()"]
    else:
        body = [helpers, code]
    parts = [_header(task, experiment, environment, path), "\n".join(statements), *body]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts)) + "\n"


def _header(task: ScriptTask, experiment: Experiment, environment: dict[str, str], path: Path) -> str:
    finding = task.finding
    lines = [
        # Python looks for a file's encoding in its first two lines, so no user's text goes there.
        "Reproduces a finding of gradcheck-doctor. Once that no longer shows, it exits with 0.",
        "",
        f"{one_line(task.op.name)}: {label(finding)}. {finding.summary}",
        *finding.evidence[:1],
        *filter(None, [place(finding) and f"Where: {place(finding)}"]),
        experiment.explanation.format(script=shell_command(path.name)),
        f"Found with {wording.versions(environment)}",
    ]
    wrapped = [
        part
        for line in plain(with_short_paths("\n".join(lines))).splitlines()
        for part in ([line] if line.startswith(" ") or not line else wrap_words(line, _WIDTH))
    ]
    return "\n".join(f"# {line}".rstrip() for line in wrapped)
