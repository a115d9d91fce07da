"""FLA's chunked gated linear attention, whose kernels autotune, and the recurrence that it computes."""

import torch
from fla.ops.gla import chunk_gla


def gated_linear_attention(q, k, v, log_decay):
    return chunk_gla(q, k, v, log_decay)[0]


def plain_gated_linear_attention(q, k, v, log_decay):
    """Each is (batch, time, heads, width)."""
    updates, decays = (k[..., None] * v[..., None, :]).unbind(1), log_decay.exp()[..., None].unbind(1)
    memories = [updates[0]]
    for update, decay in zip(updates[1:], decays[1:], strict=True):
        memories.append(decay * memories[-1] + update)
    return (q[..., None] * torch.stack(memories, 1)).sum(-2) * q.shape[-1] ** -0.5
