"""Shows, with nothing of ours, which lookups add up their gradient in bfloat16.

Half of 8,192 indices are the same. It prints that row's error against float64. A GPU needs liger-kernel.
"""

import torch
from torch.nn import functional

LOOKUPS = {
    "table[index]": lambda table, index: table[index],
    "index_select": lambda table, index: table.index_select(0, index),
    "embedding": lambda table, index: functional.embedding(index, table),
}
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

    LOOKUPS["Liger's embedding"] = LigerEmbeddingFunction.apply

torch.manual_seed(0)
index = torch.randint(8000, (8192,), device=device)
index[::2] = 0
table = torch.randn(8000, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
for name, lookup in LOOKUPS.items():
    errors = []
    for cotangent in (torch.randn_like(table[index]), torch.ones_like(table[index])):
        (gradient,) = torch.autograd.grad(lookup(table, index), table, cotangent)
        truth = cotangent[index == 0].double().sum(0)
        errors.append(float((gradient[0] - truth).norm() / truth.norm()))
    print(
        f"{name} on {device}: off by {errors[0]:.1%} with a random grad_output, and {errors[1]:.1%} with ones"
    )
