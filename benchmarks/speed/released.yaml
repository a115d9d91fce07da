# Released Triton kernels, for packages.py. They need liger-kernel and fla-core.

defaults:
  device: cuda
  dtypes: [float32]
  eps: 1e-2
  atol: 1e-3
  rtol: 1e-2

ops:
  - name: liger
    target: released_liger.py:kernel
    reference: released_liger.py:reference
    factory: released_liger.py:make_inputs
  - name: fla
    target: released_fla.py:kernel
    reference: released_fla.py:reference
    factory: released_fla.py:make_inputs
