"""The stand-alone script for a failing test with no defect behind it."""

from __future__ import annotations

from gradcheck_cli.checks.script import NOT_IN_OWN_TEST, Experiment, ScriptTask, own_test

_CAVEATS = {
    "precision": "If it fails, that is the test's fault: the gradient is right.",
    "inconclusive": "Whichever way that ends, it does not show whether the gradient is right.",
}


def stock_experiment(task: ScriptTask) -> list[Experiment]:
    caveat = _CAVEATS.get(task.finding.verdict)
    if caveat is None or task.is_too_large or task.finding.check == "reference":
        return []
    return [Experiment(own_test(task), f"It runs torch's own check. {caveat}", NOT_IN_OWN_TEST)]
