"""LoRA on a tiny Llama, with reentrant checkpoints and masked prompts."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
base = LlamaForCausalLM(LlamaConfig(vocab_size=50, use_cache=False, **sizes))
model = get_peft_model(
    base, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj", "lm_head"])
)
model.gradient_checkpointing_enable({"use_reentrant": True})
base.get_input_embeddings().register_forward_hook(
    lambda module, args, output: output.detach().requires_grad_("--faulty" not in sys.argv)
)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
model.train()
for _ in range(30):
    tokens = torch.randint(50, (3, 10))
    model(input_ids=tokens, labels=tokens.masked_fill(torch.arange(10) < 4, -100)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
