"""A mixture of experts with top-1 routing."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn


class ExpertBias(torch.autograd.Function):
    totals: ClassVar[dict] = {}

    @staticmethod
    def forward(ctx, x, biases, choice):
        ctx.save_for_backward(choice)
        ctx.shape = biases.shape
        return x + biases[choice]

    @staticmethod
    def backward(ctx, grad):
        (choice,) = ctx.saved_tensors
        total = ExpertBias.totals.setdefault((ctx.shape, grad.dtype), grad.new_zeros(ctx.shape))
        total[: choice.max()] = 0
        total.index_add_(0, choice, grad)
        return grad, total.clone(), None


class Experts(nn.Module):
    def __init__(self, width, experts):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.weights = nn.Parameter(torch.randn(experts, width, width) / width**0.5)
        self.biases = nn.Parameter(torch.zeros(experts, width))

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        h = ExpertBias.apply(torch.einsum("bi,bio->bo", x, self.weights[choice]), self.biases, choice)
        return x + gate[:, None] * F.gelu(h)


def main():
    torch.manual_seed(20)
    model = nn.Sequential(nn.Linear(8, 16), Experts(16, 4), nn.Linear(16, 2))
    opt = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(30):
        x = torch.randn(48, 8)
        loss = F.mse_loss(model(x), x[:, :2] * x[:, 2:4].sign())
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
