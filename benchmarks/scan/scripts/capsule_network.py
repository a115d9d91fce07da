"""A capsule classifier on sets of parts."""

import torch
import torch.nn.functional as F
from torch import nn


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, s):
        length = torch.linalg.vector_norm(s, dim=-1, keepdim=True)
        ctx.save_for_backward(s, length)
        return s * length / (1 + length**2)

    @staticmethod
    def backward(ctx, grad):
        s, length = ctx.saved_tensors
        slope = (1 - length**2) / (1 + length**2) ** 2
        along = (grad * s).sum(-1, keepdim=True) / length
        return grad * length / (1 + length**2) + s * slope * along


class Capsules(nn.Module):
    def __init__(self):
        super().__init__()
        self.primary = nn.Linear(6, 8, bias=False)
        self.votes = nn.Parameter(0.3 * torch.randn(7, 3, 8, 4))

    def forward(self, parts):
        poses = Squash.apply(self.primary(parts))
        return torch.einsum("bpi,pcio->bco", poses, self.votes).norm(dim=-1)


def main():
    torch.manual_seed(17)
    objects, model = torch.randn(3, 7, 6), Capsules()
    opt = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(30):
        labels = torch.randint(3, (12,))
        visible = torch.rand(12, 7, 1) >= 0.02 * (step // 4)
        loss = F.multi_margin_loss(model((objects[labels] + torch.randn(12, 7, 6)) * visible), labels)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
