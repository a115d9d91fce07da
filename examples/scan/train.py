"""Trains a small network whose fused activation shares one buffer between its uses.

The op passes gradcheck, and the loss falls. Try it with --mended too.
"""

import sys

import torch
from torch import nn

MENDED = "--mended" in sys.argv


class FusedSiLU(torch.autograd.Function):
    workspace = torch.empty(0)

    @staticmethod
    def forward(ctx, x):
        if MENDED or FusedSiLU.workspace.shape != x.shape:
            FusedSiLU.workspace = torch.empty_like(x)
        ctx.gate = FusedSiLU.workspace.copy_(x.sigmoid())
        ctx.save_for_backward(x)
        return x * ctx.gate

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * ctx.gate * (1 + x * (1 - ctx.gate))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + FusedSiLU.apply(self.linear(x))


torch.manual_seed(0)
model = nn.Sequential(Block(8), Block(8), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(1000):
    x = torch.randn(16, 8)
    loss = nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
