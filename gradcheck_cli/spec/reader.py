"""Reads spec files into plans, and gathers the problems of them all."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.quoting import show, unknown
from gradcheck_cli.spec import limits, schema
from gradcheck_cli.spec.document import Node, read_document
from gradcheck_cli.spec.op_reader import OpReader, op_name
from gradcheck_cli.spec.overrides import Overrides, apply_flags, read_flags
from gradcheck_cli.spec.problems import Problem, Problems, SpecError, TooManyProblems
from gradcheck_cli.spec.validation import given, validate

_OPS_FORM = "a spec lists its ops under 'ops:', each starting with '- name: ...'"


def load_specs(paths: Sequence[Path], overrides: Overrides) -> list[OpPlan]:
    """Returns the plans of the selected ops, in the order written. Raises SpecError with the problems."""
    problems = Problems()
    with suppress(TooManyProblems):
        plans = _read_files(paths, overrides, problems)
    if problems:
        raise SpecError(_in_reading_order(problems))
    return plans


def _read_files(paths: Sequence[Path], overrides: Overrides, problems: list[Problem]) -> list[OpPlan]:
    flags = read_flags(overrides, problems)
    files = {os.path.realpath(path): Path(path) for path in paths}.values()
    declared: dict[str, Node] = {}
    plans = []
    trials = 0
    names_known = True
    for path in files:
        defaults, ops = _read_file(path, problems)
        names_known &= bool(ops)
        for node in ops:
            _declare(node, declared, problems)
            plan = OpReader(node, defaults, path.parent.resolve(), problems).plan()
            if plan is None or (overrides.only and plan.name not in overrides.only):
                continue
            plans.append(apply_flags(plan, flags, overrides.options, str(path)))
            trials += _trial_count(plans[-1])
            if trials > limits.TRIALS:
                claim = f"this op brings the run to {trials:,} trials, past the limit of {limits.TRIALS:,}"
                advice = "shorten its lists, lower repeats, or select ops with --only"
                problems.append(node.problem(f"{claim}; {advice}"))
                return []
    if names_known:
        missing = [name for name in overrides.only if name not in declared]
        problems += [Problem(f"--only: {unknown('op', name, declared)}") for name in missing]
    return plans


def _read_file(path: Path, problems: list[Problem]) -> tuple[dict[str, Node], list[Node]]:
    """Returns the file's defaults and its ops."""
    root = read_document(path, problems)
    if root is None:
        return {}, []
    if not isinstance(root.content, dict):
        hint = "; to check a script, use 'gradcheck-doctor watch'" if path.suffix == ".py" else ""
        problems.append(root.problem(_OPS_FORM + hint))
        return {}, []
    sections = {key: child for key, child in root.content.items() if not key.startswith("x-")}
    validate(schema.Spec, dataclasses.replace(root, content=sections), problems)
    defaults, ops = _defaults(sections.get("defaults"), problems), _ops(root.at("ops"), problems)
    expanded = [root, *(value for op in ops for key, value in defaults.items() if key not in op.content)]
    for unit, total, limit in (
        ("values", sum(node.size for node in expanded), limits.VALUES),
        ("characters", sum(node.characters for node in expanded), limits.CHARACTERS),
    ):
        if total > limit:
            message = f"with these defaults in each op, the spec passes the limit of {limit:,} {unit}"
            problems.append(root.at("defaults").problem(message))
            return {}, []
    return defaults, ops


def _defaults(node: Node | None, problems: list[Problem]) -> dict[str, Node]:
    if node is None or node.content is None:
        return {}
    if not isinstance(node.content, dict):
        problems.append(node.problem("defaults: expected a mapping such as {dtypes: [float64]}"))
        return {}
    validate(schema.Defaults, node, problems)
    return {key: child for key, child in given(node).items() if key in schema.Defaults.model_fields}


def _ops(node: Node, problems: list[Problem]) -> list[Node]:
    if not isinstance(node.content, list) or not node.content:
        problems.append(node.problem(_OPS_FORM))
        return []
    if len(node.content) > limits.OPS:
        problems.append(node.problem(f"{len(node.content):,} ops pass the limit of {limits.OPS:,} in a file"))
        return []
    problems += [op.problem(_OPS_FORM) for op in node.content if not isinstance(op.content, dict)]
    return [op for op in node.content if isinstance(op.content, dict)]


def _declare(node: Node, declared: dict[str, Node], problems: list[Problem]) -> None:
    name = op_name(node)
    if first := declared.get(name):
        problems.append(node.problem(f"duplicate op name {show(name)}, first at {first.file}:{first.line}"))
    elif name:
        declared[name] = node


def _trial_count(plan: OpPlan) -> int:
    return plan.repeats * math.prod(
        map(len, (plan.dtypes, plan.checks, plan.settings, *plan.sweeps.values()))
    )


def _in_reading_order(problems: list[Problem]) -> list[Problem]:
    files = list(dict.fromkeys(problem.file for problem in problems))
    return sorted(problems, key=lambda problem: (files.index(problem.file), problem.line or 0))
