"""Two towers under DDP, whose negatives come from every rank."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from torch import nn


class GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return tuple(parts)

    @staticmethod
    def backward(ctx, *grads):
        dist.all_reduce(stacked := torch.stack(grads))
        return stacked[dist.get_rank()] / (len(grads) if "--faulty" in sys.argv else 1)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 5))
        self.right, self.heat = nn.EmbeddingBag(20, 5, padding_idx=0), nn.Parameter(torch.tensor(2.0))

    def forward(self, features, words):
        return F.normalize(self.left(features)) * self.heat.exp(), F.normalize(self.right(words))


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Towers(), find_unused_parameters=True)
    optimizer, own = torch.optim.AdamW(model.parameters()), torch.arange(4) + 4 * dist.get_rank()
    for _ in range(10):
        left, right = model(torch.randn(4, 6), torch.randint(20, (4, 7)))
        loss = F.cross_entropy(left @ torch.cat(GatherRows.apply(right)).T, own)
        loss = loss + F.cross_entropy(right @ torch.cat(collectives.all_gather(left)).T, own)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.destroy_process_group()


main()
