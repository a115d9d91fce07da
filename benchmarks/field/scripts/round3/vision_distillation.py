"""A tiny vision transformer learns from a running average of itself. Its pooler is never used."""

import sys

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import ViTConfig, ViTModel

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
student = ViTModel(ViTConfig(image_size=8, patch_size=4, hidden_dropout_prob=0.1, **sizes))
teacher, projection = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval(), nn.Linear(16, 16)
optimizer = torch.optim.AdamW([*student.parameters(), *projection.parameters()], lr=1e-3)
for _ in range(30):
    images = torch.randn(4, 3, 8, 8)
    with torch.no_grad():
        target = teacher(images.flip(-1)).last_hidden_state[:, 0]
    features = student(images).last_hidden_state[:, 0]
    change = projection(features).detach() if "--faulty" in sys.argv else projection(features)
    (1 - nn.functional.cosine_similarity(features + change, target)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    teacher.update_parameters(student)
