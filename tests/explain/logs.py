"""Short logs in the formats of tools that the tests cannot run. The ops and figures are invented."""

MISMATCH = "GradcheckError: Jacobian mismatch for output 0 with respect to input 1,\n"
NOT_REENTRANT = (
    "RuntimeError: Backward is not reentrant, i.e., running backward with same input and grad_output "
    "multiple times gives different values, although analytical gradient matches numerical gradient\n"
)
WARNING = (
    "gradcheck.py:900: UserWarning: Input #0 requires gradient and is not a double precision floating point "
    "or complex.\n"
)
AGREEING = f"""{WARNING}Traceback (most recent call last):
  File "check.py", line 9, in <module>
    gradcheck(Warp.apply, (image, flow), eps=1e-3, atol=1e-4, rtol=1e-2)
{MISMATCH}numerical:tensor([[ 0.3121,  0.0000,  ...,  0.0000],
        ...,
        [ 0.0000,  0.0000,  ..., -0.7716]], device='cuda:0')
analytical:tensor([[ 0.3121,  0.0000,  ...,  0.0000],
        ...,
        [ 0.0000,  0.0000,  ..., -0.7716]], device='cuda:0')
"""
HALVED = f"""{MISMATCH}numerical:tensor([[0.8244, 0.0000, 0.1190],
        [0.0000, -0.4402, 0.6018]], dtype=torch.float64)
analytical:tensor([[0.4122, 0.0000, 0.0595],
        [0.0000, -0.2201, 0.3009]], dtype=torch.float64)
"""
CAFFE2 = """Falsifying example: test_pool(self=<PoolTest testMethod=test_pool>, stride=2, size=5, pad=True)
Failed. [idx, grad, grad_estimate] are:
[[ 1.          0.71204411 -0.10293817]
 [ 4.         -0.33019283  0.52918273]
 [ 9.          0.09182736  0.88127364]]
AssertionError: Gradient check failed for input X
"""
CAFFE = "".join(
    f"""test_gradient_check_util.hpp:175: Failure
The difference between computed_gradient and estimated_gradient is {2 * value}, which exceeds threshold_ * scale, where
computed_gradient evaluates to {-value},
estimated_gradient evaluates to {value}, and
threshold_ * scale evaluates to 0.01.
"""  # noqa: E501
    for value in (0.3125, 0.7734, 1.4219)
)
OLDEST_TORCH = """RuntimeError: for output no. 0,
 numerical:(
1.00000e-02 *
 17.8814
 44.7035
 -8.9407
[torch.FloatTensor of size 3x1]
,)
analytical:(
 0.1702
 0.4551
-0.0933
[torch.FloatTensor of size 3x1]
,)
"""
JAX = """    check_grads(soft_clip, (x,), order=1)
AssertionError:
Not equal to tolerance rtol=0.002, atol=0.002
VJP cotangent projection
Mismatched elements: 1 / 1 (100%)
 ACTUAL: array(1.204411, dtype=float32)
 DESIRED: array(1.211084, dtype=float32)
"""
CHAINER = """AssertionError: check_backward failed (eps=0.001 atol=0.0005 rtol=0.005)
inputs[0]:
[0.25 0.5]
gradients (numeric):  -2.41873645
gradients (backward): 2.41871122

x: numeric gradient, y: backward gradient
Not equal to tolerance rtol=0.005, atol=0.0005
"""
MXNET = """    check_numeric_gradient(net, data, numeric_eps=1e-3, rtol=0.01, atol=1e-4)
Items are not equal:
Error 1.310000 exceeds tolerance rtol=0.010000, atol=0.000100.  Location of maximum error:(1,), a=0.811020, b=0.800400
 NUMERICAL_data: array([0.20110, 0.81102], dtype=float32)
 BACKWARD_data: array([0.20090, 0.80040], dtype=float32)
"""  # noqa: E501
PADDLE = (
    "AssertionError: Operator warp error, Gradient Check On Place(gpu:0) variable X (shape: (2, 5), dtype: "
    "float32) max gradient diff 6.100000e-03 over limit 5.000000e-03, the first error element is 3, "
    "expected 2.012200e-01, but got 2.000000e-01.\n"
)
SANITIZER = """========= COMPUTE-SANITIZER
========= Invalid __global__ write of size 4 bytes
=========     at scatter_rows(float *, int)+0x90 in scatter.cu:41
=========     by thread (7,0,0) in block (1,0,0)
=========     Address 0x7f00aa000400 is out of bounds
========= Program hit cudaErrorLaunchFailure (error 719) due to "unspecified launch failure"
RuntimeError: CUDA error: an illegal memory access was encountered
Aborted (core dumped)
"""
ONE_ELEMENT = """assert_close(v_scales, _v_scales, rtol=0.05, atol=0.1)
AssertionError: Tensor-likes are not close!

Mismatched elements: 1 / 300000 (0.0%)
Greatest absolute difference: 0.4173583984375 at index (7011, 1) (up to 0.1 allowed)
Greatest relative difference: 2.2031 at index (7011, 1) (up to 0.05 allowed)
"""
MOST_ELEMENTS = """My gradients are off:
Mismatched elements: 57016 / 65536 (87.0%)
Greatest absolute difference: 0.93701171875 at index (1, 0, 33, 8) (up to 0.01 allowed)
Greatest relative difference: inf at index (0, 0, 5, 60) (up to 0.0 allowed)
"""
LISTED_ENTRIES = """assert_verbose_allclose(fused.weight.grad, plain.weight.grad, atol=1e-3, rtol=1e-2)
AssertionError: Number of mismatched elements: 511
Mismatch at index (0,): tensor1[(0,)] = 0.4140625, tensor2[(0,)] = 0.828125
Mismatch at index (1,): tensor1[(1,)] = -1.2109375, tensor2[(1,)] = -2.421875
Mismatch at index (2,): tensor1[(2,)] = 0.0908203125, tensor2[(2,)] = 0.181640625
... and 508 more mismatched elements.
"""
RATIOS = """  o diff: 0.003906 ratio: 0.003312
 dq diff: 0.015625 ratio: 0.004107
 dk diff: 2.718750 ratio: 0.412009
 dv diff: 0.007812 ratio: 0.003870
"""
BOUND = """assert (dk - dk_ref).abs().max().item() <= 2 * (dk_pt - dk_ref).abs().max().item() + 1e-4
AssertionError: assert 3.40625 <= ((2 * 0.015625) + 0.0001)
"""

