# Gradient-check failures that people have reported, reproduced on real kernels.
# `expect` is compared with the diagnosis afterwards, and never informs it.

defaults:
  repeats: 3

ops:
  # DCNv2's own test. The gradient is right, yet about half of the seeds fail.
  - name: dcn-float32
    kernel: dcn
    params: {pad_h: 1, pad_w: 1}
    dtypes: [float32]
    eps: 1e-3
    atol: 1e-4
    rtol: 1e-2
    nondet_tol: 1e-5 # or "not reentrant" would come first on every seed; that is the next op
    repeats: 20
    expect: precision/kink

  # The same kernel in float64: "Backward is not reentrant".
  - name: dcn-atomics
    kernel: dcn
    params: {pad_h: 1, pad_w: 1}
    nondet_tol: 0
    expect: nondeterminism/reordering

  # The input gradient uses the height padding for both axes.
  - name: dcn-pad-swap
    kernel: dcn
    fault: pad-swap
    params: {batch: 1, pad_h: 1, pad_w: 0}
    nondet_tol: 1e-12
    expect: wrong-gradient/value

  # The forward adds into memory that nothing wrote.
  - name: dcn-empty-output
    kernel: dcn
    fault: empty-output
    params: {batch: 1}
    nondet_tol: 1e-12
    expect: memory/uninitialized

  # A plain += in place of atomicAdd. Stock gradcheck words it exactly as it words dcn-atomics.
  - name: dcn-race
    kernel: dcn
    fault: race
    device: cuda
    params: {pad_h: 1, pad_w: 1}
    expect: nondeterminism/race

  # im2col is launched with K times too many threads, for a kernel of K taps.
  - name: conv-overrun
    kernel: conv
    fault: surplus-threads
    params: {dims: 1, batch: 1, channels: 2, out_channels: 1, size: 4, kernel_size: 2, dilation: 2}
    expect: memory/out-of-bounds

  # The backward reads index -1, because the padding is less than the displacement.
  - name: correlation-padding
    kernel: correlation
    fault: short-padding
    params: {pad: 0, kernel_size: 3, max_displacement: 1}
    expect: memory/out-of-bounds

  # .sum().backward() sends one number with stride 0, and the backward reads it as a dense tensor.
  - name: correlation-strides
    kernel: correlation
    fault: dense-cotangent
    params: {pad: 0, kernel_size: 1, max_displacement: 1}
    expect: memory/out-of-bounds

  # An offset is kept in an int. It is right in every test, and strays once the output has 2^31 elements.
  - name: correlation-offsets
    kernel: correlation
    fault: int-offsets
    device: cuda # with about 18 GiB to spare
    params: {channels: 1, height: 4, width: 4, pad: 2, kernel_size: 1, max_displacement: 2}
    dtypes: [float32]
    eps: 1e-2
    atol: 1e-3
    repeats: 1
    case: large-index
    expect: memory/out-of-bounds

  # The kernels are launched on the default stream, whichever one torch is using.
  - name: conv-stream
    kernel: conv
    fault: default-stream
    device: cuda
    modes: [stream]
    repeats: 1
    expect: wrong-output/value

  # A bfloat16 kernel keeps a long sum in 16 bits. Its test passes at a tolerance that someone loosened.
  - name: rms-norm-sum
    target: gradcheck_cli.ops.bundled.rms_norm:NarrowSum
    reference: gradcheck_cli.ops.bundled.rms_norm:plain
    inputs:
      x: {shape: [384, 64]}
      weight: {shape: [64]}
    dtypes: [bfloat16]
    checks: [reference]
    repeats: 2
    expect: wrong-gradient/value

  # Plain torch: the second derivative of stft, then abs, is "not reentrant" on CUDA.
  - name: stft-abs
    target: gradcheck_cli.ops.bundled.stft:stft_abs
    inputs:
      signal: {shape: [2, 250]}
    checks: [gradgradcheck]
    device: cuda
    expect: nondeterminism/reordering
