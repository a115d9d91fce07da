"""Finds out in a worker how plainly a script can call the op, and tries a script out."""

from __future__ import annotations

import copy
import io
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.checks.script import OutputFacts
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.numerics.closeness import equal_up_to_rounding
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.importing import import_symbol
from gradcheck_cli.ops.outputs import tensors_by_path
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.signatures import is_function_class
from gradcheck_cli.ops.tensors import copies_of
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.cases import without_case
from gradcheck_cli.repro.data import CallStudy, PlainSetup, RunScript, StudyCall
from gradcheck_cli.repro.literals import Literals, tensor_specs
from gradcheck_cli.rounding.tolerances import GROSS_ERROR
from gradcheck_cli.spec.sources import Arguments, TargetSource

_TENSORS_IN_RESULT = "[y for y in tree_leaves({}) if torch.is_tensor(y)]"
_IMPORT_TREE_LEAVES = "from torch.utils._pytree import tree_leaves\n"
_WEIGHTS = "weights = dict(model.named_parameters()) | dict(model.named_buffers())\n"
_HAS_LITERAL = (type(None), int, float, complex, str, list, tuple, dict)


class _Arguments(Exception):
    """Carries the op's arguments out of a call that goes no further."""


def _arguments_of(flat: FlatOp) -> Arguments:
    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Arguments(Arguments(args, kwargs))

    assert flat.through
    try:
        flat.through(lambda op: stop)(*flat.tensors)
    except _Arguments as stopped:
        arguments: Arguments = stopped.args[0]
    return arguments


class _PlainWriter:
    """Proposes plain source, and runs it to see that it gives what the checks had. It raises if it cannot."""

    def __init__(self, source: TargetSource, point: Point, device: str, flat: FlatOp) -> None:
        self.source, self.point, self.flat = source, point, flat
        self.names, self.arguments = [slot.name for slot in flat.slots], _arguments_of(flat)
        self.name_of = {id(tensor): name for tensor, name in zip(flat.tensors, self.names, strict=True)}
        self.literals = Literals(point.dtype, device, without_case(point.params))
        symbols = {"target": source.target, "factory": source.factory, "plain": source.reference}
        self.scope: dict[str, Any] = {role: import_symbol(each) for role, each in symbols.items() if each}
        self.scope["torch"] = torch
        self.building, self.callee = self._built("target", "model")

    def _built(self, role: str, variable: str) -> tuple[str, str]:
        """Returns the statement that builds the op or the reference if any, and an expression for it."""
        found, constructor = self.scope[role], self.source.constructor
        if is_function_class(found):
            return "", f"{role}.apply"
        if isinstance(found, type) or (constructor and role == "target"):
            role += f"({self.literals.call(constructor or Arguments())})"
        if isinstance(eval(role, self.scope), torch.nn.Module):
            role += self.literals.cast(self.point.dtype)
        return ("", role) if role.isidentifier() else (f"{variable} = {role}\n", variable)

    def _drawn_inputs(self) -> str:
        code, given, literals = "", [], self.literals
        if self.source.factory:
            call = literals.factory_call()
            if isinstance(made := eval(call, self.scope), Tensor):
                call, made = f"[{call}]", [made]
            code = f"args = {call}\n"
            for path, tensor in tensors_by_path(made):
                given.append(f"args{path}" if tensor.is_leaf else f"args{path}.detach().requires_grad_()")
        given += map(literals.of, tensor_specs(self.source.arguments))
        passed = tensors_by_path([self.arguments.args, self.arguments.kwargs])
        entries = dict(zip((self.name_of.get(id(tensor)) for _, tensor in passed), given, strict=False))
        return code + "inputs = {\n" + "".join(f"    {k!r}: {v},\n" for k, v in entries.items()) + "}\n"

    def _gives_the_inputs(self, code: str) -> bool:
        def form(tensor: Tensor) -> object:
            return tensor.dtype, tensor.device, tensor.requires_grad, tensor.shape, tensor.stride()

        seed_generators(self.point.seed + 1)  # a script seeds torch's generators alone
        torch.manual_seed(self.point.seed)
        exec(code, self.scope)
        made = list(copy.deepcopy(self.scope["inputs"]).values())
        is_alike = list(map(form, made)) == list(map(form, self.flat.tensors))
        return (
            list(self.scope["inputs"]) == self.names
            and is_alike
            and equal_up_to_rounding(made, self.flat.tensors)
        )

    def setup(self) -> PlainSetup:
        """Returns a setup with the checks' inputs, whose op has yet to be called."""
        exec(self.building, self.scope)
        weights = _WEIGHTS if isinstance(self.scope.get("model"), torch.nn.Module) else ""
        code, saved = self._drawn_inputs() + self.building + weights, None
        if not self._gives_the_inputs(code + (weights and "inputs |= weights\n")):
            torch.save(dict(zip(self.names, copies_of(self.flat.tensors), strict=True)), file := io.BytesIO())
            code, saved = "inputs = torch.load(INPUTS)\n" + self.building + weights, file.getvalue()
            self.scope.pop("args", None)
            self.scope["inputs"] = dict(zip(self.names, self.flat.tensors, strict=True))
        elif weights:
            code += "inputs |= weights\n"
        eval(self._with_inputs().of([self.arguments.args, self.arguments.kwargs]), self.scope)
        return PlainSetup(code, self._function("op", self.callee, _TENSORS_IN_RESULT), saved=saved)

    def _with_inputs(self) -> Literals:
        def special(value: Any) -> str | None:
            if id(value) in self.name_of:
                return f"inputs[{self.name_of[id(value)]!r}]"
            if self.source.factory and not isinstance(value, _HAS_LITERAL):  # such as a function
                return next(
                    (f"args[{at}]" for at, each in enumerate(self.arguments.args) if each is value), None
                )
            return None

        return replace(self.literals, special=special)

    def _function(self, name: str, callee: str, form: str) -> str:
        literals, args, kwargs = self._with_inputs(), self.arguments.args, self.arguments.kwargs
        code = _IMPORT_TREE_LEAVES if form == _TENSORS_IN_RESULT else ""
        code, call = f"{code}def {name}(inputs):\n", f"{callee}({literals.call(self.arguments)})"
        if isinstance(self.scope.get(callee), torch.nn.Module):
            code += "    own = {name: inputs[name] for name in weights}\n"
            given = ", ".join(map(literals.of, [args, kwargs] if kwargs else [args]))
            call = f"torch.func.functional_call({callee}, own, {given})"
        return f"{code}    return {form.format(call)}\n"

    def function(self, name: str, callee: str, own: FlatFunction, *, repeats: bool) -> str | None:
        """Returns the definition of a function that does what `own` does, if plain source can."""
        # On other values, so that it shows if the op finds a tensor by some way other than its arguments.
        tensors = nudged(self.flat.tensors, GROSS_ERROR, self.point.seed)
        expected = _outcome(own, tensors)
        for form in (_TENSORS_IN_RESULT,) if isinstance(expected, type) else ("[{}]", _TENSORS_IN_RESULT):
            exec(code := self._function(name, callee, form), self.scope)
            got = _outcome(
                lambda *given: self.scope[name](dict(zip(self.names, given, strict=True))), tensors
            )
            if isinstance(got, type) or isinstance(expected, type):
                is_same = got is expected
            elif repeats:
                is_same = equal_up_to_rounding(got, expected)
            else:
                is_same = [y.shape for y in got] == [y.shape for y in expected]
            if is_same:
                return code
        return None

    def reference(self, own: FlatFunction, *, repeats: bool) -> str | None:
        building, callee = self._built("plain", "plain_model")
        exec(building, self.scope)
        code = self.function("reference", callee, own, repeats=repeats)
        return code and building + code


