"""The stand-alone script for an op that fails at a large size."""

from __future__ import annotations

from gradcheck_cli.checks.script import ALL_WRAPPINGS, Experiment, ScriptTask, fill

_REPEATED = """
from gradcheck_cli.checks.large.script_parts import compare_equal_samples

faulthandler.enable()
compare_equal_samples(op, inputs, seed=$seed, axes=$axes, periods=$periods, summed=$sums)
"""


def large_experiment(task: ScriptTask) -> list[Experiment]:
    known = task.finding.conditions
    if "periods" not in known:
        return []
    code = fill(
        _REPEATED, seed=task.finding.seed, axes=known["axes"], periods=known["periods"], sums=known["sums"]
    )
    explanation = (
        "It repeats the inputs up to that size, which takes much memory, and compares the results of equal "
        "samples. A fatal signal is the finding itself."
    )
    return [Experiment(code, explanation, ALL_WRAPPINGS)]
