# With reference/released/current.yaml: mamba-ssm 2.3.2.post1, liger-kernel 0.8.7 and fla-core 0.6.2.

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
    target: more_ops.py:mamba_rms_norm
    reference: more_ops.py:plain.rms_norm
    inputs: {x: *hidden, weight: *gain}
  - name: mamba-layer-norm
    target: more_ops.py:mamba_layer_norm
    reference: more_ops.py:plain.layer_norm
    inputs: {x: *hidden, weight: *gain, bias: *bias}
  - name: mamba-gated-rms-norm
    target: more_ops.py:mamba_gated_rms_norm
    reference: more_ops.py:plain.gated_rms_norm
    inputs: {x: *hidden, gate: *hidden, weight: *gain}
  - name: mamba-swiglu
    target: more_ops.py:mamba_swiglu
    reference: more_ops.py:swiglu_of_halves
    inputs: {both: *hidden}
  - name: liger-dyt
    target: more_ops.py:liger_dyt
    reference: more_ops.py:dyt
    inputs: {x: *hidden, alpha: {shape: [1], scale: 0.1, offset: 0.5}, weight: *gain, bias: *bias}
  - name: fla-layer-norm
    target: more_ops.py:fla_layer_norm
    reference: more_ops.py:plain.layer_norm
    inputs: {x: *hidden, weight: *gain, bias: *bias}
  - name: fla-token-shift
    target: more_ops.py:fla_token_shift
    reference: more_ops.py:token_shift
    inputs: {x: {shape: [2, 256, 1024]}}