# Each text, with the symptom and the verdict of the one failure that it holds.
KNOWN = {
    "agreeing": (AGREEING, "jacobian-mismatch", "precision/kink"),
    "halved": (HALVED, "jacobian-mismatch", "wrong-gradient/value"),
    "bare mismatch": (MISMATCH, "jacobian-mismatch", "inconclusive"),
    "warning and mismatch": (WARNING + MISMATCH, "jacobian-mismatch", "precision"),
    "headless": (HALVED.removeprefix(MISMATCH), "jacobian-mismatch", "wrong-gradient/value"),
    "oldest torch": (OLDEST_TORCH, "jacobian-mismatch", "precision/roundoff"),
    "failed launch": (
        "error in warp_backward: invalid configuration argument\n" + HALVED,
        "jacobian-mismatch", "error/launch",
    ),
    "fast mode alone": (
        MISMATCH + "Fast gradcheck failed but element-wise differences are small.",
        "jacobian-mismatch", "precision",
    ),
    "not reentrant": (NOT_REENTRANT, "not-reentrant", "nondeterminism"),
    "caffe2": (CAFFE2, "jacobian-mismatch", "wrong-gradient/value"),
    "caffe": (CAFFE, "jacobian-mismatch", "wrong-gradient/value"),
    "jax": (JAX, "jacobian-mismatch", "precision"),
    "jax, primal": (JAX.replace("cotangent projection", "primal"), "not-reentrant", "inconclusive"),
    "chainer": (CHAINER, "jacobian-mismatch", "wrong-gradient/value"),
    "mxnet": (MXNET, "jacobian-mismatch", "precision"),
    "paddle": (PADDLE, "jacobian-mismatch", "precision"),
    "tensorflow": (
        "FAIL: testGradient\nAssertionError: 0.00013 not less than 0.0001", "jacobian-mismatch", "precision"
    ),
    "tensorflow, far off": (
        "FAIL: testGradient\nAssertionError: 3.5 not less than 0.0001", "jacobian-mismatch", "inconclusive"
    ),
    "assert_close": (
        "assert_close(x.grad, plain.grad)\nAssertionError: Tensor-likes are not close!\n"
        "Mismatched elements: 9 / 10 (90.0%)\n"
        "Greatest absolute difference: 2.5 at index (1,) (up to 1e-05 allowed)",
        "jacobian-mismatch", "wrong-gradient/value",
    ),
    "one element": (ONE_ELEMENT, "jacobian-mismatch", "precision"),
    "most elements": (MOST_ELEMENTS, "jacobian-mismatch", "wrong-gradient/value"),
    "listed entries": (LISTED_ENTRIES, "jacobian-mismatch", "wrong-gradient/value"),
    "ratios": (RATIOS, "jacobian-mismatch", "wrong-gradient/value"),
    "bound": (BOUND, "jacobian-mismatch", "wrong-gradient/value"),
    "null pointer": (SANITIZER.replace("0x7f00aa000400", "0x0"), "illegal-access", "memory/crash"),
    "sanitizer": (SANITIZER, "illegal-access", "memory/out-of-bounds"),
    "sanitizer, misaligned": (
        SANITIZER.replace("out of bounds", "misaligned"), "illegal-access", "memory/misaligned"
    ),
    "initcheck": (
        "========= Uninitialized __global__ memory read of size 8 bytes",
        "illegal-access", "memory/uninitialized",
    ),
    "racecheck": (
        "========= Error: Race reported between Write access at reduce+0x50",
        "not-reentrant", "nondeterminism/race",
    ),
    "hip": ("HIP error: an illegal memory access was encountered", "illegal-access", "memory/out-of-bounds"),
    "rocm": ("Memory access fault by GPU node-1.\nSIGABRT", "illegal-access", "memory/out-of-bounds"),
    "device assert": (
        "gather.cu:9: block: [0,0,0], thread: [3,0,0] Assertion `i < n` failed.\n"
        "gather.cu:9: block: [0,0,0], thread: [4,0,0] Assertion `i < n` failed.\n"
        "RuntimeError: CUDA error: device-side assert triggered",
        "device-assert", "error/device-assert",
    ),
    "triton": ("OutOfResources: out of resource: shared memory, Required: 131072", "crash", "error/launch"),
    "asan": (
        "==71==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x60",
        "illegal-access", "memory/out-of-bounds",
    ),
    "glibc": ("free(): invalid next size (fast)\nAborted (core dumped)", "crash", "memory/out-of-bounds"),
    "nan output": ("func_out = (tensor(nan, dtype=torch.float64),)", "non-finite", "error/domain"),
    "segfault": ("Fatal Python error: Segmentation fault", "crash", "memory/crash"),
    "windows": ("Windows fatal exception: access violation", "crash", "memory/crash"),
    "openmp": ("OMP: Error #15: Initializing libomp\nAbort trap: 6", "crash", "error/exception"),
    "gpu full": ("torch.OutOfMemoryError: CUDA out of memory.", "out-of-memory", "error/out-of-memory"),
}  # fmt: skip
