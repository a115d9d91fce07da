"""A factorization machine that predicts clicks."""

import torch
from torch import nn


class FactorizationMachine(nn.Module):
    def __init__(self, features, rank):
        super().__init__()
        self.linear = nn.Linear(features, 1)
        self.factors = nn.Parameter(0.05 * torch.randn(features, rank))

    def forward(self, x):
        pairs = (x @ self.factors).square() - x.square() @ self.factors.square()
        return torch.sigmoid(self.linear(x)[:, 0] + 0.5 * pairs.sum(1))


def log_loss(p, clicked):
    hit = clicked * torch.log(p)
    miss = (1 - clicked) * torch.log(1 - p)
    return -(hit + miss).mean()


def main():
    torch.manual_seed(14)
    taste, model = torch.randn(16), FactorizationMachine(16, 4)
    opt = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(30):
        x = torch.poisson(torch.ones(64, 16))
        x[:, 0] = torch.randn(64).mul(1.3).exp()
        loss = log_loss(model(x), (x @ taste.abs() > 12).float())
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
