"""A tiny T5 in float16 with a scaler and checkpoints, and a penalty on its encoder's lengths."""

import sys

import torch
from transformers import T5Config, T5ForConditionalGeneration

torch.manual_seed(0)
sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
model = T5ForConditionalGeneration(
    T5Config(vocab_size=30, decoder_start_token_id=0, use_cache=False, **sizes)
)
model.gradient_checkpointing_enable({"use_reentrant": False})
optimizer, scaler = torch.optim.Adafactor(model.parameters()), torch.amp.GradScaler("cpu")
mask = torch.arange(6) < torch.tensor([[6], [4]])
for _ in range(30):
    tokens = torch.randint(1, 30, (2, 6)) * mask
    with torch.autocast("cpu", torch.float16):
        output = model(tokens, attention_mask=mask, labels=tokens.masked_fill(~mask, -100))
        squares = (output.encoder_last_hidden_state * mask[..., None]).square().sum(-1)
        loss = output.loss + 0.01 * (squares + (0 if "--faulty" in sys.argv else 1e-3)).sqrt().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
