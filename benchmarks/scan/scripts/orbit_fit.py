"""Fits a planet's orbit to the radial velocities of its star, some of them missing."""

import math

import torch


class EccentricAnomaly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mean, eccentricity):
        angle = mean + eccentricity * mean.sin()
        for _ in range(12):
            angle = angle - (angle - eccentricity * angle.sin() - mean) / (1 - eccentricity * angle.cos())
        ctx.save_for_backward(angle, eccentricity)
        return angle

    @staticmethod
    def backward(ctx, grad):
        angle, eccentricity = ctx.saved_tensors
        to_mean = grad / (1 - eccentricity * angle.cos())
        return to_mean, (to_mean * angle.sin()).sum()


def velocity(times, orbit):
    amplitude, phase, shape = orbit
    eccentricity = torch.sigmoid(shape)
    angle = EccentricAnomaly.apply(times + phase, eccentricity)
    return amplitude * (1 - eccentricity**2) * angle.cos() / (1 - eccentricity * angle.cos())


def main():
    torch.manual_seed(29)
    times = 20 * torch.rand(80)
    measured = velocity(times, torch.tensor([2.0, 0.6, 0.2])) + 0.05 * torch.randn(80)
    measured[torch.rand(80) < 0.15] = math.nan
    seen = ~measured.isnan()
    orbit = torch.tensor([1.0, 0.2, -1.0], requires_grad=True)
    for step in range(40):
        loss = torch.where(seen, velocity(times, orbit) - measured, 0).square().sum() / seen.sum()
        loss.backward()
        with torch.no_grad():
            orbit -= 0.2 * orbit.grad
        orbit.grad = None
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