def _outcome(call: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor] | type:
    """Returns copies of the outputs, or the class of the exception."""
    torch.manual_seed(0)
    try:
        return [output.clone() for output in call(*writable_copies(copies_of(tensors)))]
    except (Exception, SystemExit) as error:
        return type(error)


def _facts(flat: FlatOp) -> OutputFacts:
    outputs, again = (_outcome(flat.call, flat.tensors) for _ in range(2))
    if isinstance(outputs, type) or isinstance(again, type):
        return OutputFacts()
    obeys_seed = equal_up_to_rounding(outputs, again)
    has_complex = any(tensor.is_complex() for tensor in (*outputs, *flat.tensors))
    if flat.reference:
        _outcome(flat.reference, flat.tensors)  # after which the pairing knows what it lacks
    pairing = flat.pairing
    names = tuple(pairing.name(at) if pairing else f"output {at}" for at in range(len(outputs)))
    pulled = tuple(
        at for at, y in enumerate(outputs) if y.requires_grad and not (pairing and at in pairing.lacking)
    )
    return OutputFacts(names, pulled, has_complex, obeys_seed)


def study_call(worker: WorkerState, request: StudyCall) -> CallStudy:
    source, flat = worker.assignment.source, worker.flat_op(request.point)
    worker.pulse.enter("inputs")
    writer = plain = None
    if isinstance(source, TargetSource) and not request.point.sparse:
        with suppress(Exception):  # plain source that fails is simply not used
            writer = _PlainWriter(source, request.point, worker.assignment.device, flat)
            plain = writer.setup()
    if not request.may_call:
        return CallStudy(plain)
    worker.record(CallStudy(plain))
    worker.pulse.enter("load")  # a first call may compile
    facts = _facts(flat)
    if writer and plain:
        with suppress(Exception):
            if op := writer.function("op", writer.callee, flat.call, repeats=facts.obeys_seed):
                reference = (
                    writer.reference(flat.reference, repeats=facts.obeys_seed) if flat.reference else None
                )
                return CallStudy(replace(plain, op=op, reference=reference), facts)
    return CallStudy(None, facts)


def run_script(worker: WorkerState, request: RunScript) -> bool:
    worker.pulse.enter("load")
    sys.argv = [str(request.path)]
    try:
        runpy.run_path(str(request.path), run_name="__main__")
    except SystemExit as stop:
        return isinstance(stop.code, str)
    return False


PROBES = (study_call, run_script)
