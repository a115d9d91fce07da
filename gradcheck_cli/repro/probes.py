"""Finds out in a worker how plainly a script can call the op, and tries a script out."""

from __future__ import annotations

import copy
import io
import runpy
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from gradcheck_cli.checks.script import Code, OutputFacts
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
from gradcheck_cli.repro.data import CallStudy, OpCode, RunScript, StudyCall
from gradcheck_cli.repro.literals import Literals
from gradcheck_cli.repro.setup import symbols_of
from gradcheck_cli.rounding.tolerances import GROSS_ERROR
from gradcheck_cli.spec.sources import Arguments, TargetSource
from gradcheck_cli.spec.tensors import TensorSpec
from gradcheck_cli.torch_internals import pytree

# How a script's function returns the result of a call.
_ONE_TENSOR, _ANY_RESULT = "[{}]", "[y for y in tree_leaves({}) if torch.is_tensor(y)]"
_WEIGHTS = "weights = dict(model.named_parameters()) | dict(model.named_buffers())\n"


class _PlainWriter:
    """Proposes plain source, and runs it to see that it gives what the checks had. It raises if it cannot."""

    def __init__(self, source: TargetSource, point: Point, device: str, flat: FlatOp) -> None:
        self.source, self.point, self.flat = source, point, flat
        self.names = [slot.name for slot in flat.slots]
        self.name_of = dict(zip(map(id, flat.tensors), self.names, strict=True))
        self.literals = Literals(point.dtype, device, without_case(point.params))
        self.scope = {role: import_symbol(symbol) for role, symbol in symbols_of(source).items()}
        self.scope["torch"] = torch
        # A stand-in for the op shows which arguments it gets.
        assert flat.through
        spy = mock.Mock(return_value=torch.zeros(()))
        flat.through(lambda op: spy)(*flat.tensors)
        self.arguments = spy.call_args.args, spy.call_args.kwargs
        self.written = pytree().tree_map(self._named, self.arguments)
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
        if role.isidentifier():
            return "", role
        exec(statement := f"{variable} = {role}\n", self.scope)
        return statement, variable

    def untried(self) -> OpCode:
        """Returns source with the checks' own inputs, drawn or else loaded. Its op has yet to be called."""
        weights = _WEIGHTS if isinstance(self.scope.get("model"), torch.nn.Module) else ""
        code = self._drawn_inputs() + self.building + (weights and f"{weights}inputs |= weights\n")
        saved = None
        if not self._gives_the_inputs(code):
            self.scope["inputs"] = dict(zip(self.names, copies_of(self.flat.tensors), strict=True))
            self.scope.pop("args", None)  # the script will not call the factory
            torch.save(self.scope["inputs"], file := io.BytesIO())
            code, saved = "inputs = torch.load(INPUTS)\n" + self.building + weights, file.getvalue()
        eval(self.literals.of(self.written), self.scope)  # raises for an argument that has no source
        return OpCode(code, self._function("op", self.callee, _ANY_RESULT), saved=saved)

    def _drawn_inputs(self) -> str:
        """Returns source that draws each tensor among the arguments as the spec or its factory does."""
        code, drawn, described = "", [], self.source.arguments
        if self.source.factory:
            call = self.literals.factory_call()
            if isinstance(made := eval(call, self.scope), Tensor):
                call, made = f"[{call}]", [made]
            code = f"args = {call}\n"
            for path, tensor in tensors_by_path(made):
                drawn.append(f"args{path}" if tensor.is_leaf else f"args{path}.detach().requires_grad_()")
        leaves = pytree().tree_leaves([described.args, described.kwargs])
        drawn += [self.literals.of(leaf) for leaf in leaves if isinstance(leaf, TensorSpec)]
        names = (self.name_of.get(id(tensor)) for _, tensor in tensors_by_path(self.arguments))
        entries = dict(zip(names, drawn, strict=False))
        return code + "inputs = {\n" + "".join(f"    {k!r}: {v},\n" for k, v in entries.items()) + "}\n"

    def _gives_the_inputs(self, code: str) -> bool:
        def forms(tensors: Sequence[Tensor]) -> list[object]:
            return [(x.dtype, x.device, x.requires_grad, x.shape, x.stride()) for x in tensors]

        seed_generators(self.point.seed + 1)  # a script seeds torch's generators alone
        torch.manual_seed(self.point.seed)
        exec(code, self.scope)
        made, own = list(copy.deepcopy(self.scope["inputs"]).values()), self.flat.tensors
        is_alike = list(self.scope["inputs"]) == self.names and forms(made) == forms(own)
        return is_alike and equal_up_to_rounding(made, own)

    def _named(self, value: Any) -> Any:
        """Returns what a script calls an input, or a factory's object such as a function. Others stay."""
        if id(value) in self.name_of:
            return Code(f"inputs[{self.name_of[id(value)]!r}]")
        positions = [at for at, each in enumerate(self.arguments[0]) if each is value]
        if positions and self.source.factory and not isinstance(value, int | float | complex | str | None):
            return Code(f"args[{positions[0]}]")
        return value

    def _function(self, name: str, callee: str, form: str) -> str:
        """Returns the definition of `op` or `reference`, which takes the inputs by name."""
        args, kwargs = self.written
        code = "from torch.utils._pytree import tree_leaves\n" if form == _ANY_RESULT else ""
        code += f"def {name}(inputs):\n"
        call = f"{callee}({self.literals.call(Arguments(args, kwargs))})"
        if isinstance(self.scope.get(callee), torch.nn.Module):
            code += "    own = {name: inputs[name] for name in weights}\n"
            given = ", ".join(map(self.literals.of, [args, kwargs] if kwargs else [args]))
            call = f"torch.func.functional_call({callee}, own, {given})"
        return f"{code}    return {form.format(call)}\n"

    def tried(self, code: OpCode, *, repeats: bool) -> OpCode | None:
        """Returns the source with the functions that are seen to do what the checks' own do."""
        op = self._equal_function("op", self.callee, self.flat.call, repeats=repeats)
        if op and self.flat.reference:
            building, callee = self._built("plain", "plain_model")
            reference = self._equal_function("reference", callee, self.flat.reference, repeats=repeats)
            code = replace(code, reference=reference and building + reference)
        return replace(code, op=op) if op else None

    def _equal_function(self, name: str, callee: str, own: FlatFunction, *, repeats: bool) -> str | None:
        """Returns a definition whose outcome is that of `own`: in value too, if the op `repeats`."""

        def written(*tensors: Tensor) -> Any:
            return self.scope[name](dict(zip(self.names, tensors, strict=True)))

        # On other values, so that it shows if the op finds a tensor by some way other than its arguments.
        tensors = nudged(self.flat.tensors, GROSS_ERROR, self.point.seed)
        expected = _outcome(own, tensors)
        for form in (_ANY_RESULT,) if isinstance(expected, type) else (_ONE_TENSOR, _ANY_RESULT):
            exec(code := self._function(name, callee, form), self.scope)
            if _are_alike(_outcome(written, tensors), expected, in_value=repeats):
                return code
        return None


