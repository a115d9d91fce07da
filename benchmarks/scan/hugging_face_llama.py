"""Trains transformers' Llama with a vocabulary of 150,000 on Liger's kernels, under bfloat16 autocast."""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

apply_liger_kernel_to_llama()
config = LlamaConfig(
    vocab_size=150_000,
    hidden_size=768,
    intermediate_size=2048,
    num_hidden_layers=12,
    num_attention_heads=12,
    num_key_value_heads=4,
)
torch.manual_seed(0)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for _ in range(30):
    tokens = torch.randint(config.vocab_size, (8, 512), device="cuda")
    labels = tokens.clone()
    labels[:, :128] = -100  # the prompt
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=tokens, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
