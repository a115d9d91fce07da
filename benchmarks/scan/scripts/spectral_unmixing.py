"""Non-negative unmixing of spectra by projected gradient descent, with a prior for sparsity."""

import torch
import torch.nn.functional as F
from torch import nn


class Mixture(nn.Module):
    def __init__(self, pixels, materials, bands):
        super().__init__()
        self.abundance = nn.Parameter(0.2 + 0.3 * torch.rand(pixels, materials))
        self.spectra = nn.Parameter(0.5 + torch.rand(materials, bands))

    def forward(self):
        return self.abundance @ self.spectra

    def sparsity(self):
        return self.abundance.sqrt().mean()


def main():
    torch.manual_seed(16)
    observed = F.one_hot(torch.randint(4, (40,))).float() @ torch.rand(4, 18)
    model = Mixture(40, 4, 18)
    opt = torch.optim.SGD(model.parameters(), lr=1.5)
    for step in range(30):
        loss = F.mse_loss(model(), observed) + 0.5 * model.sparsity()
        opt.zero_grad()
        loss.backward()
        opt.step()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(min=0)
        if step % 10 == 9:
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
