"""A Wasserstein GAN with a gradient penalty under Lightning. The critic takes two updates for each other."""

import sys

import lightning
import torch
from torch import nn


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        self.critic = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))

    def update(self, optimizer, loss):
        if "--faulty" not in sys.argv:
            optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    def training_step(self, real, batch_idx):
        for_maker, for_critic = self.optimizers()
        fake = self.maker(torch.randn(len(real), 3))
        between = real.lerp(fake.detach(), torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        self.update(for_critic, self.critic(fake.detach()).mean() - self.critic(real).mean() + 10 * penalty)
        if batch_idx % 2:
            self.update(for_maker, -self.critic(fake).mean())

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), betas=(0.5, 0.9)) for each in (self.maker, self.critic)]


torch.manual_seed(0)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
loader = torch.utils.data.DataLoader(torch.randn(400, 2) + 2, batch_size=8)
lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet).fit(Gan(), loader)
