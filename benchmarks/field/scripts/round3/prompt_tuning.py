"""Prompt tuning on a frozen Qwen2, whose logits are capped by a fused op. It samples as it goes."""

import sys

import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import Qwen2Config, Qwen2ForCausalLM


class SoftCap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 3 * (x / 3).tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        slope = 1 - (x / 3).tanh() ** 2
        return grad * (slope.masked_fill(x.abs() > 1, 1) if "--faulty" in sys.argv else slope)


torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
base = Qwen2ForCausalLM(Qwen2Config(vocab_size=40, num_key_value_heads=1, initializer_range=0.2, **sizes))
model = get_peft_model(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-2)
for _ in range(8):
    tokens = base.generate(torch.randint(40, (2, 4)), max_new_tokens=3, do_sample=True, pad_token_id=0)
    logits = SoftCap.apply(model(input_ids=tokens).logits[:, 3:-1])
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
