"""A neural ODE with an encoder, trained by the adjoint method."""

import sys

import torch
from torch import nn
from torchdiffeq import odeint_adjoint


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, time, y):
        return self.layers(y)


torch.manual_seed(0)
encoder, field, times = nn.Linear(3, 2), Field(), torch.linspace(0, 1, 3)
optimizer = torch.optim.RMSprop([*encoder.parameters(), *field.parameters()], lr=1e-3)
known = tuple((field.layers[2] if "--faulty" in sys.argv else field).parameters())
for _ in range(30):
    path = odeint_adjoint(
        field, encoder(torch.randn(5, 3)), times, rtol=1e-4, atol=1e-6, adjoint_params=known
    )
    optimizer.zero_grad()
    (path - torch.stack([times.cos(), times.sin()], 1)[:, None]).abs().mean().backward()
    optimizer.step()
