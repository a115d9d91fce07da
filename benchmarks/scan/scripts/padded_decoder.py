"""A decoder that copies padded sequences, with some tokens banned from its output."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class RowSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        p = weights / weights.sum(-1, keepdim=True)
        ctx.save_for_backward(p)
        return p

    @staticmethod
    def backward(ctx, grad):
        (p,) = ctx.saved_tensors
        return p * (grad - (grad * p).sum(-1, keepdim=True))


class Decoder(nn.Module):
    def __init__(self, words=20, width=24, length=9):
        super().__init__()
        self.embed, self.position = nn.Embedding(words, width), nn.Parameter(torch.randn(length, width))
        self.qkv, self.norm, self.drop = nn.Linear(width, 3 * width), nn.LayerNorm(width), nn.Dropout(0.1)
        self.register_buffer("future", torch.full((length, length), -math.inf).triu(1))
        self.register_buffer("prior", (torch.arange(words) >= 2).float().log())

    def forward(self, tokens):
        x = self.drop(self.embed(tokens) + self.position)
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT / q.shape[-1] ** 0.5 + self.future).masked_fill(tokens[:, None] == 0, -math.inf)
        x = self.norm(x + self.drop(RowSoftmax.apply(scores)) @ v)
        return (0.2 * x @ self.embed.weight.T + self.prior).log_softmax(-1)


def main():
    torch.manual_seed(21)
    model = Decoder()
    opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(30):
        tokens = torch.randint(2, 20, (12, 9)) * (torch.arange(9) < torch.randint(2, 10, (12, 1)))
        loss = F.nll_loss(model(tokens)[:, 1:].flatten(0, 1), tokens[:, :-1].flatten(), ignore_index=0)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
