"""Keeps a script's arguments out of its results, which users commit and upload."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.results.model import Finding, OpResult
from gradcheck_cli.supervision.program import Program


def without_secrets(op: OpResult, program: Program) -> OpResult:
    """Returns the result with possible secrets hidden wherever it quotes the script's errors or values."""
    hide = program.without_secrets

    def cleaned(found: Finding) -> Finding:
        if raised := found.conditions.get("raised"):
            found = replace(found, conditions=found.conditions | {"raised": hide(raised)})
        return replace(found, summary=hide(found.summary), evidence=list(map(hide, found.evidence)))

    return replace(
        op,
        findings=list(map(cleaned, op.findings)),
        allowed=list(map(cleaned, op.allowed)),
        trials=[replace(trial, detail=trial.detail and hide(trial.detail)) for trial in op.trials],
        fix=op.fix and replace(op.fix, advice=hide(op.fix.advice), call=op.fix.call and hide(op.fix.call)),
        notes=list(map(hide, op.notes)),
        unchecked=[replace(each, why=hide(each.why)) for each in op.unchecked],
    )
