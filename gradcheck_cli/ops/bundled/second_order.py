"""Two ways to differentiate a backward pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcheck_cli.ops.bundled.op import Gradients, KernelOp


class BilinearOp(KernelOp):
    """An op that is linear in each of two inputs, plus any bias. Its own kernels give the second order."""

    def double_backward(
        self, grad_out: Tensor, inputs: Sequence[Tensor], tangents: Gradients, needs: Sequence[bool]
    ) -> Gradients:
        first, second, *biases = inputs
        along = [
            torch.zeros_like(tensor) if tangent is None else tangent.contiguous()
            for tensor, tangent in zip(inputs, tangents, strict=True)
        ]
        by_grad_out = self.forward(along[0], second, *along[2:])
        by_grad_out += self.forward(first, along[1], *map(torch.zeros_like, biases))
        # Each factor's gradient is linear in the other factor, and no gradient depends on a bias.
        return by_grad_out, *self.backward(grad_out, along, [*needs[:2], *(False for _ in biases)])


class DeformableOp(KernelOp):
    """Takes its second order from the plain-torch reference."""

    def double_backward(
        self, grad_out: Tensor, inputs: Sequence[Tensor], tangents: Gradients, needs: Sequence[bool]
    ) -> Gradients:
        cotangent = grad_out.detach().requires_grad_()
        leaves = [tensor.detach().requires_grad_(need) for tensor, need in zip(inputs, needs, strict=True)]
        moved = [leaf for leaf, tangent in zip(leaves, tangents, strict=True) if tangent is not None]
        with torch.enable_grad():
            gradients = torch.autograd.grad(self.reference(*leaves), moved, cotangent, create_graph=True)
        by_grad_out, *by_inputs = torch.autograd.grad(
            gradients,
            [cotangent, *(leaf for leaf in leaves if leaf.requires_grad)],
            [tangent for tangent in tangents if tangent is not None],
            allow_unused=True,
        )
        found = iter(by_inputs)
        return by_grad_out, *(next(found) if need else None for need in needs)


def pixel_weights(positions: Tensor, size: int) -> Tensor:
    """Linear interpolation as a weight for each of `size` pixels, on a new last axis."""
    pixels = torch.arange(size, dtype=positions.dtype, device=positions.device)
    # Taken from the floor, so that the slope at a whole position is the kernels' right-hand one.
    low = positions.detach().floor().unsqueeze(-1)
    fraction = positions.unsqueeze(-1) - low
    return (pixels == low) * (1 - fraction) + (pixels == low + 1) * fraction
