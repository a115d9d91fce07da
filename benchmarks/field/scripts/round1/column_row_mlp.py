"""Tensor parallelism by hand: each rank has half of a hidden layer, and all compute the same loss."""

import sys

import torch
import torch.distributed as dist
from torch import nn


class IntoRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        if "--faulty" not in sys.argv:
            dist.all_reduce(grad := grad.clone())
        return grad


class OutOfRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(5, 8), nn.Linear(8, 1)
        torch.manual_seed(1 + dist.get_rank())
        self.columns, self.rows = nn.Linear(8, 6), nn.Linear(6, 8, bias=False)
        nn.init.zeros_(self.columns.bias)

    def forward(self, x):
        x = self.first(x)
        return self.head(x + OutOfRanks.apply(self.rows(self.columns(IntoRanks.apply(x)).relu())))


dist.init_process_group("gloo")
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
torch.manual_seed(7)
for _ in range(30):
    x = torch.randn(16, 5)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True)).backward()
    optimizer.step()
