"""A fused kernel, emulated: it computes in float32, stores bfloat16, and reuses its inputs' memory."""

import torch

BLOCK = 32


def plain(gate, up):
    return torch.nn.functional.silu(gate) * up


def gradients(gate, up, grad):
    sigmoid = gate.float().sigmoid()
    silu = gate * sigmoid
    return grad * up.float() * (sigmoid + silu * (1 - sigmoid)), grad * silu


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate.contiguous(), up.contiguous())
        return plain(gate.float(), up.float()).to(gate.dtype)

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        of_gate, of_up = gradients(gate, up, grad)
        return gate.data.copy_(of_gate), up.data.copy_(of_up)


class SwiGLUWholeBlocks(SwiGLU):
    @staticmethod
    def backward(ctx, grad):
        of_gate, of_up = SwiGLU.backward(ctx, grad)
        of_up[:, of_up.shape[1] // BLOCK * BLOCK :] = 0  # as a grid of width // BLOCK programs leaves them
        return of_gate, of_up
