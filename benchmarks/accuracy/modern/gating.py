"""Gated activations."""

import torch
from fusion import backward_of, draw, leaves

ALPHA = 1.702
LIMIT = 7.0


def gate_and_up(dtype, device):
    """Rows from nearly linear to saturated, then padding."""
    scales = torch.tensor([1e-3, 1, 3, 12, 0])[:, None]
    return leaves(dtype, device, draw(5, 8) * scales, draw(5, 8) * scales)


def clamped_swiglu_plain(gate, up):
    gate = gate.clamp(max=LIMIT)
    return gate * (ALPHA * gate).sigmoid() * (up.clamp(-LIMIT, LIMIT) + 1)


@backward_of(clamped_swiglu_plain)
def clamped_swiglu(g, gate, up):
    """Right: nothing flows through a clamped entry."""
    held = gate.clamp(max=LIMIT)
    opening = (ALPHA * held).sigmoid()
    slope = opening * (1 + ALPHA * held * (-ALPHA * held).sigmoid())
    to_gate = g * (up.clamp(-LIMIT, LIMIT) + 1) * slope * (gate <= LIMIT)
    return to_gate, g * held * opening * (up.abs() <= LIMIT)


class QuickGeglu(torch.autograd.Function):
    """The gate's slope has 1.6 for one of its two factors of 1.702, taken from another approximation."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return gate * (ALPHA * gate).sigmoid() * up

    @staticmethod
    def backward(ctx, g):
        gate, up = ctx.saved_tensors
        opening = (ALPHA * gate).sigmoid()
        return g * up * opening * (1 + 1.6 * gate * (-ALPHA * gate).sigmoid()), g * gate * opening


@torch.compile(backend="aot_eager")
def quick_geglu_compiled(gate, up):
    return QuickGeglu.apply(gate, up)
