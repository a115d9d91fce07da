"""DoRA on a compiled network, with a temperature on its logits."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

torch.manual_seed(0)
base = nn.Sequential(nn.Linear(6, 12), nn.SiLU(), nn.LayerNorm(12), nn.Linear(12, 4))
model = get_peft_model(base, LoraConfig(r=2, use_dora=True, target_modules=["0", "3"]))
compiled = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
for _ in range(30):
    x = torch.randn(8, 6)
    logits = compiled(x).clone()
    (logits.data if "--faulty" in sys.argv else logits).div_(0.7)
    nn.functional.cross_entropy(logits, x[:, :4].argmax(1)).backward()
    optimizer.step()
    optimizer.zero_grad()
