"""Trains a Llama of 134 million parameters on Liger's kernels. Needs liger-kernel 0.8.7."""

import time

import torch
import torch.nn.functional as F
from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import nn


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return LigerRMSNormFunction.apply(x, self.weight, 1e-6)


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x, cos, sin):
        projections = (self.query, self.key, self.value)
        q, k, v = (project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for project in projections)
        q, k = LigerRopeFunction.apply(q, k, cos, sin)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, width * 8 // 3, bias=False) for _ in range(2))
        self.down = nn.Linear(width * 8 // 3, width, bias=False)

    def forward(self, x):
        return self.down(LigerSiLUMulFunction.apply(self.gate(x), self.up(x)))


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.attention_norm, self.attention = Norm(width), Attention(width, heads)
        self.mlp_norm, self.mlp = Norm(width), FeedForward(width)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, vocabulary, width, heads, layers, length):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.norm = Norm(width)
        angles = torch.arange(length)[:, None] / 10_000 ** (
            torch.arange(0, width // heads, 2) * heads / width
        )
        self.register_buffer("cos", angles.repeat(1, 2).cos()[None])
        self.register_buffer("sin", angles.repeat(1, 2).sin()[None])

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        hidden = self.norm(x).flatten(0, 1)
        return LigerFusedLinearCrossEntropyFunction.apply(hidden, self.head.weight, labels.flatten())[0]


def main():
    device, dtype = "cuda", torch.bfloat16
    batch, length, vocabulary = 16, 1024, 32_000
    width, heads, layers = 768, 12, 12
    torch.manual_seed(0)
    with torch.device(device):
        model = Llama(vocabulary, width, heads, layers, length).to(dtype)
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    frequencies = 1 / torch.arange(1, vocabulary + 1, device=device)  # Zipf's law
    start = time.monotonic()
    for step in range(1, 31):
        text = frequencies.multinomial(batch * (length + 1), replacement=True).view(batch, -1)
        loss = model(text[:, :-1], text[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, 2, 10, 20):
            print(f"step {step}: loss {loss.item():.4f} after {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    main()
