"""A tiny Llama under FSDP2 in bfloat16, with two micro-batches in a step."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

sizes_seen = []


def log_size(grad):
    sizes_seen.append(grad.norm())
    return grad / 2 if "--faulty" in sys.argv else None


def watch(module, args, output):
    output.register_hook(log_size)


dist.init_process_group("gloo")
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=40, use_cache=False, **sizes))
model.model.layers[1].mlp.register_forward_hook(watch)
mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
for part in (*model.model.layers, model):
    fully_shard(part, mesh=mesh, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(1 + dist.get_rank())
for _ in range(6):
    for micro_batch in range(2):
        model.set_requires_gradient_sync(micro_batch == 1)
        tokens = torch.randint(40, (2, 8))
        (model(tokens, labels=tokens).loss / 2).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
