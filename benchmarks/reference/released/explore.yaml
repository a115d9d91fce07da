# liger-kernel 0.8.7 is right on these inputs. With x frozen, it gives the weight no gradient.

ops:
  - name: linear-cross-entropy
    target: liger_ops.py:linear_cross_entropy
    reference: plain.py:linear_cross_entropy
    inputs:
      x: {shape: [48, 256]}
      weight: {shape: [200, 256], scale: 0.1}
      labels: {shape: [48], dtype: int64, high: 200}
    device: cuda
    dtypes: [bfloat16]
    checks: [reference]
    allow: [in-place]
    repeats: 2
    explore: true
