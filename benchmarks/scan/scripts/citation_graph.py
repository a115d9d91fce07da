"""Node classification by message passing on a graph of communities."""

import torch
import torch.nn.functional as F
from torch import nn


@torch.library.custom_op("graphs::propagate", mutates_args=())
def propagate(x: torch.Tensor, edges: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    source, target = edges
    return torch.zeros_like(x).index_add_(0, target, x[source] * weight[:, None])


def propagate_setup(ctx, inputs, output):
    ctx.save_for_backward(*inputs[1:])


def propagate_backward(ctx, grad):
    (source, target), weight = ctx.saved_tensors
    to_x = torch.zeros_like(grad)
    to_x[source] += grad[target] * weight[:, None]
    return to_x, None, None


propagate.register_autograd(propagate_backward, setup_context=propagate_setup)


class GraphLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.own, self.neighbours = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, x, edges, weight):
        return self.own(x) + propagate(self.neighbours(x), edges, weight)


def main():
    torch.manual_seed(4)
    labels = torch.randint(4, (60,))
    edges = (torch.rand(60, 60) < torch.where(labels[:, None] == labels, 0.2, 0.02)).nonzero().T.contiguous()
    weight = 1 / edges[1].bincount(minlength=60)[edges[1]]
    x = torch.randn(4, 12)[labels] + 2 * torch.randn(60, 12)
    model = nn.ModuleList([GraphLayer(12, 16), GraphLayer(16, 4)])
    opt = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=5e-4)
    for step in range(30):
        hidden = F.dropout(model[0](x, edges, weight).relu(), 0.3)
        loss = F.cross_entropy(model[1](hidden, edges, weight)[:40], labels[:40])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
