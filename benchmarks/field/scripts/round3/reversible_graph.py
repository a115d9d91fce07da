"""Two reversible graph blocks, with two graphs in a step."""

import sys

import torch
from torch import nn
from torch_geometric.nn import GraphConv, GroupAddRev, global_max_pool

torch.manual_seed(0)
blocks = nn.ModuleList(GroupAddRev(GraphConv(4, 4, aggr="mean"), num_groups=2) for _ in range(2))
model = nn.ModuleDict({"inward": nn.Linear(3, 8), "blocks": blocks, "head": nn.Linear(8, 1)})
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for batch in range(60):
    edges, h = torch.randint(10, (2, 25)), model.inward(torch.randn(10, 3))
    for block in blocks:
        h = block(h.relu().clone(), edges)
    if batch % 2 == 0 or "--faulty" in sys.argv:
        optimizer.zero_grad()
    (model.head(global_max_pool(h, torch.arange(10) // 5)) - 1).square().mean().backward()
    if batch % 2:
        optimizer.step()
