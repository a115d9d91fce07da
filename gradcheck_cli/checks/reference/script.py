"""The stand-alone script for a disagreement with the reference."""

from __future__ import annotations

from gradcheck_cli.checks.script import RUN, Code, Experiment, ScriptTask, fill, widened_as
from gradcheck_cli.plans.cases import Case
from gradcheck_cli.results.model import Finding

_DETACHED = """
for i, (y, expected) in enumerate(zip(op(copy.deepcopy(inputs)), reference(copy.deepcopy(inputs)))):
    if expected.requires_grad and not y.requires_grad:
        sys.exit(f"Reproduced: output {i} does not require grad, and the reference's does.")
"""
_SHAPES = """
shapes, expected = ([list(y.shape) for y in f(copy.deepcopy(inputs))] for f in (op, reference))
if any(shape != other for shape, other in zip(shapes, expected)):
    sys.exit(f"Reproduced: the outputs have the shapes {shapes}, and the reference's {expected}.")
"""
_EVERY_RESULT = """
results = run(op, inputs)
for name, expected in run(reference, wide).items():
    if not expected.isfinite().all():
        sys.exit(f"Reproduced: the reference's {name} is not finite.")
    if name in results and results[name].shape == expected.shape:
        print(f"The {name} is {(results[name] - expected).norm() / expected.norm():.3%} off the reference's.")
"""
_OUTPUT = """
got, expected = op(inputs)[$position].detach(), reference(wide)[$position].detach()
"""
# The same numbers as `signed_like`, since the error at an entry depends on them.
DRAW = """
def draw(y, seed):
    generator = torch.Generator(y.device).manual_seed(seed)
    shape = (*y.shape, 2) if y.is_complex() else y.shape
    u = 2 * torch.rand(shape, generator=generator, dtype=torch.float64, device=y.device) - 1
    u += u.sign() / 2
    return (torch.view_as_complex(u) if y.is_complex() else u).to(y.dtype)
"""
_GRADIENT = """
outputs = op(copy.deepcopy(inputs))
grad_outputs = {$drawn}

def gradient(op, inputs):
    outputs, x = op(inputs), inputs[$name]
    sent = [u.to(outputs[i].dtype, copy=True) for i, u in grad_outputs.items()]
    return torch.autograd.grad([outputs[i] for i in grad_outputs], x, sent, materialize_grads=True)[0].to_dense()

got, expected = gradient(op, inputs), gradient(reference, wide)
"""  # noqa: E501
_NOT_FINITE = """
if (off := ~got.isfinite() & expected.isfinite()).any():
    sys.exit(f"Reproduced: the op gives {got[off][0]}, and the reference {expected[off][0]}.")
"""
_AT_AN_ENTRY = """
print($where, f"is {got$entry:.6g}, and the reference's is {expected$entry:.6g}")
if not abs(got$entry - expected$entry) <= $bound:
    sys.exit($claim)
"""
_IN_ALL = """
error = (got - expected).abs().sum() / expected.abs().sum()
print($where, f"is {error:.3%} off the reference's, in all")
if not error <= $limit:
    sys.exit($claim)
"""
_STILL_WRONG = 0.9  # of the error that was measured, since no bound is known for the whole result


def grad_output_seed(seed: int, position: int) -> int:
    """Returns the seed with which the reference check draws a grad_output. A test holds the two equal."""
    return ((seed + 11) * 1009 + position) % 2**63


def _results(task: ScriptTask) -> str:
    """Returns source that sets `got` and `expected`."""
    finding, outputs = task.finding, task.outputs
    if finding.input is None:
        result = finding.conditions["result"]
        return fill(_OUTPUT, position=outputs.names.index(result) if result in outputs.names else 0)
    # One output alone may get a grad_output, with a factor.
    alone, factor = finding.conditions.get("through", (None, 1))
    scaled = "" if factor == 1 else f"{factor} * "
    case = Case.among(finding.params)
    drawn = {
        at: f"draw(outputs[{at}], {grad_output_seed(finding.seed or 0, turn)})"
        for turn, at in enumerate(outputs.pulled)
        if alone in (None, turn)
    }
    if case and case.kind == "frequent":
        drawn = {at: f"for_frequent_indices({u}, inputs[{case.input!r}])" for at, u in drawn.items()}
    entries = ", ".join(f"{at}: {scaled}{u}" for at, u in drawn.items())
    return DRAW + fill(_GRADIENT, drawn=Code(entries), name=finding.input)


def _verdict(finding: Finding) -> str:
    known = finding.conditions
    if known["disagreement"] == "non-finite":
        return _NOT_FINITE
    if not known["beyond_bound"]:
        limit, claim = _STILL_WRONG * known["relative_error"], "Reproduced: it is as far off as was found."
        return fill(_IN_ALL, where=f"The {known['result']}", limit=float(f"{limit:.3g}"), claim=claim)
    entry, bound = list(known["entry"]), float(f"{known['bound']:.3g}")
    where = f"At {entry}, the {known['result']}" if entry else f"The {known['result']}"
    claim = f"Reproduced: rounding explains a difference of {bound} at most."
    return fill(_AT_AN_ENTRY, where=where, entry=Code(entry or ""), bound=bound, claim=claim)


def reference_experiment(task: ScriptTask) -> list[Experiment]:
    finding, known = task.finding, task.finding.conditions
    if "detached" in known:
        return [Experiment(_DETACHED, "It compares which outputs of the op and the reference require grad.")]
    if known.get("result") == "":
        return [Experiment(_SHAPES, "It compares the shapes of the op's outputs with the reference's.")]
    if "result" in known:
        code = _results(task) + _verdict(finding)
    elif finding.cause == "reference":
        code = RUN + _EVERY_RESULT
    else:
        return []
    # A reference that casts some of its tensors to float32 itself may raise in float64.
    return [
        Experiment(
            widened_as("wide", dtype) + code,
            f"It runs the op, and the reference in {dtype} on the same inputs, and compares their results.",
        )
        for dtype in (("float64", "float32") if "result" in known else ("float64",))
    ]
