"""lightly's Barlow Twins loss over both ranks' batches. The fault lies in the release."""

import importlib.util
import runpy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

# The whole package would need torchvision, and asks a server for its latest version.
package = Path(importlib.util.find_spec("lightly").origin).parent
BarlowTwinsLoss = runpy.run_path(str(package / "loss" / "barlow_twins_loss.py"))["BarlowTwinsLoss"]

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 6)))
criterion, optimizer = BarlowTwinsLoss(gather_distributed=True), torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(30):
    x = torch.randn(12, 10)
    criterion(*model(torch.cat([x, x + 0.3 * torch.randn_like(x)])).chunk(2)).backward()
    optimizer.step()
    optimizer.zero_grad()
