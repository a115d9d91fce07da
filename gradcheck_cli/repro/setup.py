"""The part of a script that imports the op, and defines `inputs`, `op` and `reference`."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from gradcheck_cli.checks.script import ALL_WRAPPINGS, Code, Experiment, ScriptTask, fill
from gradcheck_cli.plans.cases import Case, without_case
from gradcheck_cli.repro.borrowing import globals_read
from gradcheck_cli.repro.data import OpCode
from gradcheck_cli.repro.literals import Literals, is_name
from gradcheck_cli.spec.sources import OPERATORS, KernelSource, Symbol, TargetSource

# A script has imported these by the time that it looks for the user's files.
_TAKEN = {*sys.stdlib_module_names, "torch", "numpy"}

_LOAD_FILE = """\
spec = importlib.util.spec_from_file_location($name, $path)
sys.modules[$name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[$name])"""
_KERNEL = """\
open_kernel = pkgutil.resolve_name("gradcheck_cli.ops.bundled:open_kernel")
flat = open_kernel($name, $fault)($dtype, $device, $params, torch.initial_seed())
"""
_ANY_OP = """\
seed_generators(torch.initial_seed(), idle_gpus=True)
args = $args
arguments = $arguments
flat = flatten_target(target, $plain, arguments, $constructor, $names, torch.$dtype, $device, $finder)
"""
_FLAT_FUNCTION = """
def $name(inputs):
    return flat.$call(*(inputs[slot.name] for slot in flat.slots))
"""
_SEEDED = """
def $name(inputs, $name=$name):
    torch.manual_seed($seed)  # it draws random numbers
    return $name(inputs)
"""
_PINS = "pins = Pins(lambda: op({name: x.clone() for name, x in inputs.items()}), $seed)"
_PINNED = """
def $name(inputs, $name=$name):
    with pins.held():  # it draws random numbers
        return $name(inputs)
"""
_ON_COPIES = """
def op(inputs, op=op):
    return op({name: $copy for name, x in inputs.items()})  # it works in place
"""
_SECOND_ORDER = """
trained = [name for name, x in inputs.items() if x.requires_grad]
drawn = draw_cotangents([y for y in op(copy.deepcopy(inputs)) if y.requires_grad], $seed)
sent = ["grad_output"] if len(drawn) == 1 else [f"grad_output {i}" for i in $tracked]
inputs |= dict(zip(sent, drawn))
"""
_BACKWARD = '''
def $name(inputs, $name=$name):
    """The backward as an op of its own, which is what gradgradcheck checks."""
    xs = [inputs[name] if inputs[name].requires_grad else inputs[name].detach().requires_grad_() for name in trained]
    outputs = [y for y in $name(inputs | dict(zip(trained, xs))) if y.requires_grad]
    return torch.autograd.grad(outputs, xs, [inputs[name] for name in sent], create_graph=True, materialize_grads=True)
'''  # noqa: E501


def symbols_of(source: TargetSource) -> dict[str, Symbol]:
    """Returns what the spec names, by the variable that holds it in a script."""
    symbols = {"target": source.target, "factory": source.factory, "plain": source.reference}
    return {role: symbol for role, symbol in symbols.items() if symbol}


def user_imports(source: TargetSource, folder: Path, used: Collection[str] | None) -> list[str]:
    """Returns the statements that bind these variables, or all. Paths start from the script's folder."""

    def path_to(path: Path) -> Code:
        return Code(f"str(HERE / {os.path.relpath(path, folder)!r})")

    roots, modules, statements = list(source.import_roots), dict[Path, str](), []
    for role, symbol in symbols_of(source).items():
        origin, attribute = symbol.origin, symbol.attribute
        if used is not None and role not in used:
            continue
        if isinstance(origin, Path) and origin.suffix != ".py" and attribute.startswith(OPERATORS):
            statements.append(f"torch.ops.load_library({path_to(origin)})")
            origin = None
        if isinstance(origin, Path) and origin not in modules:
            root, name = _module_name(origin, roots)
            roots += [root, origin.parent]
            modules[origin] = name or f"user_file_{len(modules)}"
            statements += [] if name else [fill(_LOAD_FILE, name=modules[origin], path=path_to(origin))]
        statements += _binding(role, modules[origin] if isinstance(origin, Path) else origin, attribute)
    return [
        "HERE = Path(__file__).resolve().parent",
        f"sys.path[:0] = [{', '.join(map(path_to, dict.fromkeys(roots)))}]",
        "torch.manual_seed(0)  # for whatever the import draws",
        *statements,
    ]


def _module_name(file: Path, roots: list[Path]) -> tuple[Path, str | None]:
    """Returns the folder that holds the file's package, and its module's name if an import would find it."""
    root = next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)
    parts = [*file.parent.relative_to(root).parts]
    parts += [] if file.name == "__init__.py" else [file.name.partition(".")[0]]
    is_hidden = parts[0] in _TAKEN or any((other / f"{parts[0]}.py").is_file() for other in {*roots} - {root})
    return root, None if is_hidden or not all(map(is_name, [*parts, file.stem])) else ".".join(parts)


