"""What a tape holds: values, the calls that made them, and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor


class Kind(Enum):
    PLAIN = auto()  # one of torch's own operators
    CUSTOM = auto()  # an autograd.Function, a custom op or a C++ extension
    COMPILED = auto()  # by torch.compile or TorchScript
    WRAPPER = auto()  # a Function of torch's own, such as a checkpoint


class Value:
    """One tensor of the program. A source came from outside the tape, and has no producer."""

    __slots__ = (
        "base",
        "device",
        "dtype",
        "frozen_from",
        "leaf",
        "name",
        "producer",
        "reads",
        "requires_grad",
        "saved",
        "shape",
        "strides",
        "writes",
    )

    def __init__(self, tensor: Tensor, producer: Call | None = None, view_of: Value | None = None) -> None:
        self.shape = None if tensor.is_nested else tensor.shape
        self.strides = tensor.stride() if self.shape and tensor.layout == torch.strided else None
        self.device = tensor.device
        self.dtype, self.requires_grad, self.producer = tensor.dtype, tensor.requires_grad, producer
        self.base: Value | None = view_of.owner if view_of else None
        self.saved: Tensor | None = None  # a copy, of a source or of a result that is not plain
        self.leaf: Tensor | None = None  # the program's own tensor, for a source that requires grad
        self.name: str | None = None  # a parameter's, in its module
        self.frozen_from: Value | None = None  # for a source that is a detached result of other calls
        self.writes: list[Call] = []  # into its memory, through any view
        self.reads = 0

    @property
    def owner(self) -> Value:
        """The value whose memory this one uses."""
        return self.base or self


@dataclass(eq=False, slots=True)
class Call:
    position: int
    function: Callable[..., Any]
    name: str
    kind: Kind
    args: Any  # with a Value for each tensor
    kwargs: Any
    inputs: list[Value]
    has_grad: bool  # whether gradients were on
    autocast: dict[str, torch.dtype]
    outputs: list[Value] = field(default_factory=list)  # one for each tensor in its result
    generators: list[Tensor] | None = None  # their states before it, if it drew random numbers
    python_generator: tuple[Any, ...] | None = None  # likewise, if it drew its seed from `random`
    hidden: list[Value] = field(default_factory=list)  # leaves that it reached through a module or a closure
    uncompiled: Callable[..., Any] | None = None
    origin: Any = None  # where the program made it
    state: Any = None  # what it reads beside its arguments


@dataclass(eq=False)
class Backward:
    """One call of `backward` or `autograd.grad`."""

    position: int  # the calls before this one lead up to it
    roots: list[Value]
    results: list[Tensor]  # the roots' numbers
    cotangents: list[Tensor]
    wanted: list[Value] | None  # if it named its inputs
    location: str
    gradients: dict[Value, Tensor] = field(default_factory=dict)
    has_returned: bool = False


@dataclass(frozen=True)
class Slice:
    calls: list[Call]  # in order
    sources: list[Value]


def slice_behind(
    outputs: Iterable[Value],
    end: int,
    stop_at: Collection[Value] = (),
    *,
    given: Collection[Value] = (),
    gradient_only: bool = False,
) -> Slice:
    """Returns what the outputs depend on, as they stood before the call at position `end`.

    It goes no further back than `stop_at`, but takes in later writes to those. What is `given` has had them.
    """
    calls: set[Call] = set()
    sources: dict[Value, None] = {}
    writes_taken: dict[Value, int] = {}
    pending = [(value, end) for value in outputs]
    while pending:
        value, before = pending.pop()
        if gradient_only and not (value.requires_grad or value.owner.requires_grad):
            continue
        if value in given:
            sources[value] = None
            continue
        if value.producer is None or value in stop_at:
            sources[value] = None
        makers = [] if value.producer is None or value in stop_at else [value.producer]
        writes = [] if value.owner in given else value.owner.writes
        taken = writes_taken.get(value.owner, 0)
        while taken < len(writes) and writes[taken].position < before:
            makers.append(writes[taken])
            taken = writes_taken[value.owner] = taken + 1
        for call in makers:
            if call not in calls and (not gradient_only or carries_gradient(call)):
                calls.add(call)
                pending += [(each, call.position) for each in reversed([*call.inputs, *call.hidden])]
    return Slice(sorted(calls, key=lambda call: call.position), list(sources))


def carries_gradient(call: Call) -> bool:
    return call.has_grad and call.name not in ("detach", "data")


def leaves_in(tree: Any, kind: type | tuple[type, ...]) -> Iterator[Any]:
    """Yields what is of this type in nested tuples, lists, dicts and dataclasses."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for part in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(part, kind):
                yield part
            elif isinstance(part, tuple | list | dict):
                yield from leaves_in(part, kind)
    elif hasattr(type(tree), "__dataclass_fields__"):
        yield from leaves_in([getattr(tree, name, None) for name in tree.__dataclass_fields__], kind)


def tensors_in(tree: Any) -> list[Tensor]:
    return list(leaves_in(tree, Tensor))


def mapped(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """Returns the tree with that type converted. Any other object stays itself."""
    if isinstance(tree, kind):
        return convert(tree)
    if type(tree) in (tuple, list):
        return type(tree)([mapped(part, kind, convert) for part in tree])
    if type(tree) is dict:
        return {key: mapped(part, kind, convert) for key, part in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(mapped(part, kind, convert) for part in tree)
    return tree
