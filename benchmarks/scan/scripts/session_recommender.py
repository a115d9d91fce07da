"""Recommends the next item by attending over a user's history."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class HistoryAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, history, present):
        scores = self.score(history)[..., 0].masked_fill(~present, -math.inf)
        weights = scores.softmax(-1)
        return (weights[..., None] * history).sum(1)


class Recommender(nn.Module):
    def __init__(self, items=50, width=16):
        super().__init__()
        self.items, self.attention = nn.Embedding(items, width, padding_idx=0), HistoryAttention(width)

    def forward(self, history):
        return self.attention(self.items(history), history != 0) @ self.items.weight.T


def main():
    torch.manual_seed(15)
    lengths = torch.poisson(torch.full((480, 1), 4.5))
    histories = torch.randint(1, 50, (480, 10)) * (torch.arange(10) < lengths)
    model = Recommender()
    opt = torch.optim.Adagrad(model.parameters(), lr=0.05)
    for step, history in enumerate(histories.split(16)):
        loss = F.cross_entropy(model(history), history[:, 0] % 49 + 1)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
