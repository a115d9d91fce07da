"""The stand-alone script for a gradient that is wrong or not finite."""

from __future__ import annotations

from gradcheck_cli.checks.script import RUN, Code, Experiment, ScriptTask, fill, rounded, widened_as
from gradcheck_cli.results.model import Finding
from gradcheck_cli.rounding.formats import FLOAT64, format_of

_NOT_FINITE = """
for name, result in run(op, inputs).items():
    if len(bad := (~result.isfinite()).nonzero()):
        sys.exit(f"Reproduced: the {name} is {result[tuple(bad[0])]} at {bad[0].tolist()}.")
    print(f"The {name} is finite.")
"""
_MOVED = """
torch.manual_seed($seed)
for x in [x.data for x in inputs.values() if x.requires_grad]:  # a kink or a zero hides the error as drawn
    unit = x.abs().clamp(min=x[x != 0].abs().median() if x.any() else 1)
    x += $distance * unit * (torch.rand_like(unit) + 0.5) * $signs
"""
_AT_AN_ENTRY = """
def output(value, op, inputs):
    inputs = copy.deepcopy(inputs)
    x = inputs[$name] = inputs[$name].clone()
    x$entry = value
    return $output

value = inputs[$name]$entry.detach().clone().requires_grad_()
"""
_ALONG_A_LINE = """
def output(t, op, inputs):
    inputs = copy.deepcopy(inputs)
    for name in $names:
        x = inputs[name].detach()
        inputs[name] = (x + t.expand(x.shape).to(x.device) * $change).to(x.dtype)
    return $output

value = torch.zeros((), dtype=torch.float64, requires_grad=True)
"""
_SLOPES = """
y = output(value, op, inputs)
backward = torch.autograd.grad(y, value, materialize_grads=True)[0].item() if y.requires_grad else 0.0
slopes = []
for step in $steps:
    low, high = $value - step, $value + step
    slopes.append((output(high, $truth) - output(low, $truth)).item() / (high - low).item())
    print(f"With a step of {step:.1e}, the central difference is {slopes[-1]:.9g}")
slope = sorted(slopes)[1]
if not abs(backward - slope) <= $tolerance:
    sys.exit(f"Reproduced: the backward gives {backward:.9g}, and the slope is {slope:.9g}.")
print(f"The backward gives {backward:.9g}")
"""
_STEP_MULTIPLES = (1, 1.5, 2.3)  # not round, so that they cannot keep pace with a grid inside the op
_MOVES = 6  # that are tried, since the error may lie on one side of the kink only


def _output(task: ScriptTask, *, summed: bool) -> Code:
    """Returns source for the output element that the finding names, or for the sum of all their sizes."""
    facts, is_second = task.outputs, task.finding.check == "gradgradcheck"
    is_single, outputs = len(facts.names) == 1 and not is_second, "op(inputs)"
    if not (is_single or is_second):
        outputs += " if y.requires_grad" if facts.pulled else " if y.is_floating_point()"
    if summed:
        return Code(f"sum(y.abs().double().sum() for y in {outputs})")
    if is_single and not facts.has_complex:
        return Code(f"op(inputs)[0].flatten()[{task.finding.output}].double()")
    real = "(torch.view_as_real(y.resolve_conj()) if y.is_complex() else y)" if facts.has_complex else "y"
    return Code(f"torch.cat([{real}.flatten().double() for y in {outputs}])[{task.finding.output}]")


def _functions_of_a_number(task: ScriptTask) -> list[str]:
    """Returns each way to define `output` and its `value`: of a complex element, either part may be wrong."""
    finding = task.finding
    if direction := finding.conditions.get("direction"):
        shift = "(1 + 1j if x.is_complex() else 1)" if task.outputs.has_complex else "1"
        change = "x.nan_to_num(0, 0, 0)" if direction["kind"] == "scale" else shift
        output = _output(task, summed=direction["all_outputs"])
        return [fill(_ALONG_A_LINE, names=direction["inputs"], change=Code(change), output=output)]
    index = str(finding.element) if finding.element else "[()]"
    return [
        fill(_AT_AN_ENTRY, name=finding.input, entry=Code(part + index), output=_output(task, summed=False))
        for part in ((".real", ".imag") if task.outputs.has_complex else ("",))
    ]


def _moves(task: ScriptTask) -> list[str]:
    if not (distance := task.finding.conditions["distance"]):
        return [""]
    # Moving away from zero keeps an input inside a domain that ends there.
    signs = ("torch.randn_like(x).sgn()", "x.sgn().masked_fill(x == 0, 1)")
    return [
        fill(_MOVED, seed=seed, distance=rounded(distance), signs=Code(signs[seed % 2]))
        for seed in range(_MOVES)
    ]


def _tolerance(finding: Finding) -> Code:
    """Returns what is allowed, plus the differences' own noise, which may be up to half the proven excess."""
    known = finding.conditions
    limit, most_noise = known["limit"], max(0.0, known["error"] - known["limit"]) / 2
    if known["witness"] or known["in_float64"] or format_of(finding.dtype or "") is FLOAT64:
        return Code(f"{limit:.2g} + min(max(slopes) - min(slopes), {most_noise:.2g})")
    return Code(f"{limit + most_noise:.2g}")  # in a narrow dtype, three differences may be off alike


def derivative_experiment(task: ScriptTask) -> list[Experiment]:
    finding, conditions = task.finding, task.finding.conditions
    if finding.cause in ("non-finite", "domain") and "result" not in conditions and not finding.mode:
        return [Experiment(RUN + _NOT_FINITE, "It looks for NaN and infinity in one forward and backward.")]
    if "error" not in conditions:
        return []
    witness, widening = conditions["witness"], ""
    if conditions["in_float64"] or witness:
        widening = widened_as("wide" if witness else "inputs")
    slopes = fill(
        _SLOPES,
        steps=tuple(rounded(conditions["step"] * multiple) for multiple in _STEP_MULTIPLES),
        value=Code("value.double()" if witness else "value"),
        truth=Code({None: "op, inputs", "float64": "op, wide", "reference": "reference, wide"}[witness]),
        tolerance=_tolerance(finding),
    )
    where = "as whole inputs move" if conditions.get("direction") else "at one entry of the Jacobian"
    explanation = f"It compares the backward with finite differences of the forward, {where}."
    functions = _functions_of_a_number(task)
    return [
        Experiment(move + widening + each + slopes, explanation)
        for move in _moves(task)
        for each in functions
    ]
