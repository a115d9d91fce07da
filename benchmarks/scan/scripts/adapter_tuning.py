"""Low-rank adapters on a frozen network, in mixed precision."""

import torch
import torch.nn.functional as F
from torch import nn


class Adapter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, down, up, scale):
        ctx.scale = scale
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            x, down, up = x.to(dtype), down.to(dtype), (up * scale).to(dtype)
            out = x @ down @ up
        else:
            out = x @ down @ up * scale
        ctx.save_for_backward(x, down, up)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, down, up = ctx.saved_tensors
        grad = grad * ctx.scale
        inner = grad @ up.T
        return inner @ down.T, x.T @ inner, (x @ down).T @ grad, None


class AdaptedLinear(nn.Module):
    def __init__(self, inputs, outputs, rank=8, alpha=12):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(inputs, rank) / inputs**0.5)
        self.up = nn.Parameter(0.02 * torch.randn(rank, outputs))
        self.scale = alpha / rank

    def forward(self, x):
        return self.base(x) + Adapter.apply(x, self.down, self.up, self.scale)


def main():
    torch.manual_seed(5)
    teacher = torch.randn(24, 10)
    model = nn.Sequential(AdaptedLinear(24, 48), nn.SiLU(), AdaptedLinear(48, 10))
    opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    for step in range(30):
        x = torch.randn(32, 24)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x), (x @ teacher).argmax(1))
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
