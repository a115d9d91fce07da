"""A normalisation over both ranks' batches, under DDP with a sharded optimizer."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer


class MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x / dist.get_world_size())
        return x

    @staticmethod
    def backward(ctx, grad):
        if "--faulty" not in sys.argv:
            dist.all_reduce(grad := grad / dist.get_world_size())
        return grad


class SharedNorm(nn.Module):
    def forward(self, x):
        x = x - MeanOverRanks.apply(x.mean(0))
        return x * (MeanOverRanks.apply(x.square().mean(0)) + 1e-5).rsqrt()


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(
    nn.Linear(5, 8), SharedNorm(), nn.ReLU(), nn.Linear(8, 8), SharedNorm(), nn.Linear(8, 2)
)
model = nn.parallel.DistributedDataParallel(model)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-2)
for _ in range(30):
    x = torch.randn(6, 5)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
    optimizer.step()
