"""The stand-alone script for an op that fails at a large size."""

from __future__ import annotations

from gradcheck_cli.checks.script import ALL_WRAPPINGS, Experiment, ScriptTask, fill
from gradcheck_cli.rounding.tolerances import GROSS_ERROR

_REPEATED = """
from gradcheck_cli.checks.large.repeating import Repeater

faulthandler.enable()
repeater = Repeater(lambda *tensors: op(dict(zip(inputs, tensors))), list(inputs.values()), $axes, $seed)
sums = {at: values for at, values in repeater.sums().items() if at in $sums}
for relative, result in repeater.differences($periods, sums):
    name = f"output {result.output}" if result.input is None else f"the gradient of {[*inputs][result.input]}"
    print(f"Between equal samples, {name} differs by {relative:.2g} of its largest entry")
    if relative > $limit:
        sys.exit(f"Reproduced: {name} differs between equal samples.")
"""


def large_experiment(task: ScriptTask) -> list[Experiment]:
    known = task.finding.conditions
    if "periods" not in known:
        return []
    code = fill(_REPEATED, **{**known, "seed": task.finding.seed, "limit": GROSS_ERROR})
    explanation = (
        "It repeats the inputs up to that size, which takes much memory, and compares the results of equal "
        "samples. A fatal signal is the finding itself."
    )
    return [Experiment(code, explanation, ALL_WRAPPINGS)]
