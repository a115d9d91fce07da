# Ops that need a GPU. The labels are model-labelled, and follow from how each op is written.

defaults:
  device: cuda
  repeats: 3

x-gather: &gather
  target: triton_ops.py:pooled_gather
  inputs:
    table: {shape: [6]}
    index: {shape: [4096], dtype: int64, init: randint, high: 6}
    weights: {shape: [4096], requires_grad: false}

ops:
  - name: triton-atomics
    <<: *gather
    kwargs: {atomic: true}
    expect: nondeterminism/reordering

  - name: triton-race
    <<: *gather
    kwargs: {atomic: false}
    expect: nondeterminism/race

  - name: tf32-product
    target: ops.py:torch.matmul
    inputs: {x: {shape: [16, 32]}, weight: {shape: [32, 16]}}
    dtypes: [float32]
    eps: 1e-3
    atol: 1e-2
    rtol: 1e-2
    expect: precision/downcast

  - name: sync-in-forward
    target: ops.py:cube_with_a_sync
    inputs: {x: {shape: [200]}}
    expect: pass

  - name: default-stream
    target: ops.py:cube_on_the_default_stream
    inputs: {x: {shape: [200]}}
    expect: pass

  - name: shared-scratch
    target: ops.py:cube_through_shared_scratch
    inputs: {x: {shape: [200]}}
    expect: pass

  - name: thread-local-gain
    target: ops.py:ScaledByThread
    inputs: {x: {shape: [200]}}
    expect: wrong-gradient/contract
