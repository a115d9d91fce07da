# The target is 30 s and 24 GB of GPU memory. One matrix of scores takes 2.1 GB in float64.

ops:
  - name: flash-attention-4096
    target: torch_ops.py:flash_attention
    reference: plain.py:causal_attention
    inputs: {q: &heads {shape: [2, 8, 4096, 64]}, k: *heads, v: *heads}
    device: cuda
    dtypes: [bfloat16]
    checks: [reference]
