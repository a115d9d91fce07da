# For one_check.py. In float32 the stock check fails, so the diagnosis includes a fix.
defaults: {device: cpu, repeats: 1, dtypes: [float32]}

x-loss: &loss
  target: everyday_ops.py:CrossEntropy
  inputs: {logits: {shape: [4, V]}, labels: {shape: [4], dtype: int64, init: randint, high: V}}
x-norm: &norm
  target: everyday_ops.py:rms_norm
  inputs: {x: {shape: [10, D]}, weight: {shape: [D]}}

ops:
  - name: conv-batch-norm
    target: everyday_ops.py:conv_and_batch_norm
    inputs: {x: {shape: [3, 2, 5, 5]}, weight: {shape: [3, 2, 3, 3]}, bias: {shape: [3]}}
  - name: encoder-layer
    target: torch.nn:TransformerEncoderLayer
    constructor: [8, 2, 16]
    inputs: {x: {shape: [4, 1, 8]}}
  - name: gated-scan
    target: everyday_ops.py:gated_scan
    inputs: {x: {shape: [16, 32]}, gate: {shape: [16, 32]}}
  - name: attention
    target: everyday_ops.py:attention
    inputs: {q: &heads {shape: [1, 2, 24, 16]}, k: *heads, v: *heads}
    dtypes: [float64]
  - name: numpy-layer
    target: ops.py:NumpyLayer
    inputs: {x: {shape: [16, 64]}, weight: {shape: [64, 48]}}
  - name: swiglu
    target: everyday_ops.py:SwiGLU
    inputs: {gate: {shape: [8, 384]}, up: {shape: [8, 384]}}
    dtypes: [float64]
  - name: outer-product
    target: torch:outer
    inputs: {a: {shape: [200]}, b: {shape: [200]}}
  # Each tenfold step crosses a change of method.
  - {<<: *norm, name: rms-norm-51, params: {D: 51}}
  - {<<: *norm, name: rms-norm-512, params: {D: 512}}
  - {<<: *norm, name: rms-norm-5120, params: {D: 5120}}
  - {<<: *loss, name: cross-entropy-500, params: {V: 500}}
  - {<<: *loss, name: cross-entropy-5000, params: {V: 5000}}
  - {<<: *loss, name: cross-entropy-50000, params: {V: 50000}}
