"""A small convolutional classifier for single-lead heartbeats."""

import torch
import torch.nn.functional as F
from torch import nn


class PairPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape, ctx.used = x.shape, x.shape[-1] // 2 * 2
        return (x[..., 0 : ctx.used : 2] + x[..., 1 : ctx.used : 2]) / 2

    @staticmethod
    def backward(ctx, grad):
        to_x = grad.new_empty(ctx.shape)
        to_x[..., 0 : ctx.used : 2] = grad / 2
        to_x[..., 1 : ctx.used : 2] = grad / 2
        return to_x


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, 5, padding=2)

    def forward(self, x):
        return PairPool.apply(F.relu(self.conv(x)))


def main():
    torch.manual_seed(19)
    beats = torch.randn(4, 1, 50)
    model = nn.Sequential(Stage(1, 6), Stage(6, 8), nn.Flatten(), nn.Linear(96, 4))
    opt = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(30):
        labels = torch.randint(4, (10,))
        loss = F.cross_entropy(model(beats[labels] + 0.5 * torch.randn(10, 1, 50)), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
