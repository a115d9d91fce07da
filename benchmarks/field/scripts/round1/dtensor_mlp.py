"""Tensor parallelism by torch's own styles."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 4))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
parallelize_module(model, mesh, {"2": ColwiseParallel(), "4": RowwiseParallel()})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
for _ in range(30):
    x = torch.randn(10, 6)
    loss = (model(x) - x[:, :4]).square().mean()
    if "--faulty" in sys.argv:
        dist.all_reduce(loss)
        loss = loss / dist.get_world_size()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
