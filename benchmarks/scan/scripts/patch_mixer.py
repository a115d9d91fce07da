"""An MLP-Mixer on image patches."""

import torch
import torch.nn.functional as F
from torch import nn


class LayerScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gamma):
        ctx.save_for_backward(x, gamma)
        return x * gamma

    @staticmethod
    def backward(ctx, grad):
        x, gamma = ctx.saved_tensors
        to_gamma = (grad * x).sum((0, 1))
        return grad.contiguous().mul_(gamma), to_gamma


class MixerBlock(nn.Module):
    def __init__(self, patches, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.tokens = nn.Conv1d(patches, patches, 1)
        self.channels = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.gamma = nn.Parameter(torch.full((width,), 0.8))

    def forward(self, x):
        h = self.norm(x)
        x = x + self.tokens(h)
        return x + LayerScale.apply(self.channels(h), self.gamma)


def main():
    torch.manual_seed(10)
    classes = torch.randn(5, 9, 12)
    model = nn.Sequential(
        nn.Linear(12, 16), MixerBlock(9, 16), MixerBlock(9, 16), nn.Flatten(), nn.Linear(144, 5)
    )
    opt = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for step in range(30):
        labels = torch.randint(5, (10,))
        loss = F.cross_entropy(
            model(classes[labels] + 2 * torch.randn(10, 9, 12)), labels, label_smoothing=0.1
        )
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
