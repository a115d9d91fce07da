"""A custom op, and a recorded call of it that can be made again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.capture.live.describing import first_few, shown
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.ops.generators import restore_generators
from gradcheck_cli.ops.holders import Put
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.scan.journal import Site
from gradcheck_cli.scan.live.values import HostCopy, rounding_of
from gradcheck_cli.tape.entries import leaves_in, mapped
from gradcheck_cli.torch_internals.graph import is_plain

_SMALL_BYTES = 2**16  # of a tensor beside the arguments that is kept too, such as a scale or a table


@dataclass(eq=False)
class SampledOp:
    """A custom op, with all that the model has been seen to ask of it."""

    key: str
    name: str
    tracks_lists: bool  # autograd follows the tensors in its list arguments, as it does an operator's
    signatures: set[object] = field(default_factory=set)
    samples: list[Sample] = field(default_factory=list)
    used_outputs: set[int] = field(default_factory=set)  # those that got a cotangent
    strided_cotangents: bool = False
    second_order: bool = False
    reaches_parameters: bool = False  # beside its arguments, so that only a replay can tell how to check it


@dataclass
class SampledPass:
    """One backward through a recorded call."""

    cotangents: dict[int, HostCopy]  # by the position of the output
    settings: TorchSettings
    generators: bytes
    gradients: list[HostCopy | None] = field(default_factory=list)  # as its node gave them
    calls_between: int = 0  # of this op, since the forward
    damage: Overwritten | None = None


@dataclass(frozen=True)
class Overwritten:
    """A saved tensor that changed between a forward and its backward."""

    tensor: str
    writer: SampledCall | None


@dataclass(eq=False)
class SampledCall:
    """What a custom op's node carries."""

    op: SampledOp
    origin: object
    slots: dict[int, int] = field(default_factory=dict)  # each cotangent's output
    number: int = 0  # among the op's calls
    sample: Sample | None = None
    saved: list[tuple[Tensor, int]] = field(default_factory=list)  # with their checksums
    moment: int = 0
    talked: int = 0  # how often the process had talked to other ranks when its backward began
    non_finite: list[str] = field(default_factory=list)  # its arguments' ranges, if its output is not finite


class OpState:
    """What an op reads beside its arguments: globals, class attributes, settings and small tensors."""

    def __init__(self, reach: Reach) -> None:
        self._values: list[tuple[Put, Any]] = reach.settings
        small = (t for t in reach.tensors.values() if is_plain(t) and t.nbytes <= _SMALL_BYTES)
        self._tensors = [(tensor, HostCopy.of(tensor)) for tensor in small if tensor.grad_fn is None]
        self._generators = [(generator, generator.get_state()) for generator in reach.generators]

    def restore(self) -> None:
        for put, value in self._values:
            with suppress(AttributeError, TypeError, IndexError):  # an enum, or a list that has shrunk
                put(value)
        for tensor, kept in self._tensors:
            with suppress(RuntimeError):  # it was resized
                tensor.data.copy_(kept.values)
        for generator, state in self._generators:
            generator.set_state(state)


@dataclass(eq=False)
class Sample:
    """One call of a custom op, with copies of its arguments and results."""

    op: SampledOp
    target: Callable[..., Any]
    names: list[str]  # of the arguments, with the keywords last
    arguments: tuple[
        Any, ...
    ]  # with a HostCopy for each tensor, unless the op also reaches that by another way
    keywords: tuple[str, ...]
    signature: tuple[Any, ...]
    site: Site
    settings: TorchSettings
    generators: bytes
    state: OpState
    outputs: list[HostCopy | None] = field(default_factory=list)
    dirty: frozenset[int] = frozenset()  # arguments that it changes in place, and tells autograd so
    passes: list[SampledPass] = field(default_factory=list)
    notes: tuple[str, ...] = ()  # how it differs from the model's own call

    @property
    def tensors(self) -> list[HostCopy]:
        return list({id(kept): kept for kept in leaves_in(self.arguments, HostCopy)}.values())

    @property
    def checked(self) -> list[Any]:
        """The tensors, kept or not, for which the op owes a gradient."""
        pool = leaves_in(self.arguments, (HostCopy, Tensor)) if self.op.tracks_lists else self.arguments
        owed = (each for each in pool if isinstance(each, HostCopy | Tensor) and each.requires_grad)
        return list({id(each): each for each in owed}.values())

    @property
    def size(self) -> int:
        return sum(math.prod(kept.shape) for kept in (*self.tensors, *filter(None, self.outputs)))

    @property
    def device(self) -> torch.device:
        devices = [each.device for each in leaves_in(self.arguments, (HostCopy, Tensor))]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @property
    def rounding(self) -> Format:
        kept = (*self.tensors, *filter(None, self.outputs))
        return rounding_of([*(each.values.dtype for each in kept), *self.settings.autocast.values()])

    def describe(self) -> str:
        values = mapped(self.arguments, HostCopy, lambda kept: kept.values.expand(kept.shape))
        return first_few([f"{name}: {shown(value)}" for name, value in zip(self.names, values, strict=True)])

    def changed(self, change: Callable[[HostCopy], HostCopy], *notes: str) -> Sample:
        """Returns the call with each tensor changed. What the model's own call gave no longer applies."""
        twins = {id(kept): change(kept) for kept in self.tensors}
        arguments = mapped(self.arguments, HostCopy, lambda kept: twins[id(kept)])
        return replace(self, arguments=arguments, outputs=[], passes=[], notes=(*self.notes, *notes))

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        self.state.restore()
        restore_generators(self.generators)
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
            stack.enter_context(self.settings.around_call())
            yield
