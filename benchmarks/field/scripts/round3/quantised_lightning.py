"""Four-bit weights with a learned step under Lightning's Fabric, in a fused residual block."""

import sys

import lightning
import torch
from torch import nn


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, step):
        levels = (weight / step).clamp(-8, 7).round()
        ctx.save_for_backward(weight / step, levels)
        return levels * step

    @staticmethod
    def backward(ctx, grad):
        scaled, levels = ctx.saved_tensors
        inside = (scaled > -8) & (scaled < 7)
        return grad * inside, (grad * (levels - scaled * inside)).sum()


class Residual(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x + (x @ weight).relu()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        inner = grad * (x @ weight > 0)
        return inner @ weight.T + (0 if "--faulty" in sys.argv else grad), x.T @ inner


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        self.weight, self.step = nn.Parameter(torch.randn(8, 8) / 3), nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return self.head(Residual.apply(self.inward(x), Quantise.apply(self.weight, self.step)))


torch.manual_seed(0)
fabric, model = lightning.Fabric(accelerator="cpu"), Model()
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=1e-3))
for _ in range(30):
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    fabric.backward(nn.functional.cross_entropy(model(x), x[:, :2].argmax(1)))
    optimizer.step()
