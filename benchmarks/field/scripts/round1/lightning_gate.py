"""A gated regressor under Lightning, with validation and accumulation."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * (x * weight).sigmoid()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        gate = (x * weight).sigmoid()
        inner = grad * x * gate * (1 - gate)
        return grad * gate + inner * weight, (inner * x).sum(0) * (1.03 if "--faulty" in sys.argv else 1)


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.weight, self.head = nn.Linear(6, 12), nn.Parameter(torch.ones(12)), nn.Linear(12, 1)

    def training_step(self, batch):
        loss = nn.functional.huber_loss(self.head(Gate.apply(self.first(batch[0]), self.weight)), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


torch.manual_seed(0)
x = torch.randn(96, 6)
loader = DataLoader(TensorDataset(x, x.abs().sum(1, keepdim=True)), batch_size=8)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(
    max_epochs=5, accumulate_grad_batches=2, gradient_clip_val=1.0, accelerator="cpu", **quiet
)
trainer.fit(Regressor(), loader, loader)
