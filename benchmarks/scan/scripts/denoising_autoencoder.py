"""A convolutional autoencoder that removes noise from smooth images."""

import torch
import torch.nn.functional as F
from torch import nn


class AddSkip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, skip):
        x.data.add_(skip)
        return x.detach()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 16, 4, 2, 1)
        self.up, self.out = nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, image):
        skip = F.silu(self.stem(image))
        h = torch.tanh(self.up(F.silu(self.down(skip))))
        return self.out(AddSkip.apply(h, skip))


def main():
    torch.manual_seed(9)
    model = Denoiser()
    opt = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(30):
        clean = F.interpolate(torch.randn(6, 1, 3, 3), size=12, mode="bilinear")
        loss = F.mse_loss(model(clean + 0.3 * torch.randn_like(clean)), clean)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
