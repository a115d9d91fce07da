"""Turns any call into a function from tensors to tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp, SetupError, Slot, Wrapper
from gradcheck_cli.ops.holders import Held, held_tensors, module_of, with_stand_ins
from gradcheck_cli.ops.outputs import tensors_by_path
from gradcheck_cli.ops.signatures import positional_names, without_keywords
from gradcheck_cli.torch_internals import pytree

Tensors = Sequence[Tensor]

UNLIKE_PARAMETERS = "The reference was not used: its parameters must have the same names as the module's."


def flatten_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    names: Sequence[str] | None = None,
    reference: Callable[..., Any] | None = None,
    restore_module: bool = True,
) -> FlatOp:
    """Flattens `fn(*args, **kwargs)`, with a slot for each distinct tensor, a module's own included.

    If `fn` is a module that nobody else uses, turn `restore_module` off. It then keeps the last call's
    tensors, which a backward that runs it again (checkpointing) has to find there.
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
        call = _caller(function, positional, keywords, len(slots.tensors), wrap)
        return with_stand_ins(with_stand_ins(call, slots.held, restore=True), places, restore=restore_module)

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
class _Filled:
    """An argument that is built anew for each call, from that call's tensors."""

    build: Callable[[Tensors], Any]
    slot: int | None = None  # set where the argument is that tensor and nothing more


@dataclass
class _Slots:
    tensors: list[Tensor] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    held: list[tuple[Held, int]] = field(default_factory=list)  # by objects among the arguments
    # Keeps each tensor, and so its id, alive.
    seen: dict[int, tuple[int, Tensor]] = field(default_factory=dict)

    def add(self, tensor: Tensor, name: str, argument: int | None) -> int:
        if id(tensor) not in self.seen:
            self.seen[id(tensor)] = len(self.tensors), tensor
            self.tensors.append(tensor if tensor.is_leaf else tensor.detach().requires_grad_())
            self.slots.append(Slot(name, argument))
        return self.seen[id(tensor)][0]

    def add_argument(self, value: Any, name: str, argument: int | None) -> Any:
        """Gives the value's tensors slots. Returns a _Filled if it must be rebuilt, or else the value."""
        if isinstance(value, Tensor):
            slot = self.add(value, name, argument)
            return _Filled(lambda tensors: tensors[slot], slot)
        paths_and_leaves, structure = pytree().tree_flatten_with_path(value)
        leaves = [leaf for _, leaf in paths_and_leaves]
        places = []
        for index, (path, leaf) in enumerate(paths_and_leaves):
            label = name + pytree().keystr(path)
            if isinstance(leaf, Tensor):
                places.append((index, self.add(leaf, label, argument)))
            for held in held_tensors(leaf):
                self.held.append((held, self.add(held.tensor, f"{label}.{held.name}", argument)))

        def build(tensors: Tensors) -> Any:
            filled = leaves.copy()
            for index, slot in places:
                filled[index] = tensors[slot]
            return pytree().tree_unflatten(filled, structure)

        return _Filled(build) if places else value


def _caller(
    fn: Callable[..., Any],
    positional: Sequence[Any],
    keywords: Mapping[str, Any],
    slot_count: int,
    wrap: Wrapper,
) -> FlatFunction:
    positional, keywords = without_keywords(fn, positional, keywords)
    fn = wrap(fn)
    filled = [(index, value) for index, value in enumerate(positional) if isinstance(value, _Filled)]
    filled_keywords = [(name, value) for name, value in keywords.items() if isinstance(value, _Filled)]
    # The usual call is the tensors in order and then constants. A check makes it some 10^5 times.
    tensors_lead = [(index, value.slot) for index, value in filled] == [(i, i) for i in range(slot_count)]
    constants = tuple(positional[slot_count:])

    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        if tensors_lead and not filled_keywords:
            result = fn(*tensors, *constants, **keywords)
        else:
            args, kwargs = list(positional), dict(keywords)
            for index, argument in filled:
                args[index] = argument.build(tensors)
            for name, argument in filled_keywords:
                kwargs[name] = argument.build(tensors)
            result = fn(*args, **kwargs)
        if outputs := tensors_of(result):
            return outputs
        raise SetupError(f"the op returned no tensor to check, but a value of type {type(result).__name__}")

    return call
