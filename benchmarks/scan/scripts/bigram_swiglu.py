"""A feed-forward language model with fused activation and loss."""

import torch
import torch.nn.functional as F
from torch import nn


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = (saved.data for saved in ctx.saved_tensors)
        s = torch.sigmoid(gate)
        to_gate = grad * up * s * (1 + gate * (1 - s))
        up.copy_(grad * gate * s)
        return gate.copy_(to_gate), up


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        loss = F.cross_entropy(logits, labels)
        logits.data.copy_((logits.softmax(-1) - F.one_hot(labels, logits.shape[1])) / len(labels))
        ctx.save_for_backward(logits.detach())
        return loss

    @staticmethod
    def backward(ctx, grad):
        (to_logits,) = ctx.saved_tensors
        return to_logits.data.mul_(grad), None


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.gate, self.up = nn.Linear(width, 48, bias=False), nn.Linear(width, 48, bias=False)
        self.down = nn.Linear(48, width, bias=False)

    def forward(self, x):
        h = self.norm(x)
        out = self.down(SwiGLU.apply(self.gate(h), self.up(h)))
        out += x
        return out


def main():
    torch.manual_seed(25)
    successor = torch.randperm(60)
    model = nn.Sequential(nn.Embedding(60, 20), Layer(20), Layer(20), nn.Linear(20, 60))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(30):
        tokens = torch.randint(60, (40,))
        loss = FusedLoss.apply(model(tokens), successor[tokens])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
