"""Graph attention, with a hand-written mean over each graph's nodes."""

import sys

import torch
from torch import nn
from torch_geometric.nn import GATConv, GCNConv


class GraphMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, graph):
        counts = graph.bincount()[:, None]
        ctx.save_for_backward(graph, counts.flip(0) if "--faulty" in sys.argv else counts)
        return x.new_zeros(len(counts), x.shape[1]).index_add(0, graph, x) / counts

    @staticmethod
    def backward(ctx, grad):
        graph, counts = ctx.saved_tensors
        return (grad / counts)[graph], None


torch.manual_seed(0)
model = nn.ModuleDict(
    {"first": GATConv(5, 4, heads=2, dropout=0.2), "second": GCNConv(8, 8), "head": nn.Linear(8, 2)}
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=5e-4)
graph = torch.arange(3).repeat_interleave(torch.tensor([7, 8, 9]))
for _ in range(30):
    edges = torch.randint(24, (2, 60))
    h = model.second(model.first(torch.randn(24, 5), edges).relu(), edges).relu()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model.head(GraphMean.apply(h, graph)), torch.tensor([0, 1, 0])).backward()
    optimizer.step()
