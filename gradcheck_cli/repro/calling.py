"""The part of a script that imports the op and makes its inputs. It defines `make_case(seed)`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from gradcheck_cli.plans.cases import LARGE_INDEX, Case, without_case
from gradcheck_cli.repro.literals import literal
from gradcheck_cli.results.model import Params
from gradcheck_cli.spec.sources import Arguments, KernelSource, Symbol, TargetSource
from gradcheck_cli.spec.symbols import OPERATORS

# A script has imported these by the time that it looks for the user's files.
_TAKEN = {*sys.stdlib_module_names, "torch", "numpy"}


def kernel_call(source: KernelSource, params: Params) -> str:
    return f"""\
def make_case(seed):
    op = find('gradcheck_cli.ops.bundled:make_op')({source.name!r}, {source.fault!r}, {literal(params)})
    seed_generators(seed)
    args = [
        drawn.to(DEVICE, DTYPE).requires_grad_(name not in op.constants)
        for name, drawn in zip(op.input_shapes, op.draw_inputs())
    ]
    return case_of(op, list(op.input_shapes), args, {{}})"""


def target_call(
    source: TargetSource, dtype: str, params: Params, folder: Path, *, reference: bool, sparse: bool = False
) -> tuple[str, str]:
    """Returns the statements that import the op for a script in `folder`, and the source of make_case.

    With `reference`, make_case can also make the reference's case.
    """
    case, params = Case.among(params), without_case(params)
    imports = _Imports(folder, source.import_roots)
    target = imports.find(source.target)
    constructor = f"({_arguments(source.constructor, dtype, params)})" if source.constructor else ""
    lines = ["seed_generators(seed, idle_gpus=True)"]
    resizes = [(each.old, each.new, each.axis) for each in case.resizes] if case else []
    resizing = f"{resizes}, numbers={case is not None and case.kind == 'size'}"
    if resizes and source.constructor:
        built = literal([list(source.constructor.args), source.constructor.kwargs], dtype, params)
        constructor = f"(*(built := resized({built}, {resizing}))[0], **built[1])"
    if source.factory:
        lines += [
            f"args = {imports.find(source.factory)}(DTYPE, DEVICE, **{literal(params)})",
            "args = [args] if isinstance(args, torch.Tensor) else list(args)",
        ]
    else:
        lines += ["args = [", *(f"    {literal(arg, dtype, params)}," for arg in source.arguments.args), "]"]
    lines += [
        f"kwargs = {literal(source.arguments.kwargs, dtype, params)}",
        *[f"args, kwargs = resized((args, kwargs), {resizing})"] * bool(resizes),
        f"op = ready({target}{constructor}, DTYPE, DEVICE)",
        f"names = {literal(list(source.names)) if source.names else 'positional_names(op, len(args))'}",
    ]
    if reference and source.reference:
        lines += ["if reference:", f"    op = {imports.find(source.reference)}"]
        if constructor:
            lines += [f"    op = op{constructor} if isinstance(op, type) else op"]
        lines += ["    op = ready(op, DTYPE, DEVICE)"]
    if source.arguments.kwargs:
        lines += ["op = taking_keywords(op)"]
    made = "made_dense(case_of(op, names, args, kwargs))" if sparse else "case_of(op, names, args, kwargs)"
    lines += _varied(case, made) if case and not resizes and case.kind != LARGE_INDEX else [f"return {made}"]
    body = "\n".join(f"    {line}" for line in lines)
    return imports.source(), f"def make_case(seed{', reference=False' * reference}):\n{body}"


def _varied(case: Case, made: str) -> list[str]:
    """Returns the last lines of make_case, for a case that keeps the sizes."""
    tensor = f"made.tensors[{case.subject!r}]"
    change = {
        "config": f"ForcedConfigs().force({case.subject!r})",
        "frozen": f"{tensor} = {tensor}.detach()",
    }.get(case.kind, f"{tensor} = with_hard_values({tensor}, {case.kind!r})")
    return [f"made = {made}", change, "return made"]


def _arguments(arguments: Arguments, dtype: str, params: Params) -> str:
    keywords = [f"**{literal(arguments.kwargs, dtype, params)}"] if arguments.kwargs else []
    return ", ".join([*(literal(arg, dtype, params) for arg in arguments.args), *keywords])


class _Imports:
    """Writes a script's imports. Paths start from its folder, so that it runs in another checkout too."""

    def __init__(self, folder: Path, roots: tuple[Path, ...]) -> None:
        self._folder, self._roots = folder, list(roots)
        self._statements: list[str] = []
        self._modules: dict[Path, str] = {}

    def find(self, symbol: Symbol) -> str:
        """Returns an expression for what the symbol names, and notes the imports that it needs."""
        origin, attribute = symbol.origin, symbol.attribute
        if isinstance(origin, Path) and origin.suffix != ".py" and attribute.startswith(OPERATORS):
            self._statements.append(f"torch.ops.load_library(str({self._path(origin)}))")
            return f"find({attribute.replace('.', ':', 1)!r})"
        module = self._module(origin) if isinstance(origin, Path) else origin
        name = attribute.replace(".", ":", 1) if module is None else f"{module}:{attribute}"
        if module and attribute.startswith(OPERATORS):
            self._statements.append(f"find({module!r})")
            name = attribute.replace(".", ":", 1)
        self._statements.append(f"find({name!r})")
        return f"find({name!r})"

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
        if shadowed or parts[0] in _TAKEN or not all(map(str.isidentifier, [*parts, file.stem])):
            name = f"user_file_{len(self._modules)}"
            self._statements.append(f"load_file({self._path(file)}, {name!r})")
        self._roots += [root, file.parent]
        self._modules[file] = name
        return name

    def _path(self, path: Path) -> str:
        return f"HERE / {os.path.relpath(path, self._folder)!r}"

    def source(self) -> str:
        roots = ", ".join(f"str({self._path(root)})" for root in dict.fromkeys(self._roots))
        # What a file draws as it is imported, such as an instance's weights, depends on this seed.
        return "\n".join(
            [
                f"sys.path[:0] = [{roots}]",
                "seed_generators(0, idle_gpus=True)",
                *dict.fromkeys(self._statements),
            ]
        )
