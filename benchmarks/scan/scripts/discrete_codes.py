"""An autoencoder with a learnt codebook and a decoder of 4-bit weights."""

import torch
import torch.nn.functional as F
from torch import nn


class Quantizer(nn.Module):
    def __init__(self, codes, width):
        super().__init__()
        self.register_buffer("book", 0.3 * torch.randn(codes, width))

    def forward(self, z):
        nearest = torch.cdist(z.detach(), self.book).argmin(1)
        chosen = self.book[nearest]
        with torch.no_grad():
            means = self.book.index_reduce(0, nearest, z, "mean", include_self=False)
            self.book.lerp_(means, 0.1)
        return z + (chosen - z).detach(), F.mse_loss(z, chosen)


class LowBitLinear(nn.Linear):
    def forward(self, x):
        unit = self.weight.detach().abs().max() / 7
        levels = self.weight / unit
        return F.linear(x, (levels.round().detach() - levels.detach() + levels) * unit, self.bias)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 32), nn.ELU(), nn.Linear(32, 6))
        self.quantizer, self.switch = Quantizer(16, 6), nn.Linear(20, 3)
        self.decoder = nn.Sequential(LowBitLinear(9, 32), nn.ELU(), LowBitLinear(32, 20))

    def forward(self, x):
        code, commitment = self.quantizer(self.encoder(x))
        style = F.gumbel_softmax(self.switch(x), tau=0.7, hard=True)
        return F.mse_loss(self.decoder(torch.cat([code, style], 1)), x) + 0.25 * commitment


def main():
    torch.manual_seed(23)
    shapes, model = torch.randn(8, 20), Autoencoder()
    opt = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(30):
        loss = model(shapes[torch.randint(8, (32,))] + 0.2 * torch.randn(32, 20))
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
