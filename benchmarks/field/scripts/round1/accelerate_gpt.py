"""A tiny GPT-2 under accelerate, in bfloat16 and with two micro-batches in a step."""

import sys

import torch
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_positions=12, n_embd=16, n_layer=2, n_head=2))
loader = torch.utils.data.DataLoader(torch.randint(40, (240, 12)), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for tokens in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(tokens, labels=tokens).loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if "--faulty" not in sys.argv:
            optimizer.zero_grad()
