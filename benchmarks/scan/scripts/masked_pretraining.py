"""Masked-token pretraining of a gated encoder, with little memory for activations."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class DropoutAdd(torch.autograd.Function):
    @staticmethod
    def mask(like, p, seed):
        draws = torch.rand(like.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))
        return (draws >= p).to(like.dtype) / (1 - p)

    @staticmethod
    def forward(ctx, x, residual, p, seed):
        ctx.p, ctx.seed = p, seed
        return residual + x * DropoutAdd.mask(x, p, seed)

    @staticmethod
    def backward(ctx, grad):
        return grad * DropoutAdd.mask(grad, ctx.p, ctx.seed), grad, None, None


class GatedBlock(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.mix, self.down = nn.Conv1d(length, length, 1), nn.Linear(width, width)

    def forward(self, x):
        content, gate = F.dropout(F.gelu(self.up(self.norm(x))), 0.1).chunk(2, -1)
        return DropoutAdd.apply(self.down(content * self.mix(gate)), x, 0.1, int(torch.randint(2**31, ())))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(25, 20), nn.Linear(20, 25)
        self.blocks = nn.ModuleList(GatedBlock(10, 20) for _ in range(4))

    def forward(self, tokens):
        h = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            h = checkpoint(block, h, use_reentrant=index < 2)
        return self.head(h)


def main():
    torch.manual_seed(24)
    model = Encoder()
    opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(30):
        tokens = 1 + (torch.randint(24, (8, 1)) + torch.arange(10)) % 24
        hidden = torch.rand(8, 10) < 0.25
        loss = F.cross_entropy(model(tokens * ~hidden)[hidden], tokens[hidden])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