def _binding(role: str, module: str | None, attribute: str) -> Iterator[str]:
    if module and attribute.startswith(OPERATORS):
        yield f"importlib.import_module({module!r})"
        module = None
    if module and is_name(attribute):
        yield f"from {module} import {attribute} as {role}"
    elif attribute.startswith((OPERATORS, "torch.nn.")) and all(map(is_name, attribute.split("."))):
        yield f"{role} = {attribute}"
    else:
        yield f"{role} = pkgutil.resolve_name({f'{module}:{attribute}' if module else attribute!r})"


def _flat_op(task: ScriptTask, *, with_reference: bool) -> str:
    """Returns source that defines `flat` with this package's own code, as a worker does."""
    source, finding, device = task.plan.source, task.finding, task.op.device or "cpu"
    params, dtype, case = without_case(finding.params), finding.dtype or "", Case.among(finding.params)
    literals = Literals(dtype, device, params)
    if isinstance(source, KernelSource):
        given = Code(literals.of(params))
        return fill(_KERNEL, name=source.name, fault=source.fault, dtype=dtype, device=device, params=given)
    assert isinstance(source, TargetSource)

    def resized(args: object, kwargs: object) -> Code:
        pair = literals.of((args, kwargs))
        return Code(f"in_sizes_of({case!r}, {pair})" if case and case.resizes else pair)

    args, built = literals.of(list(source.arguments.args)), source.constructor
    if source.factory:
        args = literals.factory_call() + "\nargs = [args] if torch.is_tensor(args) else list(args)"
    return fill(
        _ANY_OP,
        args=Code(args),
        arguments=resized(Code("args"), source.arguments.kwargs),
        plain=Code("plain" if with_reference else "None"),
        constructor=built and Code(f"lambda: {resized(built.args, built.kwargs)}"),
        names=source.names,
        dtype=Code(dtype),
        device=device,
        finder=Code("Reach" if source.factory else "Holders"),
    )


def _for_any_op(task: ScriptTask, wrappings: Collection[str], *, with_reference: bool) -> OpCode:
    """Returns the definitions where plain torch will not do."""
    known, case = task.finding.conditions, Case.among(task.finding.params)
    code = _flat_op(task, with_reference=with_reference)
    if known.get("sparse"):
        code += "flat = flat.made_dense()\n"
    if case and case.input:
        code += f"flat = with_values_of({case!r}, flat)\n"
    if "through_grad" in wrappings:
        code += "flat = through_grad(flat, [at for at, x in enumerate(flat.tensors) if x.requires_grad])\n"
    code += "inputs = {slot.name: x for slot, x in zip(flat.slots, flat.tensors)}\n"
    op = fill(_FLAT_FUNCTION, name=Code("op"), call=Code("call"))
    return OpCode(code, op, fill(_FLAT_FUNCTION, name=Code("reference"), call=Code("reference")))


def definitions(task: ScriptTask, plain: OpCode | None, experiment: Experiment) -> str:
    """Returns source that defines what the experiment needs, wrapped as it was for the checks."""
    finding, seed, used = task.finding, task.finding.seed or 0, globals_read(experiment.code)
    applied = {**finding.conditions, "second_order": finding.check == "gradgradcheck"}
    wrappings = [each for each in ALL_WRAPPINGS if applied.get(each) and each not in experiment.unwrapped]
    # A backward that fills .grad itself must find the parameters in their module.
    if plain and not applied.get("through_grad") and (plain.reference or "reference" not in used):
        own = plain
    else:
        own = _for_any_op(task, wrappings, with_reference="reference" in used)
    functions = {"op": own.op} | ({"reference": own.reference or ""} if "reference" in used else {})

    def around_each(template: str) -> list[str]:
        return [fill(template, name=Code(name), seed=seed) for name in functions]

    parts = []
    if experiment.with_other_inputs:
        parts.append(f"torch.manual_seed({seed + 1})\n{own.inputs}other_inputs = inputs\n")
    parts += [f"torch.manual_seed({seed})\n{own.inputs}", *functions.values()]
    if (case := Case.among(finding.params)) and case.kind == "config":
        parts.append(f"ForcedConfigs().force({case.subject!r})\n")
    if "pinned" in wrappings and task.outputs.obeys_seed:
        parts += around_each(_SEEDED)
    elif "pinned" in wrappings:
        parts += [fill(_PINS, seed=seed), *around_each(_PINNED)]
    if "conventions" in wrappings:
        kinds = finding.conditions["conventions"]
        parts += [f"{name} = Conventions({kinds!r}).around({name})" for name in functions]
        parts += ["op(copy.deepcopy(inputs))  # the first call sets the phase"] if "phase" in kinds else []
    if "shielded" in wrappings:
        # A clone would close the gaps in a strided input.
        copy = "writable_copies([x])[0]" if finding.rule == "contiguous-input" else "x.clone()"
        parts.append(fill(_ON_COPIES, copy=Code(copy)))
    if "second_order" in wrappings:
        parts += [fill(_SECOND_ORDER, seed=seed, tracked=list(task.outputs.pulled)), *around_each(_BACKWARD)]
    return "\n".join(parts)
