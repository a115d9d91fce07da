"""Sees an op on sparse tensors as one on dense tensors, so that every check applies to it.

A sparse input's stand-in is its dense form, of which the op gets the stored elements alone. So the op is a
function of those, and a finding names an element by the sparse tensor's own coordinates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.patterns import Pattern, is_sparse, parts_of
from gradcheck_cli.ops.tensors import largest_gap

MOST_CHECKED_WHOLE = 2**20  # elements; a larger input's stand-in is its stored values
MOST_CONSTANT_WHOLE = 2**12  # stock gradcheck fills in a constant too, which slows each of its calls
MOST_MADE_DENSE = 2**26  # a larger output stays sparse, and no probe takes it

Call = Callable[..., tuple[Tensor, ...]]


def as_dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if is_sparse(tensor) and tensor.numel() <= MOST_MADE_DENSE else tensor


def passing_on_writes(pattern: Pattern, sparse: Tensor, dense: Tensor) -> Callable[[], None]:
    """Returns an action that repeats in `dense` any write into `sparse`, so that the probes see it."""
    values = parts_of(sparse)[-1]
    before = values.clone()

    def pass_on() -> None:
        if not torch.equal(before, values) and largest_gap(before, values) and 0 not in dense.stride():
            dense.data.put_(pattern.positions, before.copy_(values))

    return pass_on


class ToSparse(torch.autograd.Function):
    """Gives a dense tensor's elements in a pattern. torch's own conversions each lack some layout."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, pattern: Pattern, afterwards: list[Callable[[], None]]) -> Tensor:
        sparse = pattern.holding(pattern.values_in(dense))
        ctx.set_materialize_grads(False)
        ctx.pattern, ctx.pass_on = pattern, passing_on_writes(pattern, sparse, dense.detach())
        afterwards.append(ctx.pass_on)
        return sparse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        ctx.pass_on()
        if gradient is None:
            return None, None, None
        stored = ctx.pattern.counts > 0
        dense = ToDense.apply(gradient, stored, []) if is_sparse(gradient) else gradient.where(stored, 0)
        return dense, None, None


class ToDense(torch.autograd.Function):
    """Gives the dense form within a mask. As from to_dense, the cotangent gets the tensor's own indices."""

    @staticmethod
    def forward(ctx: Any, sparse: Tensor, mask: Tensor, afterwards: list[Callable[[], None]]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.pattern, ctx.mask, ctx.afterwards = stored_once(sparse), mask, afterwards
        return sparse.to_dense().masked_fill(~mask, 0)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None, None]:
        if cotangent is None:
            return None, None, None
        if not ctx.mask.take(ctx.pattern.positions).all():
            cotangent = cotangent.where(ctx.mask, 0)
        return ToSparse.apply(cotangent, ctx.pattern, ctx.afterwards), None, None


class DenseGradient(torch.autograd.Function):
    """Makes a dense tensor's gradient dense too, as stock gradcheck demands."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.to_dense()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.view_as(tangent)


def with_dense_gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [DenseGradient.apply(t) if t.requires_grad and not is_sparse(t) else t for t in tensors]


def stored_once(sparse: Tensor) -> Pattern:
    """Returns the tensor's pattern, with duplicate indices merged."""
    return Pattern(sparse.detach().coalesce() if sparse.is_sparse else sparse)


def run_all(actions: list[Callable[[], None]]) -> None:
    while actions:
        actions.pop()()


class StandIns:
    """Dense tensors in place of one call's sparse inputs and outputs."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.patterns = {at: Pattern(tensor) for at, tensor in enumerate(tensors) if is_sparse(tensor)}
        self.whole: set[int] = set()  # the inputs whose stand-in is their dense form
        self.tensors = list(tensors)
        self.has_sparse_output = False  # known once the op has been called
        for at, pattern in self.patterns.items():
            checked = tensors[at].requires_grad
            if tensors[at].numel() <= (MOST_CHECKED_WHOLE if checked else MOST_CONSTANT_WHOLE):
                self.whole.add(at)
            stand_in = pattern.sparse.to_dense() if at in self.whole else pattern.values
            self.tensors[at] = stand_in.detach().clone().requires_grad_(checked)

    def name(self, at: int, name: str) -> str:
        return f"{name}.values()" if at in self.patterns and at not in self.whole else name

    def as_given(self, tensors: Sequence[Tensor], *, checked: bool = True) -> list[Tensor]:
        """Returns the tensors with sparse leaves for dense forms. Without `checked`, for constants only."""
        given = list(tensors)
        for at in self.whole:
            if checked or not given[at].requires_grad:
                values = self.patterns[at].values_in(given[at].detach())
                given[at] = self.patterns[at].holding(values).requires_grad_(given[at].requires_grad)
        return given

    def around(self, call: Call) -> Call:
        """Returns the op as a function of stand-ins, or of the sparse tensors themselves."""
        stored: dict[object, Tensor] = {}

        def dense_output(at: int, output: Tensor) -> Tensor:
            self.has_sparse_output = True
            if output.numel() > MOST_MADE_DENSE:
                return output
            # Only what the first call stored has a gradient, though a step may make the op store more.
            if (at, output.shape) not in stored:
                stored[at, output.shape] = stored_once(output).counts > 0
            afterwards: list[Callable[[], None]] = []
            if output.grad_fn:
                output.grad_fn.register_hook(lambda *_: run_all(afterwards))
            return ToDense.apply(output, stored[at, output.shape], afterwards)  # type: ignore[no-any-return]

        def dense_call(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = self._call_on_sparse(call, tensors) if self.patterns else call(*tensors)
            if not any(map(is_sparse, outputs)):
                return outputs
            return tuple(dense_output(at, out) if is_sparse(out) else out for at, out in enumerate(outputs))

        return dense_call

    def _call_on_sparse(self, call: Call, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Calls the op with each stand-in turned back into a sparse tensor."""
        given, afterwards = list(tensors), list[Callable[[], None]]()
        for at, pattern in self.patterns.items():
            if at not in self.whole:
                given[at] = pattern.holding(given[at].contiguous())
            elif not is_sparse(given[at]):
                given[at] = ToSparse.apply(given[at], pattern, afterwards)
        outputs = call(*given)
        run_all(afterwards)
        return outputs
