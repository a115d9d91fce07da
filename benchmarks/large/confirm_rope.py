"""Shows, with nothing of ours, whether Liger's RoPE is right on a batch of sequences of one token.

`contiguous` ignores the stride of an axis of length 1, and the kernel takes that stride for its rows'.
"""

import sys
from importlib import import_module
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "reference" / "released"))
factories, liger, plain = map(import_module, ("factories", "liger_ops", "plain"))


def results(rope, q, k, *tables, cotangent):
    q = q.detach().requires_grad_()
    output, _ = rope(q.clone(), k.clone(), *tables)
    return output.detach().clone(), *torch.autograd.grad(output, q, cotangent.clone())


for batch, time in ((2, 2), (1, 1), (2, 1)):
    inputs = factories.rope(torch.float32, "cuda", batch, time, heads=8, width=64)
    cotangent = torch.randn(inputs[0].shape, device="cuda")
    got, right = (results(rope, *inputs, cotangent=cotangent) for rope in (liger.rope, plain.rope))
    output, gradient = (float((a - b).norm() / b.norm()) for a, b in zip(got, right, strict=True))
    print(
        f"batch {batch}, length {time}: the output is off by {output:.0%}, and q's gradient by {gradient:.0%}"
    )
