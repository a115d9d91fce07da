"""Gives an op that works in place fresh copies, so that it can be checked like any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatFunction
from gradcheck_cli.ops.patterns import is_sparse
from gradcheck_cli.ops.tensors import is_inexact


class _Copy(torch.autograd.Function):
    """A clone that keeps every stride, on which a kernel's fault may depend."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_nested:
            return tensor.clone()
        # By an operator, so that the memory probe can guard the copy.
        source = tensor.detach().resolve_conj().resolve_neg()
        whole = source.as_strided([source.untyped_storage().nbytes() // source.element_size()], [1], 0)
        return whole.clone().as_strided(source.shape, source.stride(), source.storage_offset()).detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent


def writable_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns copies that are no leaves, so that an op may mark them as dirty."""
    return [_Copy.apply(tensor) for tensor in tensors]


def _run_on_copies(call: FlatFunction, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
    with torch.enable_grad():
        # A view apart, so that each slot gets its own gradient even if two hold one tensor.
        inputs = [(t.clone() if is_sparse(t) else t.view_as(t)) if t.requires_grad else t for t in tensors]
        return inputs, call(*writable_copies(inputs))


class _Shield(torch.autograd.Function):
    """Runs a flat function on copies, with a new forward for each backward after the first."""

    @staticmethod
    def forward(ctx: Any, call: FlatFunction, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.unused_graph = call, _run_on_copies(call, tensors)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        outputs = ctx.unused_graph[1]
        results = tuple(output.detach() for output in outputs)
        ctx.mark_non_differentiable(
            *(r for r, output in zip(results, outputs, strict=True) if not output.requires_grad)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, outputs = ctx.unused_graph or _run_on_copies(ctx.call, ctx.saved_tensors)
        ctx.unused_graph = None
        pairs = [(output, u) for output, u in zip(outputs, cotangents, strict=True) if output.requires_grad]
        sent = [(output, u) for output, u in pairs if u is not None and is_inexact(u)]
        values = [output.detach().clone() for output in outputs]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        gradients: Sequence[Tensor | None] = (
            torch.autograd.grad(
                [output for output, _ in sent],
                wanted,
                writable_copies([u for _, u in sent]),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            if sent
            else ()
        )
        # The backward may use an output as its scratch space, and the caller still holds that.
        gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
        for output, value in zip(outputs, values, strict=True):
            if output.layout == torch.strided and 0 not in output.stride():
                output.data.copy_(value)
        found = iter(gradients)
        return None, *(next(found, None) if tensor.requires_grad else None for tensor in inputs)


def shielded(call: FlatFunction) -> FlatFunction:
    """Returns the op with copies of its inputs and cotangents, and a forward of its own for each backward."""
    return lambda *tensors: tuple(_Shield.apply(call, *tensors))
