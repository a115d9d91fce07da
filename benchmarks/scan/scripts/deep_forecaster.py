"""A deep residual forecaster for sums of waves."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class DropPath(nn.Module):
    def __init__(self, p, seed):
        super().__init__()
        self.p, self.generator = p, torch.Generator().manual_seed(seed)

    def forward(self, x):
        keep = torch.rand(len(x), 1, generator=self.generator) >= self.p
        return x * keep / (1 - self.p)


class Forecaster(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.embed, self.head = nn.Linear(24, 32), nn.Linear(32, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), DropPath(0.15, seed=index)
            )
            for index in range(depth)
        )

    def forward(self, past):
        h = self.embed(past)
        for block in self.blocks:
            h = h + checkpoint(block, h, use_reentrant=False)
        return self.head(h)


def main():
    torch.manual_seed(11)
    model = Forecaster()
    opt = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(30):
        series = torch.sin(torch.rand(24, 2, 1) * torch.arange(28) + 6 * torch.rand(24, 2, 1)).sum(1)
        loss = F.mse_loss(model(series[:, :24]), series[:, 24:])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
