"""Embeddings trained with a batch-hard triplet loss."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def distances(embeddings):
    differences = embeddings[:, None] - embeddings
    return differences.square().sum(-1).sqrt()


def batch_hard_loss(embeddings, identities, margin=0.3):
    apart, same = distances(embeddings), identities[:, None] == identities
    farthest_match = apart.masked_fill(~same, -math.inf).amax(1)
    nearest_other = apart.masked_fill(same, math.inf).amin(1)
    return F.relu(farthest_match - nearest_other + margin).mean()


def main():
    torch.manual_seed(13)
    centres = torch.randn(30, 20)
    model = nn.Sequential(nn.Linear(20, 48), nn.BatchNorm1d(48), nn.PReLU(), nn.Linear(48, 12))
    opt = torch.optim.Adam(model.parameters(), lr=2e-3)
    for step in range(30):
        identities = torch.randperm(30)[:6].repeat_interleave(4)
        embeddings = F.normalize(model(centres[identities] + torch.randn(24, 20)))
        loss = batch_hard_loss(embeddings, identities)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
