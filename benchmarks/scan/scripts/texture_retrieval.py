"""A texture classifier with generalized-mean pooling, trained on augmented crops."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


@torch.library.custom_op("textures::gem", mutates_args=())
def gem(x: torch.Tensor, p: float) -> torch.Tensor:
    return x.clamp(min=1e-3).pow(p).mean((2, 3)).pow(1 / p)


def gem_setup(ctx, inputs, output):
    ctx.save_for_backward(inputs[0], output)
    ctx.p = inputs[1]


def gem_backward(ctx, grad):
    x, pooled = ctx.saved_tensors
    share = (x.clamp(min=1e-3) / pooled[..., None, None]).pow(ctx.p - 1) / (x.shape[2] * x.shape[3])
    return grad[..., None, None] * share * (x >= 1e-3), None


gem.register_autograd(gem_backward, setup_context=gem_setup)


class Crops(Dataset):
    def __init__(self):
        self.textures = torch.randn(5, 3, 14, 14) + torch.randn(5, 3, 1, 1)

    def __len__(self):
        return 130

    def __getitem__(self, index):
        top, left = random.randrange(6), random.randrange(6)
        crop = self.textures[index % 5, :, top : top + 8, left : left + 8]
        return crop + 0.3 * torch.randn_like(crop), index % 5


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU(inplace=True))
        self.head = nn.Linear(12, 5)

    def forward(self, images):
        return self.head(gem(self.features(images.contiguous(memory_format=torch.channels_last)), 3.0))


def main():
    torch.manual_seed(26)
    loader = DataLoader(Crops(), batch_size=4, shuffle=True, num_workers=2, persistent_workers=True)
    model = Network().to(memory_format=torch.channels_last)
    opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    for epoch in range(2):
        for index, (images, labels) in enumerate(loader):
            loss = F.cross_entropy(model(images), labels)
            (loss / 3).backward()
            if index % 3 == 2:
                opt.step()
                opt.zero_grad()
        print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
