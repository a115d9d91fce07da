# Kernels of liger-kernel 0.8.7, fla-core 0.6.2 and torch. The slowest to check come first.

defaults:
  device: cuda
  dtypes: [bfloat16]
  checks: [reference]
  allow: [in-place]
  repeats: 2

x-tensors:
  - &hidden {shape: [512, 1024]}
  - &gain {shape: [1024], scale: 0.2, offset: 1}
  - &bias {shape: [1024], scale: 0.2}
  - &logits {shape: [256, 8000], scale: 2}
  - &labels {shape: [256], dtype: int64, high: 8000}
  - &heads {shape: [2, 4, 512, 64]}

ops:
  - name: fla-gla
    target: fla_ops.py:gated_linear_attention
    reference: plain.py:gated_linear_attention
    factory: factories.py:recurrence
    params: {count: 3, shape: [[2, 48, 4, 64]]}
  - name: fla-hgrn
    target: fla_ops.py:hgrn
    reference: plain.py:hgrn
    factory: factories.py:recurrence
    params: {count: 1, shape: [[2, 48, 1024]]}
  - name: fla-short-convolution
    target: fla_ops.py:short_convolution
    reference: plain.py:short_convolution
    inputs: {x: {shape: [2, 256, 1024]}, weight: {shape: [1024, 4], scale: 0.5}, bias: *bias}
  - name: fla-rms-norm
    target: fla_ops.py:rms_norm
    reference: plain.py:rms_norm
    inputs: {x: *hidden, weight: *gain}
  - name: fla-gated-rms-norm
    target: fla_ops.py:gated_rms_norm
    reference: plain.py:gated_rms_norm
    inputs: {x: *hidden, gate: *hidden, weight: *gain}
  - name: fla-l2-norm
    target: fla_ops.py:l2_norm
    reference: plain.py:l2_norm
    inputs: {x: *heads}
  - name: fla-swiglu
    target: fla_ops.py:swiglu
    reference: plain.py:swiglu
    inputs: {gate: *hidden, x: *hidden}
  - name: fla-cross-entropy
    target: fla_ops.py:token_losses
    reference: plain.py:token_losses
    inputs: {logits: *logits, labels: *labels}

  - name: torch-flash-attention
    target: torch_ops.py:flash_attention
    reference: plain.py:causal_attention
    inputs: {q: *heads, k: *heads, v: *heads}
  - name: torch-cudnn-attention
    expect: wrong-gradient/contract  # in torch 2.11, a cotangent of None gives a gradient that is not zero
    target: torch_ops.py:cudnn_attention
    reference: plain.py:causal_attention
    inputs: {q: *heads, k: *heads, v: *heads}

  - name: liger-linear-cross-entropy
    expect: wrong-gradient/contract  # see explore.yaml
    target: liger_ops.py:linear_cross_entropy
    reference: plain.py:linear_cross_entropy
    inputs: {x: {shape: [256, 1024]}, weight: {shape: [8000, 1024], scale: 0.05}, labels: *labels}
  - name: liger-cross-entropy
    expect: wrong-gradient/contract  # logits that are not contiguous get a wrong gradient
    target: liger_ops.py:cross_entropy
    reference: plain.py:cross_entropy
    inputs: {logits: *logits, labels: *labels, reduction: mean}
  - name: liger-kl-divergence
    target: liger_ops.py:kl_divergence
    reference: plain.py:kl_divergence
    factory: factories.py:distributions
    params: {rows: 256, classes: 8000}
  - name: liger-rope
    target: liger_ops.py:rope
    reference: plain.py:rope
    factory: factories.py:rope
    params: {batch: 2, time: 256, heads: 8, width: 64}
  - name: liger-rms-norm
    target: liger_ops.py:rms_norm
    reference: plain.py:rms_norm
    inputs: {x: *hidden, weight: *gain}
  - name: liger-add-rms-norm
    target: liger_ops.py:add_rms_norm
    reference: plain.py:add_rms_norm
    inputs: {x: *hidden, residual: *hidden, weight: *gain}
  - name: liger-layer-norm
    target: liger_ops.py:layer_norm
    reference: plain.py:layer_norm
    inputs: {x: *hidden, weight: *gain, bias: *bias}
  - name: liger-poly-norm
    target: liger_ops.py:poly_norm
    reference: plain.py:poly_norm
    inputs: {x: *hidden, weights: {shape: [3], scale: 0.1, offset: 0.3}, bias: {shape: []}}
  - name: liger-swiglu
    target: liger_ops.py:swiglu
    reference: plain.py:swiglu
    inputs: {gate: *hidden, x: *hidden}
  - name: liger-geglu
    target: liger_ops.py:geglu
    reference: plain.py:geglu
    inputs: {gate: *hidden, x: *hidden}
  - name: liger-relu-squared
    target: liger_ops.py:relu_squared
    reference: plain.py:relu_squared
    inputs: {x: *hidden}
  - name: liger-softmax
    target: liger_ops.py:softmax
    reference: plain.py:softmax
    inputs: {x: *hidden}
  - name: liger-group-norm
    target: liger_ops.py:group_norm
    reference: plain.py:group_norm
    inputs: {x: {shape: [4, 1024, 64]}, weight: *gain, bias: *bias, groups: 32}
