"""Transformers' Trainer on a tiny mixture of experts, with a loss that never holds all the logits."""

import sys

import torch
import torch.nn.functional as F
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        ctx.save_for_backward(hidden, weight, labels)
        chunks = zip(hidden.split(8), labels.split(8), strict=True)
        return sum(F.cross_entropy(h @ weight.T, y, reduction="sum") for h, y in chunks) / (labels >= 0).sum()

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, labels = ctx.saved_tensors
        counted = len(labels) if "--faulty" in sys.argv else (labels >= 0).sum()
        error = (hidden @ weight.T).softmax(-1) - F.one_hot(labels.clamp(min=0), len(weight))
        error = error * (labels >= 0)[:, None] * grad / counted
        return error @ weight, error.T @ hidden, None


class ChunkedTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        hidden = model.model(inputs["input_ids"]).last_hidden_state
        return ChunkedLoss.apply(hidden.flatten(0, 1), model.lm_head.weight, inputs["labels"].flatten())


torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = MixtralForCausalLM(MixtralConfig(vocab_size=30, num_key_value_heads=1, num_local_experts=4, **sizes))
rows = torch.randint(30, (64, 12))
data = [{"input_ids": row, "labels": row.roll(-1).masked_fill(torch.arange(12) < 2, -100)} for row in rows]
batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 8}
arguments = TrainingArguments("output", use_cpu=True, save_strategy="no", report_to=[], **batches)
ChunkedTrainer(model, arguments, train_dataset=data).train()
