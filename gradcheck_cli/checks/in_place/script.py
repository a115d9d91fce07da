"""The stand-alone script for an overwritten argument, or a second backward that differs."""

from __future__ import annotations

from gradcheck_cli.checks.script import Experiment, ScriptTask, fill, rounded

_OVERWRITES = """
given = {name: x.clone() for name, x in inputs.items()}
outputs = [y for y in op(given) if y.requires_grad]
"""
_OF_AN_INPUT = """
torch.autograd.backward(outputs, [torch.randn_like(y) for y in outputs])
before, after = inputs[$name].detach(), given[$name].detach()
if (changed := (before - after).abs() > 0).any():
    sys.exit(f"Reproduced: the op changed its input from {before[changed][0]} to {after[changed][0]}.")
"""
_OF_GRAD_OUTPUT = """
grad_outputs = [torch.randn_like(y) for y in outputs]
copies = copy.deepcopy(grad_outputs)
torch.autograd.backward(outputs, grad_outputs)
for before, after in zip(copies, grad_outputs):
    if (changed := before != after).any():
        sys.exit(f"Reproduced: the backward changed grad_output from {before[changed][0]} to {after[changed][0]}.")
"""  # noqa: E501
_SECOND_BACKWARD = """
grad_outputs = [torch.randn_like(y) for y in outputs]

def backward():
    torch.manual_seed(0)
    return torch.autograd.grad(outputs, inputs[$name], copy.deepcopy(grad_outputs), retain_graph=True)[0].clone()

first, second = backward(), backward()
if (off := ~second.isclose(first, rtol=0, atol=$limit * first.abs().max().item())).any():
    sys.exit(f"Reproduced: the first backward gives {first[off][0]}, and the second {second[off][0]}.")
"""  # noqa: E501


def overwriting_experiment(task: ScriptTask) -> list[Experiment]:
    finding, explanation = task.finding, "It compares the op's arguments before and after a call."
    if finding.rule == "overwrites-input":
        code = fill(_OF_AN_INPUT, name=finding.input)
    elif finding.rule == "overwrites-cotangent":
        code = fill(_OF_GRAD_OUTPUT)
    elif finding.rule == "single-backward":
        code = fill(_SECOND_BACKWARD, name=finding.input, limit=rounded(finding.conditions["limit"]))
        explanation = "It runs the backward twice through one graph, and compares the gradients."
    else:
        return []
    return [Experiment(_OVERWRITES + code, explanation, ["shielded"])]
