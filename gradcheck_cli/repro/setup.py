"""The part of a script that imports the op, and defines `inputs`, `op` and `reference`."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Collection
from pathlib import Path

from gradcheck_cli.checks.script import ALL_WRAPPINGS, Code, Experiment, ScriptTask, fill
from gradcheck_cli.plans.cases import Case, without_case
from gradcheck_cli.repro.borrowing import free_names
from gradcheck_cli.repro.data import PlainSetup
from gradcheck_cli.repro.literals import Literals, is_name
from gradcheck_cli.spec.sources import OPERATORS, KernelSource, Symbol, TargetSource

# A script has imported these by the time that it looks for the user's files.
_TAKEN = {*sys.stdlib_module_names, "torch", "numpy"}

_LOAD_FILE = """\
spec = importlib.util.spec_from_file_location($name, $path)
sys.modules[$name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[$name])"""
_KERNEL = """
open_kernel = pkgutil.resolve_name("gradcheck_cli.ops.bundled:open_kernel")
flat = open_kernel($name, $fault)($dtype, $device, $params, $seed)
"""
_ANY_OP = """
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.patterns import drawn_sparse
from gradcheck_cli.ops.variations import in_sizes_of
from gradcheck_cli.ops.target import flatten_target
from gradcheck_cli.ops.$finder as Finder

seed_generators($seed, idle_gpus=True)
args = $args
arguments = $arguments
flat = flatten_target(target, $plain, arguments, $constructor, $names, torch.$dtype, $device, Finder)
"""
_WITH_VALUES = """\
from gradcheck_cli.ops.variations import with_values_of
flat = with_values_of($case, flat)
"""
_THROUGH_GRAD = """\
from gradcheck_cli.ops.accumulating import through_grad
flat = through_grad(flat, [at for at, x in enumerate(flat.tensors) if x.requires_grad])
"""
_CONVENTIONS = """\
from gradcheck_cli.ops.conventions import within_conventions
flat = within_conventions(flat, $kinds)
"""
_FLAT_INPUTS = "inputs = {slot.name: x for slot, x in zip(flat.slots, flat.tensors)}\n"
_FLAT_FUNCTION = """
def $name(inputs):
    return flat.$call(*(inputs[slot.name] for slot in flat.slots))
"""
_CONFIG = """
from gradcheck_cli.ops.autotune import ForcedConfigs

ForcedConfigs().force($choice)
"""
_SEEDED = """
def $name(inputs, $name=$name):
    torch.manual_seed($seed)  # it draws random numbers
    return $name(inputs)
"""
_PINS = """
from gradcheck_cli.ops.generators import Pins

pins = Pins(lambda: op({name: x.clone() for name, x in inputs.items()}), $seed)
"""
_PINNED = """
def $name(inputs, $name=$name):
    with pins.held():  # it draws random numbers
        return $name(inputs)
"""
_ON_COPIES = """
from gradcheck_cli.ops.shield import writable_copies

def op(inputs, op=op):
    return op({name: $copy for name, x in inputs.items()})  # it works in place
"""
_SECOND_ORDER = """
from gradcheck_cli.ops.under_test import draw_cotangents

trained = [name for name, x in inputs.items() if x.requires_grad]
drawn = draw_cotangents([y for y in op(copy.deepcopy(inputs)) if y.requires_grad], $seed)
sent = ["grad_output"] if len(drawn) == 1 else [f"grad_output {i}" for i in $tracked]
inputs |= dict(zip(sent, drawn))
"""
_AS_ITS_BACKWARD = '''
def $name(inputs, $name=$name):
    """The backward as an op of its own, which is what gradgradcheck checks."""
    xs = [inputs[name] if inputs[name].requires_grad else inputs[name].detach().requires_grad_() for name in trained]
    outputs = [y for y in $name(inputs | dict(zip(trained, xs))) if y.requires_grad]
    return torch.autograd.grad(outputs, xs, [inputs[name] for name in sent], create_graph=True, materialize_grads=True)
'''  # noqa: E501


class UserImports:
    """Writes a script's imports. Paths start from its folder, so that it runs in another checkout too."""

    def __init__(self, folder: Path, roots: tuple[Path, ...]) -> None:
        self._folder, self._roots = folder, list(roots)
        self._statements: list[str] = []
        self._modules: dict[Path, str] = {}

    def add(self, role: str, symbol: Symbol) -> None:
        """Binds a variable to what the symbol names."""
        origin, attribute = symbol.origin, symbol.attribute
        is_operator = attribute.startswith(OPERATORS)
        if isinstance(origin, Path) and origin.suffix != ".py" and is_operator:
            self._statements.append(f"torch.ops.load_library({self._path(origin)})")
            origin = None
        module = self._module(origin) if isinstance(origin, Path) else origin
        if module and is_operator:
            self._statements.append(f"importlib.import_module({module!r})")
        if is_operator or module is None:
            module, _, attribute = attribute.rpartition(".")
        first, *rest = attribute.split(".")
        if is_operator or symbol.origin is None or len(rest) > 1 or not all(map(is_name, [first, *rest])):
            name = f"{module}.{attribute}"
            is_plain = name.startswith(("torch.ops.", "torch.nn.")) and all(map(is_name, name.split(".")))
            self._statements.append(f"{role} = {name if is_plain else f'pkgutil.resolve_name({name!r})'}")
        else:
            self._statements.append(f"from {module} import {first} as {role}")
            self._statements += [f"{role} = {role}.{name}" for name in rest]

    def _module(self, file: Path) -> str:
        if file in self._modules:
            return self._modules[file]
        parts = [] if file.name == "__init__.py" else [file.name.partition(".")[0]]
        root = file.parent
        while (root / "__init__.py").is_file() and root.parent != root:
            parts.insert(0, root.name)
            root = root.parent
        name = ".".join(parts)
        shadowed = any(other != root and (other / f"{parts[0]}.py").is_file() for other in self._roots)
        if shadowed or parts[0] in _TAKEN or not all(map(is_name, [*parts, file.stem])):
            name = f"user_file_{len(self._modules)}"
            self._statements.append(fill(_LOAD_FILE, name=name, path=Code(self._path(file))))
        self._roots += [root, file.parent]
        self._modules[file] = name
        return name

    def _path(self, path: Path) -> str:
        return f"str(HERE / {os.path.relpath(path, self._folder)!r})"

    def source(self) -> str:
        roots = ", ".join(map(self._path, dict.fromkeys(self._roots)))
        lines = ["HERE = Path(__file__).resolve().parent", f"sys.path[:0] = [{roots}]"]
        return "\n".join([*lines, "torch.manual_seed(0)  # for whatever the import draws", *self._statements])


