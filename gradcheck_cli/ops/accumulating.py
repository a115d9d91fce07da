"""Takes an op's gradients as a training step does: by backward(), from each tensor's `.grad`.

Reversible layers and reentrant checkpoints fill `.grad` themselves, or refuse `autograd.grad`. Wrapped like
this they can be checked like any other op.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp
from gradcheck_cli.torch_internals.autograd import allowing_reentrant_checkpoints


class ThroughGrad(torch.autograd.Function):
    """Runs a flat function on new leaves, and gives their `.grad` as its gradients."""

    @staticmethod
    def forward(ctx: Any, call: FlatFunction, live: Collection[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.leaves = [
            t.detach().requires_grad_(t.requires_grad or at in live) for at, t in enumerate(tensors)
        ]
        with torch.enable_grad():
            ctx.outputs = call(*ctx.leaves)
        ctx.set_materialize_grads(False)
        results = tuple(output.detach() for output in ctx.outputs)
        pairs = zip(results, ctx.outputs, strict=True)
        ctx.mark_non_differentiable(*(result for result, output in pairs if not output.requires_grad))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.outputs, cotangents, strict=True)
        sent = [(output, u) for output, u in pairs if output.requires_grad and u is not None]
        for leaf in ctx.leaves:
            leaf.grad = None
        if sent:
            with allowing_reentrant_checkpoints():
                torch.autograd.backward([y for y, _ in sent], [u for _, u in sent], retain_graph=True)
        return None, None, *(leaf.grad for leaf in ctx.leaves)


def through_grad(flat: FlatOp, live: Collection[int]) -> FlatOp:
    """Returns the op with its gradients read from `.grad`.

    The tensors at the positions in `live` require grad even when a probe freezes them. Such a backward runs
    only if an argument does, which its users know and see to.
    """

    def wrapped(call: FlatFunction) -> FlatFunction:
        return lambda *tensors: tuple(ThroughGrad.apply(call, live, *tensors))

    through = flat.through
    return replace(flat, call=wrapped(flat.call), through=through and (lambda wrap: wrapped(through(wrap))))
