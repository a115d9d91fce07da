"""The stand-alone script for an overwritten argument, or a second backward that differs."""

from __future__ import annotations

from gradcheck_cli.checks.script import Code, Experiment, ScriptTask, fill, rounded

_FORWARD = """
given = {name: x.clone() for name, x in inputs.items()}
outputs = [y for y in op(given) if y.requires_grad]
grad_outputs = [torch.randn_like(y) for y in outputs]
sent = copy.deepcopy(grad_outputs)
"""
_OVERWRITES = """
torch.autograd.backward(outputs, sent)
for before, after in $pairs:
    if (changed := (before - after).abs() > 0).any():
        sys.exit(f"Reproduced: the $claim from {before[changed][0]} to {after[changed][0]}.")
"""
_SECOND_BACKWARD = """
def backward(sent):
    torch.manual_seed(0)
    return torch.autograd.grad(outputs, inputs[$name], sent, retain_graph=True)[0].clone()

first, second = backward(sent), backward(grad_outputs)
if (off := ~second.isclose(first, rtol=0, atol=$limit * first.abs().max().item())).any():
    sys.exit(f"Reproduced: the first backward gives {first[off][0]}, and the second {second[off][0]}.")
"""


def overwriting_experiment(task: ScriptTask) -> list[Experiment]:
    finding, explanation = task.finding, "It compares the op's arguments before and after a call."
    if finding.rule == "overwrites-input":
        pairs = fill("[(inputs[$name], given[$name])]", name=finding.input)
        code = fill(_OVERWRITES, pairs=pairs, claim=Code("op changed its input"))
    elif finding.rule == "overwrites-cotangent":
        code = fill(_OVERWRITES, pairs=Code("zip(grad_outputs, sent)"), claim=Code("op changed grad_output"))
    elif finding.rule == "single-backward":
        code = fill(_SECOND_BACKWARD, name=finding.input, limit=rounded(finding.conditions["limit"]))
        explanation = "It runs the backward twice through one graph, and compares the gradients."
    else:
        return []
    return [Experiment(_FORWARD + code, explanation, ["shielded"])]
