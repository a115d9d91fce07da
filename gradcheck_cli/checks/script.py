"""What the checks' stand-alone scripts share, and the script for a failure that no check claims.

An experiment is the source of a script's last part. Before it, `inputs` is a dict of tensors by name, and
`op(inputs)` and `reference(inputs)` return lists of tensors. It ends with an error if the finding shows.
It may use what repro/script.py imports for all scripts. What it takes from this package is copied in.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from string import Template
from typing import Literal, get_args

from gradcheck_cli.plans.plan import OpPlan, Setting
from gradcheck_cli.results.model import Finding, OpResult, Trial
from gradcheck_cli.results.phrases import python_number

# What a script puts around the op, if the checks did.
Wrapping = Literal["pinned", "shielded", "through_grad", "conventions", "second_order"]
ALL_WRAPPINGS: tuple[Wrapping, ...] = get_args(Wrapping)


@dataclass(frozen=True)
class Experiment:
    code: str
    explanation: str  # may hold {script}
    unwrapped: Collection[Wrapping] = ()
    with_other_inputs: bool = False  # `other_inputs` are the next seed's


@dataclass(frozen=True)
class OutputFacts:
    """What one call of the op showed. The defaults are for an op that could not be called."""

    names: tuple[str, ...] = ()  # as findings give them
    pulled: tuple[int, ...] = (0,)  # the positions of those with a gradient, if the reference has them too
    has_complex: bool = False  # among inputs and outputs
    obeys_seed: bool = False  # it gives the same outputs after each torch.manual_seed


@dataclass(frozen=True)
class ScriptTask:
    """An op's first finding. A check answers with experiments, the plainest first, or with none."""

    plan: OpPlan
    op: OpResult
    outputs: OutputFacts

    @property
    def finding(self) -> Finding:
        return self.op.findings[0]

    @property
    def on_gpu(self) -> bool:
        return (self.op.device or "").startswith("cuda")

    @property
    def trials(self) -> list[Trial]:
        """Those with the finding's dtype and params."""
        where = self.finding.check, self.finding.dtype, self.finding.params
        return [trial for trial in self.op.trials if (trial.check, trial.dtype, trial.params) == where]

    @property
    def is_too_large(self) -> bool:
        return any(trial.outcome == "too-large" for trial in self.trials)


class Code(str):
    """Source that `fill` puts in as it is."""


def literal(value: object) -> str:
    if isinstance(value, Code):
        return value
    return python_number(value) if isinstance(value, float) else repr(value)


def fill(template: str, **values: object) -> Code:
    """Returns source with a literal for each $name, so that a user's text never becomes code."""
    return Code(Template(template).substitute({name: literal(value) for name, value in values.items()}))


def rounded(limit: float) -> float:
    return float(f"{limit:.2g}")


_WIDENED = """
def widened(x):
    wide = torch.promote_types(x.dtype, torch.$dtype) if x.is_floating_point() or x.is_complex() else x.dtype
    return x.detach().to(wide).requires_grad_(x.requires_grad)

$variable = {name: widened(x) for name, x in inputs.items()}
"""


def widened_as(variable: str, dtype: str = "float64") -> str:
    """Returns source that sets a variable to the same inputs in a wider dtype."""
    return fill(_WIDENED, variable=Code(variable), dtype=Code(dtype))


RUN = '''
def run(op, inputs, change=lambda grad_output: grad_output):
    """Returns the outputs and gradients of one forward and backward, by name."""
    inputs = copy.deepcopy(inputs)
    trained = {name: x for name, x in inputs.items() if x.requires_grad}
    for x in trained.values():
        x.grad = torch.zeros_like(x)
    outputs = [y for y in op(inputs) if y.requires_grad]
    results = {f"output {i}": y.detach().clone() for i, y in enumerate(outputs)}
    waves = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in outputs]
    torch.autograd.backward(outputs, [change(grad_output) for grad_output in waves])
    return results | {f"gradient of {name}": x.grad for name, x in trained.items()}
'''
_COMPARE = """
def compare(when, results, expected):
    for name in [name for name in expected if name in results and expected[name].numel()]:
        got, wanted = results[name].to(expected[name].dtype), expected[name]
        atol = $atol * wanted.abs().nan_to_num(0, 0).max().item()$floor
        if (off := ~got.isclose(wanted, rtol=0, atol=atol, equal_nan=True))$enough:
            sys.exit(f"Reproduced: {when}, the {name} has {got[off][0]}, not {wanted[off][0]}.")
"""


