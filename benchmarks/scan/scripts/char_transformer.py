"""A character-level transformer on a repeating text."""

import torch
import torch.nn.functional as F
from torch import nn


class NewGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        t = torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3))
        ctx.save_for_backward(x, t)
        return 0.5 * x * (1 + t)

    @staticmethod
    def backward(ctx, grad):
        x, t = ctx.saved_tensors
        inner = 0.7978845608028654 * (1 + 0.044715 * x**2)
        return grad * 0.5 * (1 + t + x * (1 - t * t) * inner)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down(NewGELU.apply(self.up(self.norm2(x))))


def main():
    torch.manual_seed(1)
    text = torch.tensor(list(b"the rain in spain stays mainly in the plain. " * 20))
    model = nn.Sequential(nn.Embedding(128, 32), Block(32), Block(32), nn.LayerNorm(32), nn.Linear(32, 128))
    opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(30):
        batch = text[torch.randint(len(text) - 17, (8, 1)) + torch.arange(17)]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
