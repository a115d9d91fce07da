# The ops of targets.py. by_hand.py reads this too, so each op spells out its dtype and device.

x-kernel: &kernel {device: cuda, dtypes: [bfloat16], checks: [reference], allow: [in-place]}
x-stock: &stock {device: cpu, dtypes: [float32], repeats: 1}
x-sine: &sine {device: cpu, repeats: 2, inputs: {x: {shape: [4000000], init: uniform, low: -1, high: 1}}}
x-tensors:
  - &hidden {shape: [64, 256]}
  - &channels {shape: [256]}
  - &heads {shape: [1, 128, 2, 64]}

ops:
  - <<: *kernel
    name: large-norm
    target: liger_kernels.py:rms_norm
    reference: liger_kernels.py:plain_rms_norm
    inputs: {x: {shape: [4, 1024, 4096]}, weight: {shape: [4096]}}

  - <<: *kernel
    name: rms-norm
    target: liger_kernels.py:rms_norm
    reference: liger_kernels.py:plain_rms_norm
    inputs: {x: *hidden, weight: *channels}
  - <<: *kernel
    name: add-rms-norm
    target: liger_kernels.py:add_rms_norm
    reference: liger_kernels.py:plain_add_rms_norm
    inputs: {x: *hidden, residual: *hidden, weight: *channels}
  - <<: *kernel
    name: layer-norm
    target: liger_kernels.py:layer_norm
    reference: liger_kernels.py:plain_layer_norm
    inputs: {x: *hidden, weight: *channels, bias: *channels}
  - <<: *kernel
    name: poly-norm
    target: liger_kernels.py:poly_norm
    reference: liger_kernels.py:plain_poly_norm
    inputs: {x: *hidden, weights: {shape: [3]}, bias: {shape: []}}
  - <<: *kernel
    name: swiglu
    target: liger_kernels.py:swiglu
    reference: liger_kernels.py:plain_swiglu
    inputs: {gate: *hidden, x: *hidden}
  - <<: *kernel
    name: geglu
    target: liger_kernels.py:geglu
    reference: liger_kernels.py:plain_geglu
    inputs: {gate: *hidden, x: *hidden}
  - <<: *kernel
    name: relu-squared
    target: liger_kernels.py:relu_squared
    reference: liger_kernels.py:plain_relu_squared
    inputs: {x: *hidden}
  - <<: *kernel
    name: softmax
    target: liger_kernels.py:softmax
    reference: liger_kernels.py:plain_softmax
    inputs: {x: *hidden}

  - <<: *kernel
    name: autotuned
    target: fla_kernels.py:gated_linear_attention
    reference: fla_kernels.py:plain_gated_linear_attention
    inputs: {q: *heads, k: *heads, v: *heads, log_decay: {<<: *heads, init: uniform, low: -0.5, high: 0}}

  - <<: *stock
    name: recurrence
    target: everyday_ops.py:gated_scan
    inputs: {x: {shape: [50, 50]}, gate: {shape: [50, 50]}}
  - <<: *stock
    name: encoder-layer
    target: torch.nn:TransformerEncoderLayer
    constructor: [16, 2, 32]
    inputs: {x: {shape: [4, 2, 16]}}

  - {<<: *sine, name: sine, target: "torch:sin"}
  - {<<: *sine, name: sine-one-off, target: "ops.py:OneElementOff"}
