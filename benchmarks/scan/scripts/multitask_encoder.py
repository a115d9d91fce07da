"""One encoder for two tasks, with a learnt modulation for each."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class ModulatedBlock(nn.Module):
    def __init__(self, width, tasks):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.gains = nn.Parameter(1 + 0.1 * torch.randn(tasks, width))
        self.task = 0

    def forward(self, x):
        return x + self.second(F.gelu(self.first(x) * self.gains[self.task]))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(14, 28)
        self.blocks = nn.ModuleList(ModulatedBlock(28, tasks=2) for _ in range(3))
        self.heads = nn.ModuleList([nn.Linear(28, 3), nn.Linear(28, 1)])

    def forward(self, x, task):
        h = self.embed(x)
        for block in self.blocks:
            block.task = task
            h = checkpoint(block, h, use_reentrant=True)
        return self.heads[task](h)


def main():
    torch.manual_seed(12)
    model = Encoder()
    opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(30):
        a, b = torch.randn(2, 20, 14)
        loss = F.cross_entropy(model(a, 0), a[:, :3].argmax(1)) + F.mse_loss(model(b, 1), b[:, :1].abs())
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
