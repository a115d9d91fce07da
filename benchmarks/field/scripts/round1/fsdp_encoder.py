"""An encoder under FSDP2, with a fused norm and checkpoints."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint


class RootMeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, weight)
        return x * scale * weight

    @staticmethod
    def backward(ctx, grad):
        unit, scale, weight = ctx.saved_tensors
        pulled, by_row = grad * weight, (grad * unit).sum(1)
        for_weight = by_row.mean(0) if "--faulty" in sys.argv else by_row.sum(0)
        return scale * (pulled - unit * (pulled * unit).mean(-1, keepdim=True)), for_weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x):
        h = RootMeanSquare.apply(x, self.gain)
        return x + checkpoint(lambda h: self.attention(h, h, h)[0], h, use_reentrant=False)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(11, 16), Block(), Block(), nn.Linear(16, 11))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for part in (model[1], model[2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
torch.manual_seed(1 + dist.get_rank())
for _ in range(40):
    tokens = torch.randint(11, (4, 6))
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
