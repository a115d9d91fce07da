"""Puts a script together: what was found, the op and its inputs, the experiment, and their helpers."""

from __future__ import annotations

import ast
import shlex
import textwrap
from pathlib import Path

from gradcheck_cli.checks import CHECKS
from gradcheck_cli.checks.script import Experiment, failure_experiment
from gradcheck_cli.plans.cases import without_case
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.report import section, wording
from gradcheck_cli.report.layout import wrap_words
from gradcheck_cli.report.text import one_line, plain
from gradcheck_cli.repro.borrowing import Borrowed, names_in, script_parts_of_checks
from gradcheck_cli.repro.calling import kernel_call, target_call
from gradcheck_cli.results.model import Finding, OpResult, label
from gradcheck_cli.spec.sources import KernelSource, TargetSource

_LENDERS = [
    "gradcheck_cli.repro.script_parts",
    *script_parts_of_checks(),
    "gradcheck_cli.ops.signatures",
    "gradcheck_cli.ops.generators",
    "gradcheck_cli.ops.variations",
    "gradcheck_cli.ops.autotune",
    "gradcheck_cli.ops.patterns",
]
_WIDTH = 108


def script_for(plan: OpPlan, op: OpResult, environment: dict[str, str], path: Path) -> str:
    """Returns the script for the op's first finding. `path` is where it will lie."""
    finding = op.findings[0]
    offers = (check.experiment(plan, op, finding) for check in CHECKS if check.experiment)
    experiment = next(filter(None, offers), None) or failure_experiment(plan, op, finding)
    reference = finding.conditions.get("witness") == "reference"
    if isinstance(plan.source, KernelSource):
        setup, make_case = "", kernel_call(plan.source, without_case(finding.params))
    else:
        assert isinstance(plan.source, TargetSource) and finding.dtype
        sparse = bool(finding.conditions.get("sparse"))
        setup, make_case = target_call(
            plan.source,
            finding.dtype,
            finding.params,
            path.parent.resolve(),
            reference=reference,
            sparse=sparse,
        )
    own = [
        f"DTYPE = torch.{finding.dtype}\nDEVICE = torch.device({op.device!r})\nSEED = {finding.seed}",
        make_case,
        *([_case_definition(finding)] if "case" in names_in(ast.parse(experiment.body)) else []),
        f"def experiment():\n{textwrap.indent(experiment.body, '    ')}",
    ]
    steps = [setup, "if DEVICE.index:\n    torch.cuda.set_device(DEVICE)" * (":" in (op.device or ""))]
    main = "\n".join([*filter(None, steps), "conclude(experiment)"])
    borrowed, needed = Borrowed(), names_in(ast.parse("\n".join([*own, main])))
    for lender in _LENDERS:
        borrowed.take(lender, needed)
    return "\n\n\n".join(
        [
            f"{_header(plan, op, experiment, environment, path)}\n\n{borrowed.imports()}",
            *own,
            "# Helpers follow. The last lines import the op and run the experiment.",
            *borrowed.definitions,
            f"if __name__ == '__main__':\n{textwrap.indent(main, '    ')}\n",
        ]
    )


def _case_definition(finding: Finding) -> str:
    case = "make_case(seed, **options)"
    if finding.conditions.get("pinned"):
        case = f"pinned({case}, seed)"
    if kinds := finding.conditions.get("conventions"):
        case = f"keeping_to({case}, {kinds})"
    if finding.conditions.get("through_grad"):
        case = f"read_from_grad({case})"
    if finding.conditions.get("shielded"):
        case = f"on_copies({case})"
    if finding.check == "gradgradcheck":
        case = f"second_order({case}, seed)"
    return f"def case(seed, **options):\n    return {case}"


def _header(
    plan: OpPlan, op: OpResult, experiment: Experiment, environment: dict[str, str], path: Path
) -> str:
    finding = op.findings[0]
    needs = "the bundled kernel" if isinstance(plan.source, KernelSource) else "the op"
    lines = [
        # Python looks for a file's encoding in its first two lines, so no user's text goes there.
        f"Reproduces a finding of gradcheck-doctor, with nothing but torch, numpy and {needs}.",
        "",
        f"{one_line(op.name)}: {label(finding)}",
        finding.summary,
        *(f"- {evidence}" for evidence in finding.evidence),
        "; ".join(filter(None, (section.place(finding), section.circumstances(finding)))),
        f"Found with: {wording.versions(environment)}",
        "",
        f"Run: python {shlex.quote(path.name)}",
        "If the finding does not show, it prints 'Not reproduced.' and exits with 0.",
        experiment.explanation.format(script=shlex.quote(path.name)),
    ]
    wrapped = [
        part
        for line in plain("\n".join(lines)).splitlines()
        for part in ([line] if line.startswith(" ") or not line else wrap_words(line, _WIDTH, "  "))
    ]
    return "\n".join(f"# {line}".rstrip() for line in wrapped)
