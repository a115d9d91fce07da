"""FLA's gated linear recurrence (HGRN), with its reference."""

import torch
from fla.ops.hgrn import fused_recurrent_hgrn


def make_inputs(dtype, device):
    x, gate = torch.randn(2, 1, 8, 32, dtype=dtype, device=device)
    return [x.clone().requires_grad_(), torch.nn.functional.logsigmoid(gate).requires_grad_()]


def kernel(x, log_decay):
    return fused_recurrent_hgrn(x, log_decay)[0]


def reference(x, log_decay):
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(states[-1] * log_decay[:, step].exp() + x[:, step])
    return torch.stack(states, dim=1)
