"""A custom op, and a recorded call of it that can be made again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.capture.live.describing import first_few, shown
from gradcheck_cli.capture.live.torch_settings import TorchSettings
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.ops.holders import Put
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.scan.journal import SeenOp, Site
from gradcheck_cli.scan.live.values import Checksummed, HostCopy, rounding_of
from gradcheck_cli.tape.entries import leaves_in, mapped
from gradcheck_cli.torch_internals import graph
from gradcheck_cli.torch_internals.custom_ops import CustomOp

CALL = "gradcheck_doctor"  # the key of a SampledCall in its node's metadata
_SMALL_BYTES = 2**16  # of a tensor beside the arguments that is kept too, such as a scale or a table


@dataclass(eq=False)
class SampledOp:
    """A custom op, with all that the model has been seen to ask of it."""

    key: str
    seen: SeenOp  # its entry in the journal
    signatures: set[object] = field(default_factory=set)
    samples: list[Sample] = field(default_factory=list)
    used_outputs: set[int] = field(default_factory=set)  # those that got a cotangent
    strided_cotangents: bool = False
    second_order: bool = False
    reaches_parameters: bool = False  # beside its arguments, so that only a replay can tell how to check it


@dataclass(eq=False)
class SampledCall:
    """What a custom op's node carries."""

    op: SampledOp
    origin: object
    number: int  # among the op's calls
    sample: Sample | None = None
    slots: dict[int, int] = field(default_factory=dict)  # each cotangent's output
    saved: list[Checksummed] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)  # its arguments' ranges, if its output is not finite
    talked: int = 0  # how often the process had talked to other ranks when its backward began
    running: SampledPass | None = None


def call_of(node: Any) -> SampledCall | None:
    return None if graph.is_built_in(node) else node.metadata.get(CALL)


@dataclass
class SampledPass:
    """One backward through a recorded call."""

    cotangents: dict[int, HostCopy]  # by the position of the output
    calls_between: int  # of this op, since the forward
    settings: TorchSettings = field(default_factory=TorchSettings.now)
    generators: bytes = field(default_factory=save_generators)
    gradients: list[Tensor | None] = field(default_factory=list)  # as its node gave them
    overwritten: str | None = None  # describes a saved tensor that changed since the forward
    writer: SampledCall | None = None  # of that tensor, if a custom op


class OpState:
    """What an op reads beside its arguments: globals, class attributes, settings and small tensors."""

    def __init__(self, reach: Reach) -> None:
        self._values: list[tuple[Put, Any]] = reach.settings
        small = (t for t in reach.tensors.values() if graph.is_plain(t) and t.nbytes <= _SMALL_BYTES)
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
    """One call of a custom op. Each tensor is a HostCopy, unless the op also reaches it by another way."""

    op: SampledOp
    target: CustomOp
    names: list[str]  # of the arguments, with the keywords last
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]
    signature: object
    site: Site
    state: OpState
    settings: TorchSettings = field(default_factory=TorchSettings.now)
    generators: bytes = field(default_factory=save_generators)
    outputs: list[Tensor | None] = field(default_factory=list)
    dirty: frozenset[int] = frozenset()  # arguments that it changes in place, and tells autograd so
    passes: list[SampledPass] = field(default_factory=list)
    notes: tuple[str, ...] = ()  # how it differs from the model's own call

    @property
    def tensors(self) -> list[HostCopy]:
        return list(dict.fromkeys(leaves_in(self.arguments, HostCopy)))

    @property
    def values(self) -> list[Tensor]:
        """Those of its kept arguments and of its outputs."""
        return [*(kept.values for kept in self.tensors), *leaves_in(self.outputs, Tensor)]

    @property
    def checked(self) -> list[Any]:
        """The tensors, kept or not, for which the op owes a gradient. A Function owes none inside a list."""
        pool = self.arguments if self.target.function else leaves_in(self.arguments, (HostCopy, Tensor))
        owed = (each for each in pool if isinstance(each, HostCopy | Tensor) and each.requires_grad)
        return list({id(each): each for each in owed}.values())

    @property
    def size(self) -> int:
        return sum(math.prod(each.shape) for each in (*self.tensors, *leaves_in(self.outputs, Tensor)))

    @property
    def device(self) -> torch.device:
        devices = [each.device for each in leaves_in(self.arguments, (HostCopy, Tensor))]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @property
    def rounding(self) -> Format:
        return rounding_of([*(each.dtype for each in self.values), *self.settings.autocast.values()])

    def describe(self) -> str:
        values = mapped(self.arguments, HostCopy, lambda kept: kept.values.expand(kept.shape))
        return first_few([f"{name}: {shown(value)}" for name, value in zip(self.names, values, strict=True)])

    def changed(self, change: Callable[[HostCopy], HostCopy]) -> Sample:
        """Returns the call with each tensor changed. What the model's own call gave no longer applies."""
        twins = {kept: change(kept) for kept in self.tensors}
        return replace(self, arguments=mapped(self.arguments, HostCopy, twins.get), outputs=[], passes=[])

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Sets the op's state, the generators, the GPU and the autocast as they were at the call."""
        self.state.restore()
        restore_generators(self.generators)
        gpu = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with gpu, self.settings.around_call():
            yield
