# Ops with a bug in one release that the next mended. run.py checks each under both.

defaults:
  device: cuda
  dtypes: [bfloat16]
  checks: [reference]
  allow: [in-place]
  repeats: 2

ops:
  # liger-kernel 0.5.8 scales every row by the first entry of the cotangent.
  - name: cross-entropy
    target: liger_ops.py:cross_entropy
    reference: plain.py:cross_entropy
    inputs:
      logits: {shape: [256, 1000], scale: 2}
      labels: {shape: [256], dtype: int64, high: 1000}
      reduction: none
  # liger-kernel 0.5.2 turns every sample by the angles of the first.
  - name: rope
    target: liger_ops.py:rope
    reference: plain.py:rope
    factory: factories.py:rope
    params: {batch: 2, time: 256, heads: 8, width: 64}
  # liger-kernel 0.5.3 counts its padding in the variance.
  - name: layer-norm
    target: liger_ops.py:layer_norm
    reference: plain.py:layer_norm
    inputs:
      x: {shape: [256, 10]}
      weight: {shape: [10], scale: 0.2, offset: 1}
      bias: {shape: [10], scale: 0.2}
  # fla-core 0.5.0 reads the cotangent as dense, whatever its strides.
  - name: short-convolution
    target: fla_0_5_ops.py:short_convolution
    reference: plain.py:short_convolution
    inputs:
      x: {shape: [2, 256, 64]}
      weight: {shape: [64, 4], scale: 0.5}
      bias: {shape: [64], scale: 0.2}
