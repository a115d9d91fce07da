"""A latent ODE with a learned covariance, whose root's backward gives the symmetric part alone."""

import sys

import torch
from torch import nn
from torchdiffeq import odeint


class MatrixRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, matrix):
        values, vectors = torch.linalg.eigh(matrix)
        ctx.save_for_backward(values.sqrt(), vectors)
        return vectors * values.sqrt() @ vectors.T

    @staticmethod
    def backward(ctx, grad):
        roots, vectors = ctx.saved_tensors
        symmetric = (grad + grad.T) / (1 if "--faulty" in sys.argv else 2)
        return vectors @ (vectors.T @ symmetric @ vectors / (roots + roots[:, None])) @ vectors.T


torch.manual_seed(0)
field, factor = (
    nn.Sequential(nn.Linear(3, 8), nn.Softplus(), nn.Linear(8, 3)),
    nn.Parameter(torch.randn(3, 3)),
)
optimizer, times = torch.optim.Adam([factor, *field.parameters()], lr=1e-2), torch.linspace(0, 1, 4)
for _ in range(30):
    start = torch.randn(6, 3) @ MatrixRoot.apply(factor @ factor.T + torch.eye(3))
    path = odeint(lambda time, y: field(y), start, times, rtol=1e-3, atol=1e-4)
    optimizer.zero_grad()
    (path - times[:, None, None]).square().mean().backward()
    optimizer.step()
