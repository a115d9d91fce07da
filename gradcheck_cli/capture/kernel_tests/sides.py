"""One side of a kernel test: the kernel's run or the plain version's, as a slice of the tape."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.ops.accumulating import ThroughGrad
from gradcheck_cli.ops.flat_op import FlatFunction
from gradcheck_cli.ops.signatures import positional_names
from gradcheck_cli.ops.tensors import copy_of
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.tape.entries import Backward, Call, Kind, Slice, Value, slice_behind
from gradcheck_cli.tape.replay import Replay
from gradcheck_cli.torch_internals import graph


@dataclass(eq=False)
class Side:
    """Some outputs, with all that they were computed from."""

    roots: list[Value]
    end: int  # a position on the tape
    backward: Backward | None = None  # None if the test failed before it came to that

    @property
    def has_raised(self) -> bool:
        """Whether its backward raised an error."""
        return bool(self.backward and not self.backward.has_returned)

    @functools.cached_property
    def path(self) -> Slice:
        """The calls that the gradient flows through."""
        asked = self.backward.wanted if self.backward else []
        return slice_behind(
            self.roots, self.end, {each for each in asked if each.producer}, gradient_only=True
        )

    @functools.cached_property
    def whole(self) -> Slice:
        """Those calls, and the ones that make their constants."""
        return slice_behind(self.roots, self.end, given=set(self.inputs))

    @functools.cached_property
    def made(self) -> set[Value]:
        """Every tensor that its calls give."""
        return {value for call in self.whole.calls for value in call.outputs}

    def calls_of(self, kind: Kind) -> list[Call]:
        return [call for call in self.path.calls if call.kind is kind]

    @property
    def kernels(self) -> list[Call]:
        """Its custom ops, or else its compiled functions."""
        return self.calls_of(Kind.CUSTOM) or self.calls_of(Kind.COMPILED)

    @property
    def kernel_name(self) -> str:
        return "+".join(dict.fromkeys(call.name for call in self.kernels))

    @property
    def kernel_key(self) -> str:
        """Equal for the same kernels on the same device, whatever the sizes, dtypes and numbers.

        A flag, a word or an absent tensor chooses other code, and so makes another kernel.
        """

        def choices(call: Call) -> str:
            given = (*call.args, *call.kwargs.values())
            return ascii(
                [call.key, *(each if isinstance(each, str | bool | None) else ... for each in given)]
            )

        return ascii([self.tensors[0].device, *sorted(set(map(choices, self.kernels)))])

    @functools.cached_property
    def inputs(self) -> list[Value]:
        """The tensors that get a gradient."""
        return [value for value in self.path.sources if value.leaf is not None or value.producer]

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """The inputs' numbers, as new leaves."""
        return [each.detach().requires_grad_() for each in self.numbers_of(self.inputs)]

    def numbers_of(self, values: Sequence[Value]) -> list[Tensor]:
        """Returns what these tensors held in the test, without running a kernel again."""
        behind = slice_behind(values, self.end).calls
        kept = {value: value.saved for call in behind for value in call.outputs if value.saved is not None}
        with torch.no_grad():
            return list(Replay([], values, self.end, kept)())

    @functools.cached_property
    def gradients(self) -> list[Tensor | None]:
        """Those that the test got for the inputs, with None where it did not ask for one."""
        return [self._gradient(*each) for each in zip(self.inputs, self.tensors, strict=True)]

    def _gradient(self, value: Value, like: Tensor) -> Tensor | None:
        if not (backward := self.backward) or not backward.has_returned:
            return None
        if backward.wanted and not any(are_one_tensor(value, other) for other in backward.wanted):
            return None
        found = (
            each.to_dense() for other, each in backward.gradients.items() if are_one_tensor(value, other)
        )
        return next(found, torch.zeros_like(like))

    def differentiable(self, replay: Replay) -> FlatFunction:
        """Returns a replay of the side in a form that `autograd.grad` can differentiate."""
        # A Function that runs modules fills their parameters' `.grad` itself.
        fills_grad = any(call.hidden and call.kind is not Kind.COMPILED for call in self.path.calls)
        return functools.partial(ThroughGrad.apply, replay, ()) if fills_grad else replay

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether torch's own operators make it, once what is compiled runs as it was written."""
        if self.calls_of(Kind.CUSTOM) or not self.calls_of(Kind.COMPILED):
            return not self.calls_of(Kind.CUSTOM)
        replay = Replay(self.inputs, self.roots, self.end, uncompiled=True)
        return not any(
            map(_is_custom, graph_nodes(replay(*(copy_of(each).clone() for each in self.tensors))))
        )

    @functools.cached_property
    def names(self) -> list[str]:
        """Each input's name: a parameter's own, or that of the kernel's argument which it becomes."""
        by_kernel = {
            origin_of(value): name
            for call in reversed(self.kernels)
            for name, value in (*zip(argument_names(call), call.args, strict=False), *call.kwargs.items())
            if isinstance(value, Value)
        }
        names: list[str] = []
        for position, value in enumerate(self.inputs):
            name = value.name or by_kernel.get(value) or f"input {position}"
            names.append(name if name not in names else f"{name} {position}")
        return names

    @property
    def defined_at(self) -> str | None:
        """The line of the kernel's backward."""
        op = self.kernels[-1].op
        code = getattr(inspect.unwrap(op.backward), "__code__", None) if op else None
        return f"{code.co_filename}:{code.co_firstlineno}" if code else None


def _is_custom(node: object) -> bool:
    """Whether this autograd node belongs to a kernel, and not to one of torch's operators."""
    function = graph.function_of(node)
    is_users = function is not None and (not graph.is_torchs_own(function) or graph.operator_of(function))
    return bool(is_users) or graph.is_cpp_node(node)


def are_one_tensor(value: Value, other: Value) -> bool:
    """Whether the test had them as one tensor, which may have been overwritten in between."""
    return value is other or (value.leaf is not None and value.leaf is other.leaf)


def argument_names(call: Call) -> list[str]:
    return positional_names(call.op.declared if call.op else call.uncompiled or call.function, len(call.args))


def origin_of(value: Value) -> Value:
    """Returns the input from which the value was made, as far back as there is only one."""
    while value.producer and len(tracked := differentiable_inputs(value.producer)) == 1:
        value = tracked[0]
    return value


def differentiable_inputs(call: Call) -> list[Value]:
    return list(dict.fromkeys(value for value in call.inputs if value.requires_grad))


def sides_behind(values: Iterable[Value], end: int) -> list[Side]:
    """Returns a side for each of these tensors, which may have been detached or cast to be compared."""
    roots = []
    for value in values:
        while not value.requires_grad and value.producer and len(value.producer.inputs) == 1:
            value = value.producer.inputs[0]
        if value.requires_grad and (value.producer or value.writes):
            roots.append(value)
    return [Side([root], end) for root in dict.fromkeys(roots)]
