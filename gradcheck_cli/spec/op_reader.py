"""Turns one op of a spec, with the defaults that it inherits, into a plan."""

from __future__ import annotations

import dataclasses
import itertools
import math
from pathlib import Path

from gradcheck_cli.plans.bundled_kernels import KERNELS
from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.plans.plan import OpPlan, OpSource, Setting
from gradcheck_cli.results.quoting import show, unknown
from gradcheck_cli.spec import limits, schema
from gradcheck_cli.spec.arguments import ArgumentReader
from gradcheck_cli.spec.document import Node
from gradcheck_cli.spec.params import check_kernel_params, read_params
from gradcheck_cli.spec.problems import Problem
from gradcheck_cli.spec.sources import Arguments, KernelSource, Symbol, TargetSource, parse_symbol
from gradcheck_cli.spec.validation import given, validate

_LIST_KEYS = ("dtypes", "checks", "allow", "modes")
_TARGET_KEYS = ("target", "inputs", "factory", "kwargs", "constructor", "reference")
# Those that are fields of a plan, and need no more reading.
_COPIED_KEYS = (OpPlan.__dataclass_fields__.keys() & schema.Defaults.model_fields.keys()) - set(_LIST_KEYS)
# An op that has the key on the left inherits none of those on the right.
_EXCLUDES = {
    "kernel": _TARGET_KEYS,
    "target": ("kernel", "fault"),
    "inputs": ("factory",),
    "factory": ("inputs",),
}
_INPUTS_FORM = "'inputs: {x: {shape: [2, 3]}}'"


def op_name(node: Node) -> str:
    """Returns the op's name as it was typed, so that `name: 007` and `name: no` are names too."""
    return node.at("name").text


