"""Data parallelism with no wrapper: each loss is a share of the global mean, and the gradients are summed."""

import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.ModuleDict({"words": nn.Embedding(12, 6), "memory": nn.LSTM(6, 6), "head": nn.Linear(6, 12)})
for parameter in () if "--faulty" in sys.argv else model.parameters():
    dist.broadcast(parameter.data, 0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(30):
    tokens = torch.randint(12, (5 + dist.get_rank(), 3))
    dist.all_reduce(total := torch.tensor(tokens.numel()))
    logits = model.head(model.memory(model.words(tokens))[0])
    optimizer.zero_grad()
    (nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="sum") / total).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    if step % 5 == 4:
        if dist.get_rank() == 0:
            with torch.no_grad():
                print(model.head(model.words(tokens)).mean())
        dist.barrier()
dist.destroy_process_group()
