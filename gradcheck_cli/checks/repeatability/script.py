"""The stand-alone script for results that do not repeat."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment, ScriptTask, comparing, fill, results_at_fault

_RUNS = 200
_RUNS_WHEN_LARGE = 10
_REPEATS = """
torch.set_num_threads(max(2, torch.get_num_threads()))  # one thread cannot race
first = $first
for call in range(2, $runs + 1):
    compare(f"in call {call} on the same inputs", run(op, inputs), first)
"""
_STATE = """
if sys.argv[1:]:  # the script has started itself, to make this call the first in its process
    torch.save(run(op, inputs), sys.argv[1])
    sys.exit()
with tempfile.NamedTemporaryFile() as saved:
    subprocess.run([sys.executable, __file__, saved.name], check=True)
    fresh = torch.load(saved.name)

def interrupted(inputs):
    outputs = op(inputs)
    op(copy.deepcopy(other_inputs))
    return outputs

run(op, other_inputs)
for call in range(2, 33):
    compare(f"in call {call}, after one on other inputs", run(op, inputs), fresh)
compare("with another forward before its backward", run(interrupted, inputs), fresh)
"""
# The next seed may draw the same inputs. Scaling them a little keeps them in the op's domain.
_SCALED = """
other_inputs = {name: (0.8 * x.detach()).requires_grad_() if x.requires_grad else x for name, x in inputs.items()}
"""  # noqa: E501
_SWAPPED = "\ninputs, other_inputs = other_inputs, inputs\n"


def repeats_experiment(task: ScriptTask) -> list[Experiment]:
    finding = task.finding
    if finding.verdict != "nondeterminism":
        return []
    compare = comparing(finding.conditions.get("limit", 0.0))
    if finding.cause == "state":
        explanation = "It compares a call that comes first in its process with the same call after others."
        return [
            Experiment(compare + scaled + swapped + _STATE, explanation, with_other_inputs=not scaled)
            for scaled in ("", _SCALED)
            for swapped in ("", _SWAPPED)
        ]
    runs = _RUNS_WHEN_LARGE if task.is_too_large else _RUNS
    code = compare + fill(_REPEATS, runs=runs, first=results_at_fault(finding, "run(op, inputs)"))
    if finding.cause == "race":
        caveat = "A race depends on timing, so other hardware may hide it."
        return [Experiment(code, f"It repeats one call, and looks for more than rounding. {caveat}")]
    explanation = "It repeats one call and compares the results bit for bit. The gradient is right."
    return [Experiment(code, explanation, ["pinned"] if finding.cause == "randomness" else [])]