def comparing(tolerance: float, floor: float = 0.0, spared: float = 0.0) -> str:
    """Returns `run`, and a `compare` that allows this share of a result's largest entry, plus the floor.

    The share `spared` of the entries may be off all the same.
    """
    enough = Code(f".float().mean() > {spared:.2g}" if spared else ".any()")
    added = Code(f" + {floor:.2g}" if floor else "")
    return RUN + fill(_COMPARE, atol=rounded(tolerance), floor=added, enough=enough)


def results_at_fault(finding: Finding, call: str) -> Code:
    """Returns source for the results of a `run`, or for the one gradient that the finding blames."""
    if finding.input is None:
        return Code(call)
    return fill("{$name: $call[$name]}", name=f"gradient of {finding.input}", call=Code(call))


BY_POSITION = """
def by_position(*tensors):
    return [y for y in op(dict(zip(inputs, tensors))) if y.is_floating_point() or y.is_complex()]
"""
_SPARSE_BY_POSITION = """
def by_position(*tensors):
    return flat.call(*with_dense_gradients(tensors))

inputs = dict(zip(inputs, flat.stand_ins.as_given(flat.tensors, checked=$checked)))
"""
_GRADGRADCHECK = """
grad_outputs = draw_cotangents([y for y in by_position(*inputs.values()) if y.requires_grad], $seed)
torch.autograd.gradgradcheck(by_position, tuple(inputs.values()), tuple(grad_outputs), $options)
"""
# The user's own test knows nothing of these.
NOT_IN_OWN_TEST: tuple[Wrapping, ...] = ("conventions", "through_grad", "second_order")


def own_test(task: ScriptTask) -> str:
    """Returns torch's own check with the settings of the trial that failed."""
    finding, second = task.finding, task.finding.check == "gradgradcheck"
    failed = [trial for trial in task.trials if trial.seed == finding.seed and trial.outcome != "pass"]
    # With several settings, the one that the finding took apart.
    failed.sort(key=lambda trial: finding.curve is None or trial.eps != finding.curve.eps)
    setting = Setting.of(failed[0]) if failed else task.plan.settings[0]
    options = ", ".join(f"{name}={python_number(value)}" for name, value in vars(setting).items())
    function = BY_POSITION
    if finding.conditions.get("sparse"):
        function = fill(_SPARSE_BY_POSITION, checked=not second)
        options += f", masked={finding.conditions['masked']}, check_undefined_grad=False"
    if second:
        return function + fill(_GRADGRADCHECK, seed=finding.seed, options=Code(options))
    return f"{function}\ntorch.autograd.gradcheck(by_position, tuple(inputs.values()), {options})\n"


def then_own_test(task: ScriptTask) -> str:
    """Returns what is left to try after plain calls: torch's own check, if that is what the trials ran."""
    return "" if task.is_too_large or task.finding.check == "reference" else own_test(task)


_WITH_DEADLINE = """
def op(inputs, op=op):
    faulthandler.dump_traceback_later($seconds, exit=True)
    return op(inputs)
"""
_WITHOUT_EXIT = """
def op(inputs, op=op):
    try:
        return op(inputs)
    except SystemExit as stop:
        sys.exit(f"Reproduced: the op called sys.exit({stop.code!r}).")
"""


def failure_experiment(task: ScriptTask) -> Experiment:
    finding, guard = task.finding, ""
    explanation = "It makes a forward and backward and then runs torch's own check, until one of them fails."
    if finding.cause == "timeout":
        guard = fill(_WITH_DEADLINE, seconds=task.plan.timeout)
        explanation = f"A call that takes over {task.plan.timeout:g} s prints where it is, and exits."
    elif finding.conditions.get("raised", "").startswith(SystemExit.__name__):
        guard = _WITHOUT_EXIT
    return Experiment(f"{guard}{RUN}\nrun(op, inputs)\n{then_own_test(task)}", explanation, NOT_IN_OWN_TEST)