def _outcome(call: FlatFunction, tensors: Sequence[Tensor]) -> list[Tensor] | type:
    """Returns copies of the outputs, or the class of the exception."""
    torch.manual_seed(0)
    try:
        return [output.clone() for output in call(*writable_copies(copies_of(tensors)))]
    except (Exception, SystemExit) as error:
        return type(error)


def _are_alike(first: list[Tensor] | type, second: list[Tensor] | type, *, in_value: bool) -> bool:
    if isinstance(first, type) or isinstance(second, type):
        return first is second
    if in_value:
        return equal_up_to_rounding(first, second)
    return [y.shape for y in first] == [y.shape for y in second]


def _facts(flat: FlatOp) -> OutputFacts:
    outputs, again = (_outcome(flat.call, flat.tensors) for _ in range(2))
    if isinstance(outputs, type) or isinstance(again, type):
        return OutputFacts()
    has_complex = any(tensor.is_complex() for tensor in (*outputs, *flat.tensors))
    if flat.reference:
        _outcome(flat.reference, flat.tensors)  # after which the pairing knows what it lacks
    pairing = flat.pairing
    names = tuple(pairing.name(at) if pairing else f"output {at}" for at in range(len(outputs)))
    pulled = tuple(
        at for at, y in enumerate(outputs) if y.requires_grad and not (pairing and at in pairing.lacking)
    )
    return OutputFacts(names, pulled, has_complex, obeys_seed=equal_up_to_rounding(outputs, again))


def study_call(worker: WorkerState, request: StudyCall) -> CallStudy:
    source, flat = worker.assignment.source, worker.flat_op(request.point)
    worker.pulse.enter("inputs")
    plain = None
    if isinstance(source, TargetSource) and not request.point.sparse:
        with suppress(Exception):  # plain source that fails is simply not used
            writer = _PlainWriter(source, request.point, worker.assignment.device, flat)
            plain = writer.untried()
    if not request.may_call:
        return CallStudy(plain)
    worker.record(CallStudy(plain))
    worker.pulse.enter("load")  # a first call may compile
    facts = _facts(flat)
    repeats = facts.obeys_seed and not request.may_read_garbage
    with suppress(Exception):
        return CallStudy(plain and writer.tried(plain, repeats=repeats), facts)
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
