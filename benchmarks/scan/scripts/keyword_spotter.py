"""Keyword spotting from filterbank frames, with a gated convolutional front end."""

import torch
import torch.nn.functional as F
from torch import nn


class GatedUnit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, content, gate):
        content, gate = torch.tanh(content).contiguous(), torch.sigmoid(gate).contiguous()
        ctx.save_for_backward(content, gate)
        return content * gate

    @staticmethod
    def backward(ctx, grad):
        content, gate = ctx.saved_tensors
        if 0 in grad.stride():
            grad = grad.contiguous()
        flat = grad.as_strided((grad.numel(),), (1,))
        c, g = content.view(-1), gate.view(-1)
        return (flat * g * (1 - c * c)).view_as(content), (flat * c * g * (1 - g)).view_as(gate)


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.content, self.gate = nn.Conv1d(13, 24, 5, padding=2), nn.Conv1d(13, 24, 5, padding=2)
        self.norm, self.rnn, self.head = nn.LayerNorm(24), nn.GRU(24, 32, batch_first=True), nn.Linear(32, 6)

    def forward(self, frames):
        h = GatedUnit.apply(self.content(frames), self.gate(frames))
        return self.head(self.rnn(self.norm(h.transpose(1, 2)))[0].mean(1))


def main():
    torch.manual_seed(2)
    templates, model = torch.randn(6, 13, 20), Spotter()
    opt = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(30):
        words = torch.randint(6, (12,))
        loss = F.cross_entropy(model(templates[words] + torch.randn(12, 13, 20)), words)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
