"""Leaky integrate-and-fire neurons that classify rate-coded patterns."""

import torch
import torch.nn.functional as F
from torch import nn


class Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx, grad):
        (potential,) = ctx.saved_tensors
        return grad / (1 + 5 * potential.abs()).square()


class SpikingLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.synapses = nn.Linear(inputs, outputs)

    def forward(self, trains):
        potential, spikes = 0, []
        for current in self.synapses(trains):
            potential = 0.9 * potential + current
            spikes.append(Fire.apply(potential - 0.5))
            potential = potential * (1 - spikes[-1].detach())
        return torch.stack(spikes)


def main():
    torch.manual_seed(7)
    rates = torch.rand(4, 30)
    model = nn.Sequential(SpikingLayer(30, 40), nn.Linear(40, 4))
    opt = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(30):
        digits = torch.randint(4, (16,))
        trains = torch.bernoulli(rates[digits].expand(6, -1, -1))
        loss = F.cross_entropy(model(trains).mean(0), digits)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
