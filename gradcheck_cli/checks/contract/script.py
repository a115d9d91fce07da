"""The stand-alone script for a breach of autograd's rules."""

from __future__ import annotations

from gradcheck_cli.checks.script import Code, Experiment, ScriptTask, comparing, fill, results_at_fault
from gradcheck_cli.results.model import Finding

_GRADIENTS = """
def gradients(results, factor=1):
    return {name: factor * x for name, x in results.items() if name.startswith("gradient")}

expected = $expected
"""
_ZERO = 'compare("with a grad_output of zeros", run(op, inputs, torch.zeros_like), gradients(expected, 0))'
_UNDEFINED = """
results = run(lambda inputs: [Unused.apply(y) for y in op(inputs)], inputs)
compare("when grad_output is None", results, gradients(expected, 0))
"""
_SCALED = """
results = run(op, inputs, lambda grad_output: $factor * grad_output)
compare($when, results, gradients(expected, $factor))
"""
_SUM = """
def large(grad_output):
    return grad_output * (grad_output.abs() > 0.7)

first, second = run(op, inputs, large), run(op, inputs, lambda grad_output: grad_output - large(grad_output))
added = {name: first[name] + second[name] for name in gradients(first)}
compare("when grad_output is sent in two parts and the gradients are added", added, expected)
"""
_COTANGENT_LAYOUT = """
def dense(grad_output):
    return $layout(grad_output).clone(memory_format=torch.contiguous_format)

compare($when, run(op, inputs, $layout), $expected)
"""
_INPUT_LAYOUT = """
x = inputs[$name]
relaid = inputs | {$name: $layout(x.detach()).requires_grad_(x.requires_grad)}
try:
    op(copy.deepcopy(relaid))
except Exception as error:
    print(f"The forward refuses this layout, as it may: {error!r}")
else:
    compare($when, run(op, relaid), run(op, inputs))
"""
_FROZEN = """
expected = $expected
trained = [name for name, x in inputs.items() if x.requires_grad]
for frozen in [[name] for name in trained] + [[other for other in trained if other != name] for name in trained]:
    results = run(op, inputs | {name: inputs[name].detach() for name in frozen})
    compare(f"when no gradient is needed for {', '.join(frozen)}", results, expected)
"""  # noqa: E501
_THREAD = """
with torch.autograd.set_multithreading_enabled(False):
    results = run(op, inputs)
compare("when the backward runs in the forward's thread", results, $expected)
"""
_ACCUMULATION = """
def gradient_after(passes):
    given = copy.deepcopy(inputs)
    for _ in range(passes):
        sum(y.sin().sum().abs() for y in op(given) if y.requires_grad).backward()
    return given[$name].grad.to_dense()

once, twice = gradient_after(1), gradient_after(2)
print(f"The norm of .grad is {once.norm():.6g} after one pass, and {twice.norm():.6g} after two.")
if not (twice - 2 * once).norm() <= 0.25 * once.norm():
    sys.exit("Reproduced: the second pass does not add to .grad.")
"""
_STRIDED = {"transposed": "is transposed", "sliced": "is a strided slice"}


def _calls(finding: Finding, rule: str) -> list[str]:
    """Returns each comparison that may show a breach of this rule."""
    if rule == "cotangent-layout":
        expected = results_at_fault(finding, "run(op, inputs, dense)")
        return [
            fill(_COTANGENT_LAYOUT, layout=Code(layout), when=f"when grad_output {words}", expected=expected)
            for layout, words in {"stride_zero": "has stride 0", **_STRIDED}.items()
        ]
    if rule in ("input-layout", "drawn-layout"):
        layouts = _STRIDED if rule == "input-layout" else {"torch.Tensor.contiguous": "is made contiguous"}
        return [
            fill(_INPUT_LAYOUT, name=finding.input, layout=Code(layout), when=f"when {finding.input} {words}")
            for layout, words in layouts.items()
        ]
    expected = results_at_fault(finding, "run(op, inputs)")
    if rule in ("frozen", "thread"):
        return [fill(_FROZEN if rule == "frozen" else _THREAD, expected=expected)]
    factor = -1 if rule == "sign" else int(finding.conditions["factor"])
    scaled = fill(_SCALED, factor=factor, when=f"when grad_output is multiplied by {factor}")
    call = {"zero": _ZERO, "undefined": _UNDEFINED, "sum": _SUM}.get(rule, scaled)
    return [fill(_GRADIENTS, expected=expected) + call]


def contract_experiment(task: ScriptTask) -> list[Experiment]:
    conditions = task.finding.conditions
    if "replaces_grad" in conditions:
        explanation = "It makes two equal passes with no zero_grad between them."
        code = fill(_ACCUMULATION, name=task.finding.input)
        return [Experiment(code, explanation, ["through_grad", "shielded"])]
    if "rule" not in conditions:
        return []
    explanation = "It makes calls that autograd treats as equivalent, and compares them."
    calls = _calls(task.finding, conditions["rule"])
    return [Experiment(comparing(conditions["limit"]) + call, explanation) for call in calls]
