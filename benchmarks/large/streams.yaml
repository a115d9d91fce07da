# Torch's and torchvision's operators on a side stream, and an op that hands its work to the default one.

defaults:
  device: cuda
  modes: [stream]
  nondet_tol: 1e-9
  repeats: 1

ops:
  - name: deform-conv2d
    target: torchvision.ops:deform_conv2d
    inputs:
      input: {shape: [1, 2, 4, 4]}
      offset: {shape: [1, 8, 3, 3], scale: 0.3}
      weight: {shape: [2, 2, 2, 2]}
  - name: roi-align
    target: torchvision.ops:roi_align
    inputs:
      input: {shape: [1, 2, 5, 5]}
      boxes: {values: [[0, 0.3, 0.6, 3.2, 3.9]], requires_grad: false}
      output_size: 2
  - name: conv2d
    target: torch:conv2d
    inputs: {input: {shape: [1, 2, 4, 4]}, weight: {shape: [2, 2, 2, 2]}}
  - name: own-stream
    target: stream_ops.py:OnOtherStream
    inputs: {x: {shape: [4, 6]}, fault: {literal: null}}
  - name: no-wait-before
    target: stream_ops.py:OnOtherStream
    inputs: {x: {shape: [4, 6]}, fault: before}
    expect: wrong-output/value
  - name: no-wait-after
    target: stream_ops.py:OnOtherStream
    inputs: {x: {shape: [4, 6]}, fault: after}
    expect: wrong-output/value
  - name: backward-only
    target: stream_ops.py:OnOtherStream
    inputs: {x: {shape: [4, 6]}, fault: backward}
    expect: wrong-gradient/value
