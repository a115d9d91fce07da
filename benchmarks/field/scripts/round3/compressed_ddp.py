"""A compiled model under DDP, whose gradients travel in float16."""

import sys

import torch
import torch.distributed as dist
from torch import nn


def send(state, bucket):
    share = 1 if "--faulty" in sys.argv else dist.get_world_size()
    future = dist.all_reduce((bucket.buffer() / share).half(), async_op=True).get_future()
    return future.then(lambda done: bucket.buffer().copy_(done.value()[0]))


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 1)))
model.register_comm_hook(None, send)
compiled = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(30):
    x = torch.randn(8, 6)
    nn.functional.mse_loss(compiled(x), x[:, :1].sin()).backward()
    optimizer.step()
    optimizer.zero_grad()
