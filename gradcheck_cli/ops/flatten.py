"""Turns any call into a function from tensors to tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp, SetupError, Slot, Wrapper
from gradcheck_cli.ops.holders import Holders, module_of, module_tensors, tensors_within
from gradcheck_cli.ops.outputs import tensors_by_path
from gradcheck_cli.ops.signatures import is_function_apply, positional_names, without_keywords
from gradcheck_cli.torch_internals import pytree

UNLIKE_PARAMETERS = "The reference was not used: its parameters must have the same names as the module's."


class Inputs:
    """A call's distinct tensors, each in the first slot that holds it."""

    def __init__(self, found: Iterable[tuple[Slot, Tensor]]) -> None:
        first: dict[int, tuple[Slot, Tensor]] = {}
        for slot, tensor in found:
            first.setdefault(id(tensor), (slot, tensor))
        self.slots = tuple(slot for slot, _ in first.values())
        self.tensors = tuple(tensor for _, tensor in first.values())
        self.positions = {key: at for at, key in enumerate(first)}  # by each tensor's id

    def lent(self, own: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[int, int]:
        """Returns, by id, the position of the input that has the same name as each of another module's."""
        return {id(tensor): self.positions[id(own[name])] for name, tensor in theirs.items() if name in own}


def flatten_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    names: Sequence[str] | None = None,
    reference: Callable[..., Any] | None = None,
    find_holders: type[Holders] = Holders,
) -> FlatOp:
    """Flattens `fn(*args, **kwargs)`, with a slot for each distinct tensor, a module's own included.

    If `fn` is a module, it keeps the last call's tensors, which a backward that runs it again has to find
    there. So pass one that nobody else uses. With `Reach` for `find_holders`, the arguments are also replaced
    wherever else the op finds them, as a Function does that takes parameters but reads them from a module.
    """
    labels = [*(names or ()), *positional_names(fn, len(args))[len(names or ()) :]]
    given = [(Slot(labels[at], at), value) for at, value in enumerate(args)]
    given += [(Slot(name, None), value) for name, value in kwargs.items()]
    passed, own = [found for each in given for found in _tensors_in_argument(*each)], module_tensors(fn)
    inputs = Inputs([*passed, *((Slot(name, None), tensor) for name, tensor in own.items())])
    if not any(tensor.requires_grad for tensor in inputs.tensors):
        raise SetupError(
            "no input requires grad, so there is nothing to check; set requires_grad=True on one"
        )
    positions = Inputs(passed).positions
    positional = [with_slots(value, positions) for value in args]
    keywords = {name: with_slots(value, positions) for name, value in kwargs.items()}
    holders = find_holders(positional, keywords, fn, reference)

    def flattened(function: Callable[..., Any]) -> Callable[[Wrapper], FlatFunction]:
        module, lent = Holders(module_of(function)), inputs.lent(own, module_tensors(function))

        def through(wrap: Wrapper) -> FlatFunction:
            call = holders.around(caller(function, positional, keywords, wrap), positions, restore=True)
            return module.around(call, lent, restore=False)

        return through

    leaves = tuple(each if each.is_leaf else each.detach().requires_grad_() for each in inputs.tensors)
    through = flattened(fn)
    flat = FlatOp(through(lambda op: op), leaves, inputs.slots, through=through)
    if reference is None:
        return flat
    if _trained(own) != _trained(module_tensors(reference)):
        return replace(flat, notes=(UNLIKE_PARAMETERS,))
    return flat.with_reference(flattened(reference))


def _tensors_in_argument(slot: Slot, value: Any) -> Iterator[tuple[Slot, Tensor]]:
    for path, leaf in pytree().tree_flatten_with_path(value)[0]:
        if not isinstance(leaf, tuple):  # one that pytree does not know cannot be built anew
            for name, tensor in tensors_within(leaf, slot.name + pytree().keystr(path)):
                yield Slot(name, slot.argument), tensor


def _trained(tensors: Mapping[str, Tensor]) -> set[str]:
    return {name for name, tensor in tensors.items() if tensor.requires_grad}


def tensors_of(result: Any) -> tuple[Tensor, ...]:
    """Returns every tensor in a result, in order."""
    if isinstance(result, Tensor):
        return (result,)
    return tuple(tensor for _, tensor in tensors_by_path(result))


@dataclass(frozen=True)
class InSlot:
    """Stands in a call's arguments for the flat function's tensor at this position."""

    slot: int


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
