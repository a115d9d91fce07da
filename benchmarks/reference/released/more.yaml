# More kernels for large sizes, beside those of current.yaml: mamba-ssm 2.3.2.post1, liger-kernel 0.8.7 and fla-core 0.6.2.

defaults:
  device: cuda
  dtypes: [bfloat16]
  checks: [reference]
  allow: [in-place]
  repeats: 1

x-tensors:
  - &hidden {shape: [512, 1024]}
  - &gain {shape: [1024], scale: 0.2, offset: 1}
  - &bias {shape: [1024], scale: 0.2}

ops:
  - name: mamba-rms-norm
    target: mamba_ops.py:rms_norm
    reference: plain.py:rms_norm
    inputs: {x: *hidden, weight: *gain}
  - name: mamba-layer-norm
    target: mamba_ops.py:layer_norm
    reference: plain.py:layer_norm
    inputs: {x: *hidden, weight: *gain, bias: *bias}
  - name: mamba-gated-rms-norm
    target: mamba_ops.py:gated_rms_norm
    reference: plain.py:gated_rms_norm
    inputs: {x: *hidden, gate: *hidden, weight: *gain}
  - name: mamba-swiglu
    target: mamba_ops.py:swiglu_of_halves
    reference: plain.py:swiglu_of_halves
    inputs: {both: *hidden}
  - name: liger-dyt
    target: liger_ops.py:dyt
    reference: plain.py:dyt
    inputs: {x: *hidden, alpha: {shape: [1], scale: 0.1, offset: 0.5}, weight: *gain, bias: *bias}
  - name: liger-embedding
    target: liger_ops.py:embedding
    reference: plain.py:embedding
    inputs: {table: {shape: [8000, 128]}, index: {shape: [4096], dtype: int64, high: 8000}}
  - name: fla-layer-norm
    target: fla_ops.py:layer_norm
    reference: plain.py:layer_norm
    inputs: {x: *hidden, weight: *gain, bias: *bias}
  - name: fla-token-shift
    target: fla_ops.py:token_shift
    reference: plain.py:token_shift
    inputs: {x: {shape: [2, 256, 1024]}}