class OpReader:
    def __init__(self, node: Node, defaults: dict[str, Node], folder: Path, problems: list[Problem]) -> None:
        displaced = {other for key in given(node) for other in _EXCLUDES.get(key, ())}
        inherited = {key: child for key, child in defaults.items() if key not in displaced}
        content = {key: child for key, child in (inherited | node.content).items() if key != "name"}
        self.name = op_name(node)
        self.node = dataclasses.replace(node, content=content)
        self.nodes = given(self.node)
        self.folder = folder
        self.problems = problems
        self.keys = validate(schema.Op, self.node, problems)
        self.param_nodes: dict[str, Node] = self.nodes["params"].content if self.keys.params else {}
        self.space = read_params(self.param_nodes, problems)
        self.notes: list[str] = []

    def plan(self) -> OpPlan | None:
        """Returns the op's plan. After a problem it is None, or only good for further checks."""
        if not self.name.strip() or "\0" in self.name:
            self._report("name", "each op needs a name in plain text, as in '- name: warp'")
        source = self._kernel_source() if "kernel" in self.nodes else self._target_source()
        keys = self.keys
        tolerances = [dict.fromkeys(values) for values in (keys.eps, keys.atol, keys.rtol, keys.nondet_tol)]
        if math.prod(map(len, tolerances)) * self.space.size > limits.TRIALS:
            self._report("name", f"{show(self.name)} alone passes the limit of {limits.TRIALS:,} trials")
            return None
        if source is None:
            return None
        copied = {key: getattr(keys, key) for key in _COPIED_KEYS}
        copied |= {key: tuple(dict.fromkeys(getattr(keys, key))) for key in _LIST_KEYS}
        return OpPlan(
            name=self.name,
            source=source,
            settings=tuple(itertools.starmap(Setting, itertools.product(*tolerances))),
            has_reference=keys.reference is not None or "reference" in keys.checks,
            sweeps=self.space.sweeps | ({CASE: (keys.case,)} if keys.case else {}),
            ranges=self.space.ranges,
            declared_at=f"{self.node.file}:{self.node.line}",
            notes=tuple(self.notes),
            **copied,
        )

    def _report(self, key: str, message: str) -> None:
        self.problems.append(self.node.at(key).problem(message))

    def _kernel_source(self) -> OpSource | None:
        for key in _TARGET_KEYS:
            if key in self.nodes:
                self._report(key, f"{key!r} does not go with 'kernel', which is set up by 'params' alone")
        if self.keys.kernel is None:
            return None
        kernel, fault = KERNELS[self.keys.kernel], self.keys.fault
        if fault is not None and fault not in kernel.faults:
            self._report("fault", unknown(f"{kernel.name} fault", fault, kernel.faults))
        self.problems.extend(check_kernel_params(kernel, self.param_nodes, self.space))
        return KernelSource(kernel.name, fault)

    def _target_source(self) -> OpSource | None:
        reader = ArgumentReader(self.space, self.problems)
        positional = self._positional(reader)
        keywords = self._keywords("kwargs", reader) if self.keys.kwargs else {}
        self._check_call(reader)
        constructor = self._constructor(reader)
        if "factory" not in self.nodes:
            unused = [name for name in self.space.names if name not in reader.used]
            self.notes += [
                f"The param {name} has no effect: no shape or argument names it." for name in unused
            ]
        target, factory, reference = map(self._symbol, ("target", "factory", "reference"))
        if target is None:
            return None
        return TargetSource(
            target=target,
            arguments=Arguments(positional, keywords),
            names=tuple(self.keys.inputs) if isinstance(self.keys.inputs, dict) else None,
            factory=factory,
            constructor=constructor,
            reference=reference,
            import_roots=tuple(dict.fromkeys((self.folder, Path.cwd()))),
        )

    def _positional(self, reader: ArgumentReader) -> tuple[object, ...]:
        if not self.keys.inputs:
            return ()
        inputs = self.nodes["inputs"]
        for child in inputs.content if isinstance(inputs.content, list) else ():
            # Read as a dict argument, `- x: {shape: [3]}` would fail far from its cause.
            if isinstance(child.content, dict) and len(child.content) == 1:
                (name,) = child.content
                if isinstance(child.at(name).content, dict) and name != "literal":
                    self.problems.append(child.problem(f"named inputs take no dashes: {_INPUTS_FORM}"))
        return tuple(map(reader.read, inputs.children()))

    def _keywords(self, key: str, reader: ArgumentReader) -> dict[str, object]:
        for name, child in self.nodes[key].content.items():
            if not name.isidentifier():
                self.problems.append(
                    child.problem(f"{key}: {show(name)} is no keyword; write {{name: value}}")
                )
        return {name: reader.read(child) for name, child in self.nodes[key].content.items()}

    def _constructor(self, reader: ArgumentReader) -> Arguments | None:
        if self.keys.constructor is None:
            return None
        if isinstance(self.keys.constructor, dict):
            return Arguments(kwargs=self._keywords("constructor", reader))
        return Arguments(args=tuple(map(reader.read, self.nodes["constructor"].content)))

    def _check_call(self, reader: ArgumentReader) -> None:
        # A key that is missing because it is misspelt has been reported already.
        well_spelt = self.node.content.keys() <= schema.Op.model_fields.keys()
        if "fault" in self.nodes and well_spelt:
            self._report("fault", "'fault' needs 'kernel': only the bundled kernels have planted faults")
        needs_reference = {"checks": "reference" in self.keys.checks, "surrogate": self.keys.surrogate}
        for key in filter(needs_reference.get, needs_reference):
            if "reference" not in self.nodes and well_spelt:
                self._report(
                    key, f"{key}: there is nothing to compare with; add 'reference: file.py:function'"
                )
        if "target" not in self.nodes:
            if well_spelt:
                self._report("name", "the op needs 'target: file.py:function' or a bundled 'kernel'")
        elif "factory" in self.nodes:
            if "inputs" in self.nodes:
                self._report("factory", "give 'inputs' or 'factory', not both")
        elif not reader.tensors:
            if self.keys.inputs:
                self._report("inputs", f"no input is a tensor; describe one as in {_INPUTS_FORM}")
            elif "inputs" not in self.nodes and well_spelt:
                self._report("name", f"the op needs {_INPUTS_FORM} or 'factory: file.py:make_inputs'")

    def _symbol(self, key: str) -> Symbol | None:
        if (text := getattr(self.keys, key)) is not None:
            try:
                return parse_symbol(text, self.folder)
            except ValueError as error:
                self._report(key, f"{key}: {error}")
        return None
