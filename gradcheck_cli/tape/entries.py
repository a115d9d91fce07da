"""What a tape holds: values, the calls that made them, and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.reach import HoldsUsersCode
from gradcheck_cli.torch_internals.custom_ops import CustomOp

DETACHING = ("detach", "data")


class Kind(Enum):
    PLAIN = auto()  # one of torch's own operators
    CUSTOM = auto()  # an autograd.Function, a custom op or a C++ extension
    COMPILED = auto()  # by torch.compile or TorchScript
    WRAPPER = auto()  # a Function of torch's own, such as a checkpoint


class Value(HoldsUsersCode):
    """One tensor of the program. A source came from outside the tape, and has no producer."""

    def __init__(self, like: Tensor, producer: Call | None = None, view_of: Value | None = None) -> None:
        self.shape = None if like.is_nested else like.shape
        self.strides = like.stride() if self.shape and like.layout == torch.strided else None
        self.device, self.dtype, self.requires_grad = like.device, like.dtype, like.requires_grad
        self.producer = producer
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


@dataclass(eq=False)
class Call(HoldsUsersCode):
    """One entry of a tape. Whoever sees the call says what is called, and the tape fills in the rest."""

    function: Callable[..., Any]
    name: str
    kind: Kind
    op: CustomOp | None = None
    uncompiled: Callable[..., Any] | None = None  # its Python code. TorchScript has none to offer.
    position: int = 0
    args: Any = ()  # with a Value for each tensor
    kwargs: Any = None
    inputs: list[Value] = field(default_factory=list)
    hidden: list[Value] = field(default_factory=list)  # leaves that it reached through a module or a closure
    outputs: list[Value] = field(default_factory=list)  # one for each tensor in its result
    written: list[Value] = field(default_factory=list)  # the inputs that it changed in place
    has_grad: bool = True  # whether gradients were on
    autocast: dict[str, torch.dtype] = field(default_factory=dict)
    generators: list[Tensor] | None = None  # their states before it, if it drew random numbers
    python_generator: tuple[Any, ...] | None = None  # likewise, if it drew its seed from `random`
    origin: Any = None  # where the program made it
    state: Any = None  # what it reads beside its arguments

    @property
    def operands(self) -> list[Value]:
        return [*self.inputs, *self.hidden]

    @property
    def key(self) -> str:
        """The same for all calls of one op, in every process."""
        return self.op.key if self.op else self.name

    @property
    def carries_gradient(self) -> bool:
        return self.has_grad and self.name not in DETACHING


@dataclass(eq=False)
class Backward:
    """One call of `backward` or `autograd.grad`."""

    position: int  # the calls before this one lead up to it
    roots: list[Value]
    cotangents: list[Tensor]
    wanted: list[Value]  # if it named its inputs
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
        makers = [value.producer] if value.producer and value not in stop_at else []
        if not makers:
            sources[value] = None
        writes = [] if value.owner in given else value.owner.writes
        taken = writes_taken.get(value.owner, 0)
        while taken < len(writes) and writes[taken].position < before:
            makers.append(writes[taken])
            taken = writes_taken[value.owner] = taken + 1
        for call in makers:
            if call not in calls and (not gradient_only or call.carries_gradient):
                calls.add(call)
                pending += [(each, call.position) for each in reversed(call.operands)]
    return Slice(sorted(calls, key=lambda call: call.position), list(sources))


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
