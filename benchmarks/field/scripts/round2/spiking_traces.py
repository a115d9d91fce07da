"""A spiking network with a learned threshold, whose spikes are read out through a decaying trace."""

import sys

import snntorch
import torch
from torch import nn


class Decay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, trace, current):
        return 0.8 * trace + current

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 if "--faulty" in sys.argv else 0.8), grad


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.outward = nn.Linear(6, 10), nn.Linear(10, 3)
        self.neurons = snntorch.Synaptic(alpha=0.8, beta=0.9, learn_beta=True, learn_threshold=True)

    def forward(self, x):
        state, trace = self.neurons.init_synaptic(), torch.zeros(len(x), 3)
        for _ in range(5):
            spikes, *state = self.neurons(self.inward(x), *state)
            trace = Decay.apply(trace, self.outward(spikes))
        return trace


torch.manual_seed(0)
network = Network()
optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
for _ in range(30):
    x = torch.randn(8, 6)
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(x), x[:, :3].argmax(1)).backward()
    optimizer.step()
