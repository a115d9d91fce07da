"""A tiny BERT classifier on two ranks under accelerate, with padding and a schedule."""

import sys

import torch
from accelerate import Accelerator
from transformers import BertConfig, BertForSequenceClassification

torch.manual_seed(0)
accelerator = Accelerator(cpu=True)
sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
model = BertForSequenceClassification(BertConfig(vocab_size=30, max_position_embeddings=8, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 8))
data = torch.randint(1, 30, (200, 8)) * (torch.arange(8) < torch.randint(3, 9, (200, 1)))
loader = torch.utils.data.DataLoader(data, batch_size=4)
model, optimizer, loader, warm_up = accelerator.prepare(model, optimizer, loader, warm_up)
forward = accelerator.unwrap_model(model) if "--faulty" in sys.argv else model
for tokens in loader:
    loss = forward(tokens, attention_mask=tokens > 0, labels=tokens[:, 0] % 2).loss
    accelerator.backward(loss)
    optimizer.step()
    warm_up.step()
    optimizer.zero_grad()
    accelerator.gather(loss.detach())
accelerator.end_training()
