"""Turns any call into a function from tensors to tensors."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp, SetupError, Slot, Wrapper
from gradcheck_cli.ops.holders import Held, held_tensors, module_of, with_stand_ins
from gradcheck_cli.ops.outputs import tensors_by_path
from gradcheck_cli.ops.signatures import is_function_apply, positional_names, without_keywords
from gradcheck_cli.torch_internals import pytree

UNLIKE_PARAMETERS = "The reference was not used: its parameters must have the same names as the module's."


def flatten_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    names: Sequence[str] | None = None,
    reference: Callable[..., Any] | None = None,
) -> FlatOp:
    """Flattens `fn(*args, **kwargs)`, with a slot for each distinct tensor, a module's own included.

    If `fn` is a module, it keeps the last call's tensors, which a backward that runs it again has to find
    there. So pass one that nobody else uses.
    """
    slots = _Slots()
    labels = [*(names or ()), *positional_names(fn, len(args))[len(names or ()) :]]
    positional = [slots.add_argument(value, labels[index], index) for index, value in enumerate(args)]
    keywords = {name: slots.add_argument(value, name, None) for name, value in kwargs.items()}
    own = {held.name: (held, slots.add(held.tensor, held.name, None)) for held in held_tensors(module_of(fn))}
    if not any(tensor.requires_grad for tensor in slots.tensors):
        raise SetupError(
            "no input requires grad, so there is nothing to check; set requires_grad=True on one"
        )

    def flattened(
        function: Callable[..., Any], places: list[tuple[Held, int]], wrap: Wrapper = lambda fn: fn
    ) -> FlatFunction:
        call = caller(function, positional, keywords, wrap)
        return with_stand_ins(with_stand_ins(call, slots.held, restore=True), places, restore=False)

    through = functools.partial(flattened, fn, list(own.values()))
    flat = FlatOp(through(), tuple(slots.tensors), tuple(slots.slots), through=through)
    if reference is None:
        return flat
    theirs = list(held_tensors(module_of(reference)))
    checked = {name for name, (held, _) in own.items() if held.tensor.requires_grad}
    if checked != {held.name for held in theirs if held.tensor.requires_grad}:
        return dataclasses.replace(flat, notes=(UNLIKE_PARAMETERS,))
    shared = [(held, own[held.name][1]) for held in theirs if held.name in own]
    return flat.with_reference(functools.partial(flattened, reference, shared))


def tensors_of(result: Any) -> tuple[Tensor, ...]:
    """Returns every tensor in a result, in order."""
    if isinstance(result, Tensor):
        return (result,)
    return tuple(tensor for _, tensor in tensors_by_path(result))


@dataclass(frozen=True)
class InSlot:
    """Stands in a call's arguments for the flat function's tensor at this position."""

    slot: int


@dataclass
class _Slots:
    """Collects the distinct tensors of a call."""

    tensors: list[Tensor] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    held: list[tuple[Held, int]] = field(default_factory=list)  # by objects among the arguments
    seen: dict[int, tuple[int, Tensor]] = field(default_factory=dict)  # keeps each tensor's id alive

    def add(self, tensor: Tensor, name: str, argument: int | None) -> int:
        if id(tensor) not in self.seen:
            self.seen[id(tensor)] = len(self.tensors), tensor
            self.tensors.append(tensor if tensor.is_leaf else tensor.detach().requires_grad_())
            self.slots.append(Slot(name, argument))
        return self.seen[id(tensor)][0]

    def add_argument(self, value: Any, name: str, argument: int | None) -> Any:
        """Gives each tensor in the value a slot. Returns the value as `with_slots` marks it."""
        leaves = pytree().tree_flatten_with_path(value)[0]
        for path, leaf in leaves:
            label = name + pytree().keystr(path)
            if isinstance(leaf, Tensor):
                self.add(leaf, label, argument)
            for held in held_tensors(leaf):
                self.held.append((held, self.add(held.tensor, f"{label}.{held.name}", argument)))
        return with_slots(value, {key: slot for key, (slot, _) in self.seen.items()})


def with_slots(value: Any, slot_of: Mapping[int, int]) -> Any:
    """Returns an argument with an InSlot for each of these tensors, by id, even inside containers."""
    if not any(id(leaf) in slot_of for leaf in pytree().tree_leaves(value)):
        return value
    return pytree().tree_map(lambda leaf: InSlot(slot_of[id(leaf)]) if id(leaf) in slot_of else leaf, value)


def _builder(value: Any) -> Callable[[Sequence[Tensor]], Any]:
    """Returns a function from a call's tensors to this argument. It builds containers anew each time."""
    if isinstance(value, InSlot):
        return operator.itemgetter(value.slot)
    leaves, structure = pytree().tree_flatten(value)
    if not any(isinstance(leaf, InSlot) for leaf in leaves):
        return lambda tensors: value
    return lambda tensors: pytree().tree_unflatten(
        [tensors[leaf.slot] if isinstance(leaf, InSlot) else leaf for leaf in leaves], structure
    )


def caller(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], wrap: Wrapper
) -> FlatFunction:
    """Returns the flat function that calls `wrap(fn)` with its tensors in place of each InSlot."""
    args, kwargs = without_keywords(fn, args, kwargs)
    fn = wrap(fn)
    # Looked up on each call, so that a batch can run the Function's forward as plain code.
    owner: Any = getattr(fn, "__self__", None) if is_function_apply(fn) else None
    positional, keywords = list(map(_builder, args)), {name: _builder(each) for name, each in kwargs.items()}

    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        named = {name: build(tensors) for name, build in keywords.items()} if keywords else keywords
        result = (owner.apply if owner else fn)(*[build(tensors) for build in positional], **named)
        if outputs := tensors_of(result):
            return outputs
        raise SetupError(f"the op returned no tensor to check, but a value of type {type(result).__name__}")

    return call
