"""A Wasserstein GAN with a gradient penalty, on points around a ring."""

import torch
import torch.nn.functional as F
from torch import nn


class BiasSoftplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(x, bias)
        return F.softplus(x + bias, beta=4, threshold=40)

    @staticmethod
    def backward(ctx, grad):
        x, bias = ctx.saved_tensors
        inner = grad * torch.sigmoid(4 * (x + bias))
        return inner, inner.sum(0)


class Dense(nn.Linear):
    def forward(self, x):
        return BiasSoftplus.apply(F.linear(x, self.weight), self.bias)


def gradient_penalty(critic, real, fake):
    between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def main():
    torch.manual_seed(27)
    generator = nn.Sequential(Dense(4, 24), nn.Linear(24, 2))
    critic = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(2, 24)), Dense(24, 24), nn.Linear(24, 1)
    )
    generator_opt = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.0, 0.9))
    critic_opt = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.0, 0.9))
    for step in range(20):
        real, fake = 2 * F.normalize(torch.randn(32, 2)), generator(torch.randn(32, 4))
        gap = critic(fake.detach()).mean() - critic(real).mean()
        critic_opt.zero_grad()
        (gap + 10 * gradient_penalty(critic, real, fake.detach())).backward()
        critic_opt.step()

        critic.requires_grad_(False)
        generator_opt.zero_grad()
        (-critic(fake).mean()).backward()
        generator_opt.step()
        critic.requires_grad_(True)
        if step % 10 == 9:
            print(f"step {step}: distance {-gap.item():.4f}")


if __name__ == "__main__":
    main()
