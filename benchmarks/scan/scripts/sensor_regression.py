"""Regression on sensor readings in half precision."""

import torch
import torch.nn.functional as F
from torch import nn


class SquaredReLULinear(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight):
        h = F.linear(x, weight).relu()
        ctx.save_for_backward(x, weight, h)
        return h * h

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight, h = ctx.saved_tensors
        inner = 2 * h * grad
        return inner @ weight, inner.T @ x


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(SquaredReLULinear.apply(x, self.up.weight))


def main():
    torch.manual_seed(22)
    model = nn.Sequential(nn.Linear(12, 24), FeedForward(24), nn.Linear(24, 2))
    opt = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=4)
    for step in range(40):
        x = torch.randn(32, 12)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x), x[:, :2] * x[:, 2:4])
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}, scale {scaler.get_scale():g}")


if __name__ == "__main__":
    main()
