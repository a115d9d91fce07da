"""A residual network for regression on tabular data."""

import functools

import torch
import torch.nn.functional as F
from torch import nn


@functools.cache
def workspace(shape, dtype):
    return torch.zeros(shape, dtype=dtype)


class RowNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.rstd = workspace((len(x), 1), x.dtype)
        torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6, out=ctx.rstd)
        unit = x * ctx.rstd
        ctx.save_for_backward(unit, gain)
        return unit * gain

    @staticmethod
    def backward(ctx, grad):
        unit, gain = ctx.saved_tensors
        inner = grad * gain
        return ctx.rstd * (inner - unit * (inner * unit).mean(1, keepdim=True)), (grad * unit).sum(0)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.body = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, x):
        return x + self.body(RowNorm.apply(x, self.gain))


def main():
    torch.manual_seed(8)
    model = nn.Sequential(nn.Linear(10, 24), Residual(24), Residual(24), Residual(24), nn.Linear(24, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step in range(30):
        x = torch.randn(32, 10)
        loss = F.smooth_l1_loss(model(x)[:, 0], x[:, 0] * x[:, 1] + x[:, 2].sin())
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
