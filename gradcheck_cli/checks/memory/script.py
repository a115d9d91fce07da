"""The stand-alone script for a memory error."""

from __future__ import annotations

from dataclasses import fields, replace

from gradcheck_cli.checks.memory.data import Scenario, Setup
from gradcheck_cli.checks.script import (
    NOT_IN_OWN_TEST,
    RUN,
    Code,
    Experiment,
    ScriptTask,
    fill,
    then_own_test,
)
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.rounding.tolerances import breach_limit

_DIES = "A fatal signal is the finding itself: Python then prints the stack, and the script dies of it."
_ASAN = (
    "For the line at fault, build the op with -fsanitize=address -g and run:\n"
    "  LD_PRELOAD=$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0:handle_segv=2 "
    "python {script}"
)
_SANITIZER = "  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool {tool} python {{script}}"

_GUARDED = """
from gradcheck_cli.checks.memory.data import Scenario, Setup
from gradcheck_cli.checks.memory.probes.script_parts import compare_guarded_calls

faulthandler.enable()
compare_guarded_calls(op, inputs, $setup, tolerance=$tolerance)
"""
_FILLED = """
from torch.utils._python_dispatch import TorchDispatchMode

class FillingEmpty(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_unwritten = func.name().startswith(("aten::empty", "aten::new_empty"))
        return result.fill_(filler) if is_unwritten and result.is_floating_point() else result

results = []
for filler in (0, torch.nan):
    torch.manual_seed(0)
    with FillingEmpty():
        results.append($call)
for name, clean in results[0].items():
    if count := (results[1][name].isnan() & ~clean.isnan()).sum():
        sys.exit(f"Reproduced: when unwritten memory holds nan and not 0, so do {count} entries of the {name}.")
"""  # noqa: E501
_EVERY_WAY = """
from gradcheck_cli.ops.cotangents import sliced, stride_zero, transposed

def attempt(inputs, change=torch.clone):
    try:
        run(op, inputs, change)
    except Exception as error:
        if "CUDA" in str(error):
            raise
        print(f"The op refuses one of the calls: {error!r}")

run(op, inputs)
for change in (stride_zero, transposed, sliced, torch.zeros_like):
    attempt(inputs, change)
for name, x in inputs.items():
    attempt(inputs | {name: x.detach()})
    for layout in (transposed, sliced):
        attempt(inputs | {name: layout(x.detach()).requires_grad_(x.requires_grad)})
"""
_LEFT_TO_THE_SANITIZER = """
torch.cuda.synchronize()
print("Every call returned, which proves nothing: only compute-sanitizer's own report counts.")
sys.exit(3)
"""
_LAYOUTS = {
    "stride-0": ", lambda grad_output: grad_output.flatten()[0].clone().expand_as(grad_output)",
    "strided": ", lambda u: torch.stack([u.transpose(0, -1)] * 2, -1)[..., 0].transpose(0, -1)",
    "zero": ", torch.zeros_like",
}


def _setup_of(task: ScriptTask) -> Setup | None:
    """Returns the call in which the memory check saw the error, or None if another check saw it."""
    if not (known := task.finding.conditions.get("setup")):
        return None
    scenario = known["scenario"] | {"frozen": tuple(map(tuple, known["scenario"]["frozen"]))}
    return replace(Setup(**known), scenario=Scenario(**scenario), guarded=None, poisoned=None)


def _call(scenario: Scenario) -> Code:
    op, inputs = "op", "inputs"
    if scenario.only_output is not None:
        op = f"lambda inputs: [op(inputs)[{scenario.only_output}]]"
    if frozen := [name for _, name in scenario.frozen]:
        inputs = fill("inputs | {name: inputs[name].detach() for name in $frozen}", frozen=frozen)
    return Code(f"run({op}, {inputs}{_LAYOUTS.get(scenario.cotangents, '')})")


def _guarded(setup: Setup, tolerance: float) -> str:
    changed = [each.name for each in fields(setup) if getattr(setup, each.name) != each.default]
    arguments = ", ".join(f"{name}={getattr(setup, name)!r}" for name in dict.fromkeys(["side", *changed]))
    return fill(_GUARDED, setup=Code(f"Setup({arguments})"), tolerance=tolerance)


def memory_experiment(task: ScriptTask) -> list[Experiment]:
    finding, setup = task.finding, _setup_of(task)
    if finding.verdict != "memory" or "periods" in finding.conditions or "way" in finding.conditions:
        return []  # a large size and a mode have scripts of their own
    tolerance = breach_limit(format_of(finding.dtype or ""), task.plan.max_error)
    if setup and finding.cause == "uninitialized":
        more = "run:\n" + _SANITIZER.format(tool="initcheck") if task.on_gpu else "run it under valgrind."
        explanation = (
            "It fills what torch.empty and its kin return with zeros and then with poison, and compares the "
            f"results. For memory that torch does not allocate, {more}"
        )
        filled = RUN + fill(_FILLED, call=_call(setup.scenario))
        # The check's own code has other poisons, and reaches numpy and what a registered operator allocates.
        everywhere = _guarded(Setup(setup.scenario, None, poison=setup.poison), tolerance)
        return [Experiment(filled, explanation), Experiment(everywhere, explanation)]
    if setup and finding.cause == "out-of-bounds" and not task.on_gpu:
        explanation = f"It puts each tensor against unmapped pages, so that a stray access faults. {_DIES}"
        return [Experiment(_guarded(setup, tolerance), explanation)]
    calls = f"{RUN}\nfaulthandler.enable()\n" + (f"{_call(setup.scenario)}\n" if setup else _EVERY_WAY)
    if task.on_gpu:
        explanation = (
            "torch alone cannot see a stray access on a GPU, unless it is so far out that CUDA raises. "
            "The script only makes the calls, and exits with 3 if they all return. To see the access, run:\n"
        )
        return [Experiment(calls + _LEFT_TO_THE_SANITIZER, explanation + _SANITIZER.format(tool="memcheck"))]
    explanation = f"It calls the op as autograd may. {_DIES}\n{_ASAN}"
    if setup:
        return [Experiment(calls, explanation), Experiment(_guarded(setup, tolerance), explanation)]
    return [
        Experiment(calls, explanation),
        Experiment(calls + then_own_test(task), explanation, NOT_IN_OWN_TEST),
    ]
