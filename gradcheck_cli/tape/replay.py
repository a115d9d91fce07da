"""A slice of a tape as an ordinary function. It holds nothing else of the tape, and so can be pickled."""

from __future__ import annotations

import inspect
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.generators import restore_torch_states
from gradcheck_cli.ops.reach import HoldsUsersCode, Reach
from gradcheck_cli.ops.tensors import copy_of
from gradcheck_cli.tape import hooks
from gradcheck_cli.tape.entries import Call, Kind, Value, leaves_in, mapped, slice_behind


class _Slot(int):
    """The place of a tensor among a replay's values."""


@dataclass
class _Step(HoldsUsersCode):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    outputs: list[int]
    has_grad: bool
    autocast: dict[str, torch.dtype]
    generators: list[Tensor] | None
    python_generator: tuple[Any, ...] | None
    is_uncompiled: bool
    holder: Any  # leads to its hidden leaves
    hidden: list[Tensor]
    hidden_slots: list[int]
    last_uses: list[int] = field(default_factory=list)


@contextmanager
def as_recorded(call: Call | _Step, *, with_autocast: bool = True) -> Iterator[None]:
    """Sets the generators, the grad mode and the autocast that the call had."""
    restore_torch_states(call.generators or ())
    if call.python_generator:
        random.setstate(call.python_generator)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(call.has_grad and torch.is_grad_enabled()))
        for device, dtype in call.autocast.items() if with_autocast else ():
            stack.enter_context(torch.autocast(device, dtype))
        yield


def before_backward(results: Iterable[Tensor], place: Callable[[], None]) -> None:
    """Has the replay's parameters placed again for a backward, which may run their module once more."""
    for result in results:
        if result.grad_fn:
            result.grad_fn.register_prehook(lambda _: place())


class Replay(HoldsUsersCode):
    """Takes a tensor for each input, and returns one for each output. Call `restore` when done with it."""

    def __init__(
        self,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        end: int,
        fixed: Mapping[Value, Tensor] | None = None,
        *,
        uncompiled: bool = False,
    ) -> None:
        """An input of None is ignored. `fixed` values are constants, and what made them is not run."""
        fixed, slots = fixed or {}, dict[Value, _Slot]()

        def slot(value: Value) -> _Slot:
            return slots.setdefault(value, _Slot(len(slots)))

        part = slice_behind(outputs, end, fixed.keys(), given=set(filter(None, inputs)))
        self._inputs = [None if value is None else slot(value) for value in inputs]
        constants = [value for value in part.sources if value not in slots]
        self._constant_slots = list(map(slot, constants))
        self._constants: list[Any] = [fixed.get(value, value.saved) for value in constants]
        exposed = {value for call in part.calls if call.kind is not Kind.PLAIN for value in call.inputs}
        self._is_copied = [bool(value.owner.writes) or value in exposed for value in constants]
        given = set(slots)
        self._steps = [_step(call, slot, given, uncompiled) for call in part.calls]
        self._outputs = list(map(slot, outputs))
        last = {
            used: step
            for step in self._steps
            for used in (*leaves_in((step.args, step.kwargs), _Slot), *step.hidden_slots, *step.outputs)
        }
        for used in last.keys() - set(self._outputs):
            last[used].last_uses.append(used)
        self._reaches: dict[int, tuple[Reach, Any]] = {}  # by step

    def name_as(self, name: str, parameters: Sequence[str]) -> None:
        """Gives it the name and the signature that a report should show."""
        words = [re.sub(r"\W+", "_", each).strip("_") for each in parameters]
        words = [word if word.isidentifier() else f"input_{word}" for word in words]
        kind = inspect.Parameter.POSITIONAL_ONLY
        self.__name__, self.__signature__ = (
            name,
            inspect.Signature([inspect.Parameter(w, kind) for w in words]),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reaches": {}}

    def restore(self) -> None:
        """Gives modules their own parameters back."""
        while self._reaches:
            self._reaches.popitem()[1][0].restore()

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values: dict[int, Tensor] = {
            at: t for at, t in zip(self._inputs, tensors, strict=True) if at is not None
        }
        for at, constant, is_copied in zip(
            self._constant_slots, self._constants, self._is_copied, strict=True
        ):
            if is_copied:
                constant = constant.clone() if constant.is_contiguous() else copy_of(constant)
            values[at] = constant
        wants_grad = torch.is_grad_enabled()
        for step in self._steps:
            args = mapped(step.args, _Slot, values.__getitem__)
            kwargs = step.kwargs and mapped(step.kwargs, _Slot, values.__getitem__)
            draws = step.generators or step.python_generator
            is_bare = not (step.autocast or draws or step.hidden or step.is_uncompiled)
            if is_bare and (step.has_grad or not wants_grad):
                result = step.function(*args, **kwargs)
            else:
                result = self._run_as_recorded(step, args, kwargs, values)
            values.update(zip(step.outputs, leaves_in(result, Tensor), strict=True))
            for used in step.last_uses:
                values.pop(used, None)
        return tuple(values[at] for at in self._outputs)

    def _run_as_recorded(self, step: _Step, args: Any, kwargs: Any, values: Mapping[int, Tensor]) -> Any:
        place = self._placing(step, values)
        place()
        with as_recorded(step), hooks.uncompiled() if step.is_uncompiled else nullcontext():
            result = step.function(*args, **kwargs)
        before_backward(leaves_in(result, Tensor) if step.hidden else (), place)
        return result

    def _placing(self, step: _Step, values: Mapping[int, Tensor]) -> Callable[[], None]:
        """Returns what puts this replay's tensors where the step's modules hold their parameters."""
        if not step.hidden:
            return lambda: None
        if id(step) not in self._reaches:
            reach = Reach(step.holder)
            self._reaches[id(step)] = reach, reach.substitution(step.hidden)
        substitute = self._reaches[id(step)][1]
        stand_ins = {id(own): values[at] for own, at in zip(step.hidden, step.hidden_slots, strict=True)}
        return lambda: substitute and substitute(stand_ins)


def _step(call: Call, slot: Callable[[Value], _Slot], given: set[Value], uncompiled: bool) -> _Step:
    original = call.uncompiled if uncompiled else None
    args = mapped(call.args, Value, slot)
    return _Step(
        original or call.function,
        args,
        mapped(call.kwargs, Value, slot),
        [-1 if value in given and value.producer is call else slot(value) for value in call.outputs],
        call.has_grad,
        call.autocast,
        call.generators,
        call.python_generator,
        original is not None,
        (call.uncompiled, args) if call.hidden else None,
        [value.leaf for value in call.hidden if value.leaf is not None],
        list(map(slot, call.hidden)),
    )