def user_imports(source: TargetSource, folder: Path, roles: Collection[str]) -> str:
    imports = UserImports(folder, source.import_roots)
    for role, symbol in {
        "target": source.target,
        "factory": source.factory,
        "plain": source.reference,
    }.items():
        if symbol and role in roles:
            imports.add(role, symbol)
    return imports.source()


def _flat_op(task: ScriptTask, seed: int, *, with_reference: bool) -> str:
    """Returns source that defines `flat` with this package's own code, as a worker does."""
    source, finding, device = task.plan.source, task.finding, task.op.device or "cpu"
    params, dtype, case = without_case(finding.params), finding.dtype or "", Case.among(finding.params)
    literals = Literals(dtype, device, params)
    code: str
    if isinstance(source, KernelSource):
        given = Code(literals.of(params))
        code = fill(
            _KERNEL, name=source.name, fault=source.fault, dtype=dtype, device=device, params=given, seed=seed
        )
    else:
        assert isinstance(source, TargetSource)

        def resized(arguments: str) -> str:
            return f"in_sizes_of({case!r}, ({arguments}))" if case and case.resizes else f"({arguments})"

        args, built = literals.of(list(source.arguments.args)), source.constructor
        if source.factory:
            args = literals.factory_call() + "\nargs = [args] if torch.is_tensor(args) else list(args)"
        code = fill(
            _ANY_OP,
            seed=seed,
            args=Code(args),
            arguments=Code(resized(f"args, {literals.of(source.arguments.kwargs)}")),
            plain=Code("plain" if with_reference else "None"),
            constructor=built
            and Code(f"lambda: {resized(f'{literals.of(built.args)}, {literals.of(built.kwargs)}')}"),
            names=source.names,
            dtype=Code(dtype),
            device=device,
            finder=Code("reach import Reach" if source.factory else "holders import Holders"),
        )
    if finding.conditions.get("sparse"):
        code += "flat = flat.made_dense()\n"
    if case:
        code = "from gradcheck_cli.plans.cases import Case\n" + code
        code += "" if case.resizes else fill(_WITH_VALUES, case=case)
    return code


def definitions(task: ScriptTask, plain: PlainSetup | None, experiment: Experiment) -> str:
    """Returns source that defines what the experiment needs, wrapped as it was for the checks."""
    finding, known, seed = task.finding, task.finding.conditions, task.finding.seed or 0
    applied = {**known, "second_order": finding.check == "gradgradcheck"}
    wrappings = [each for each in ALL_WRAPPINGS if applied.get(each) and each not in experiment.unwrapped]
    functions = ["op", *({"reference"} & free_names(ast.parse(experiment.code)))]
    lacks_reference = "reference" in functions and not (plain and plain.reference)
    # A backward that fills .grad itself must find the parameters in their module.
    if lacks_reference or "conventions" in wrappings or known.get("through_grad"):
        plain = None

    def inputs_at(seed: int) -> str:
        if plain:
            return f"\ntorch.manual_seed({seed})\n{plain.inputs}\n"
        flat = _flat_op(task, seed, with_reference="reference" in functions)
        if "conventions" in wrappings:
            flat += fill(_CONVENTIONS, kinds=known["conventions"])
        return flat + (_THROUGH_GRAD if "through_grad" in wrappings else "") + _FLAT_INPUTS

    parts = [inputs_at(seed)]
    if experiment.with_other_inputs:
        parts.insert(0, inputs_at(seed + 1) + "other_inputs = inputs\n")
    for name in functions:
        own = plain and (plain.op if name == "op" else plain.reference)
        parts.append(
            own or fill(_FLAT_FUNCTION, name=Code(name), call=Code("call" if name == "op" else name))
        )
    if (case := Case.among(finding.params)) and case.kind == "config":
        parts.append(fill(_CONFIG, choice=case.subject))
    if "pinned" in wrappings:
        seeding = _SEEDED if task.outputs.obeys_seed else _PINNED
        parts += [] if task.outputs.obeys_seed else [fill(_PINS, seed=seed)]
        parts += [fill(seeding, name=Code(name), seed=seed) for name in functions]
    if "shielded" in wrappings:
        # A clone would close the gaps in a strided input.
        copy = "writable_copies([x])[0]" if finding.rule == "contiguous-input" else "x.clone()"
        parts.append(fill(_ON_COPIES, copy=Code(copy)))
    if "second_order" in wrappings:
        parts.append(fill(_SECOND_ORDER, seed=seed, tracked=list(task.outputs.pulled)))
        parts += [fill(_AS_ITS_BACKWARD, name=Code(name)) for name in functions]
    return "\n".join(parts)
