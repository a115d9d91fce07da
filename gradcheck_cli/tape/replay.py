"""Makes recorded calls again, on other tensors."""

from __future__ import annotations

import copy
import functools
import inspect
import random
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatFunction
from gradcheck_cli.ops.generators import restore_torch_states
from gradcheck_cli.ops.reach import HoldsUsersCode, Reach
from gradcheck_cli.ops.tensors import copy_of
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import Call, Kind, Value, mapped, slice_behind, tensors_in
from gradcheck_cli.torch_internals import distributed

Placing = Callable[[FlatFunction], FlatFunction]


def placing(call: Call, reach: Reach) -> Placing:
    """Returns a wrapper that puts a function's tensors wherever the call's hidden leaves are held."""
    positions = {id(value.leaf): at for at, value in enumerate(call.hidden)}
    return functools.partial(reach.around, positions=positions, restore=True)


def call_again(call: Call, tensors: Mapping[Value, Tensor], place: Placing | None) -> tuple[Tensor, ...]:
    """Makes the call on these tensors, with the generators, the grad mode and the autocast that it had."""
    function = call.uncompiled if hooks.thread.is_uncompiled and call.uncompiled else call.function
    args, kwargs = mapped((call.args, call.kwargs), Value, tensors.__getitem__)

    def run(*_: Tensor) -> tuple[Tensor, ...]:
        result = function(*args, **kwargs)
        if distributed.is_collective(function) and result is not None:
            result.wait()
        return tuple(tensors_in(result))

    if call.generators:
        restore_torch_states(call.generators)
    if call.python_generator:
        random.setstate(call.python_generator)
    with ExitStack() as modes:
        if not call.has_grad:
            modes.enter_context(torch.no_grad())
        for device, dtype in call.autocast.items():
            modes.enter_context(torch.autocast(device, dtype))
        return place(run)(*(tensors[value] for value in call.hidden)) if place else run()


def last_uses(calls: Iterable[Call], kept: Collection[Value]) -> dict[Call, list[Value]]:
    """Returns the values that a replay can drop after each call."""
    last: dict[Value, Call] = {}
    for call in calls:
        for value in (*call.operands, *call.outputs):
            last[value] = last[value.frozen_from or value] = call
    dropped: dict[Call, list[Value]] = defaultdict(list)
    for value in last.keys() - kept:
        dropped[last[value]].append(value)
    return dropped


class Replay(HoldsUsersCode):
    """A slice of a tape as an ordinary function. It holds nothing else of the tape, and so can be pickled."""

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        end: int,
        fixed: Mapping[Value, Tensor] | None = None,
        *,
        uncompiled: bool = False,
    ) -> None:
        """`fixed` values are constants, and what made them is not run."""
        fixed = fixed or {}
        part = slice_behind(outputs, end, fixed.keys(), given=set(inputs))
        hidden = {value for call in part.calls for value in call.hidden}
        alone = functools.cache(lambda value: _off_the_tape(value, keeps_leaf=value in hidden))
        exposed = {value for call in part.calls if call.kind is not Kind.PLAIN for value in call.inputs}
        constants = set(part.sources) - set(inputs)
        self._constants: dict[Value, Any] = {
            alone(value): fixed.get(value, value.saved) for value in part.sources if value in constants
        }
        self._may_change = [alone(value) for value in constants if value.owner.writes or value in exposed]
        self._inputs, self._outputs = list(map(alone, inputs)), list(map(alone, outputs))
        self._calls = [
            replace(call, **mapped(_values_of(call), Value, alone), op=None) for call in part.calls
        ]
        self._last_uses, self._is_uncompiled = last_uses(self._calls, self._outputs), uncompiled
        self._placings: dict[Call, Placing] = {}

    def name_as(self, name: str, parameters: Sequence[str]) -> None:
        """Gives it the name and the signature that a report should show."""
        words = [re.sub(r"\W+", "_", each).strip("_") for each in parameters]
        words = [word if word.isidentifier() else f"input_{word}" for word in words]
        declared = [inspect.Parameter(word, inspect.Parameter.POSITIONAL_ONLY) for word in words]
        self.__name__, self.__signature__ = name, inspect.Signature(declared)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_placings": {}}

    def _placing(self, call: Call) -> Placing:
        """Finds the places once. A probe may later put casts of its own there."""
        if call not in self._placings:
            reach = Reach(call.uncompiled or call.function, call.args)
            weakref.finalize(self, reach.restore)  # in case a backward raises
            self._placings[call] = placing(call, reach)
        return self._placings[call]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = self._constants | dict(zip(self._inputs, tensors, strict=True))
        for value in self._may_change:
            values[value] = values[value].clone() if values[value].is_contiguous() else copy_of(values[value])
        with hooks.uncompiled() if self._is_uncompiled else nullcontext():
            for call in self._calls:
                results = call_again(call, values, self._placing(call) if call.hidden else None)
                for value, result in zip(call.outputs, results, strict=True):
                    values.setdefault(value, result)
                for value in self._last_uses[call]:
                    values.pop(value, None)
        return tuple(values[value] for value in self._outputs)


def _values_of(call: Call) -> dict[str, Any]:
    """Returns the fields that hold values."""
    return {
        name: getattr(call, name) for name in ("args", "kwargs", "inputs", "hidden", "outputs", "written")
    }


def _off_the_tape(value: Value, *, keeps_leaf: bool) -> Value:
    """Returns a twin that leads to no other value or call."""
    twin = copy.copy(value)
    twin.producer = twin.base = twin.saved = twin.frozen_from = None
    twin.writes, twin.leaf = [], value.leaf if keeps_leaf else None
    return twin
