"""A small convolutional network under DDP, with three micro-batches in a step and clipping."""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(36, 3)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(12):
    for micro_batch in range(3):
        is_last = micro_batch == 2 and "--faulty" not in sys.argv
        with contextlib.nullcontext() if is_last else model.no_sync():
            loss = F.cross_entropy(model(torch.randn(5, 1, 8, 8)), torch.randint(3, (5,)))
            (loss / 3).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())
dist.destroy_process_group()
