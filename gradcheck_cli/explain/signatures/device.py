"""Faults on a GPU, as CUDA, ROCm, Triton and NVIDIA's sanitizers report them."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.signatures.host import read_address
from gradcheck_cli.explain.signatures.signature import Signature

_LOCATE = (
    "A GPU fault surfaces at a later call, so the traceback may blame the wrong op. Rerun with "
    "CUDA_LAUNCH_BLOCKING=1 (AMD_SERIALIZE_KERNEL=3 on ROCm) to find the kernel."
)
# Markdown takes the underscores of __global__ for bold type.
_ACCESS = r"_{0,2}(?:global|shared|local)_{0,2} (?:read|write|atomic)"

LAUNCH = Signature(
    "crash", "A kernel failed to launch.",
    (
        "too many resources requested for launch",
        "invalid configuration argument",
        "no kernel image is available",
        "invalid device function",
        "ptx was compiled with an unsupported toolchain",
        "out of resource: (?:shared memory|threads|registers)",
        "driver version is insufficient for cuda runtime",
        "error(?:launchoutofresources|invalidconfiguration|nokernelimagefordevice|nobinaryforgpu)",
        "cuda_error_(?:launch_out_of_resources|no_binary_for_gpu)",
        r"error in \w{1,80}: invalid argument",
        "cuda error: invalid argument",
        r"triton error \[\w{3,4}\]: (?:code: 1, \w{1,10}: )?invalid argument",
    ),
    Guess("error", "launch", "medium", "The kernel never ran, so its outputs say nothing of the gradient."),
)  # fmt: skip

SIGNATURES = (
    Signature(
        "illegal-access", "A sanitizer caught a kernel outside its memory.",
        (rf"invalid {_ACCESS}(?!.{{0,1500}}? is misaligned)", "out-of-range shared or local address"),
        Guess(
            "memory", "out-of-bounds", "high", "The sanitizer checked this address against the allocations.",
            step="Build with -lineinfo, so that the sanitizer names the line.",
        ),
        traces=(
            "bytes (?:after|before) the nearest allocation",
            r"address 0x\w{1,16} is out of bounds",
            r"access (?:to|at) 0x\w{1,16} is out of bounds",
        ),
        interpreter=read_address,
        names_source=True,
    ),
    Signature(
        "illegal-access", "A kernel made a misaligned access.",
        (
            rf"invalid {_ACCESS}(?=.{{0,1500}}? is misaligned)",
            "misaligned (?:shared or local )?address",
            "errormisalignedaddress",
            "cuda_error_misaligned_address",
        ),
        Guess("memory", "misaligned", "high", "The GPU refused the address.", step=_LOCATE),
    ),
    Signature(
        "illegal-access", "A kernel read memory that nothing had written.",
        ("uninitialized _{0,2}(?:global|shared)_{0,2} memory read",),
        Guess("memory", "uninitialized", "medium", "initcheck saw the read; the value may go unused."),
        names_source=True,
    ),
    Signature(
        "not-reentrant", "A sanitizer found threads that are not synchronised.",
        (
            "race reported between",
            r"hazard detected at _{0,2}shared",
            r"racecheck summary: [1-9]",
            "barrier error detected",
            "threadsanitizer: data race",
        ),
        Guess("nondeterminism", "race", "medium", "The result depends on which thread gets there first."),
        names_source=True,
    ),
    Signature(
        "illegal-access", "A kernel touched memory that is not mapped.",
        (
            "illegal memory access",
            "memory access fault by gpu",
            "errorillegaladdress",
            "cuda_error_illegal_address",
            "warp (?:illegal address|out-of-range address|mmu fault)",
            "hsa_status_error_memory_(?:aperture_violation|fault)",
            "memory exception on virtual address",
            "segmentation fault from gpu",
        ),
        Guess(
            "memory", "out-of-bounds", "high",
            "No tolerance or dtype causes this: an index, a stride or a pointer is wrong.", step=_LOCATE,
        ),
        interpreter=read_address,
        vague=True,
    ),
    Signature(
        "device-assert", "An assertion failed inside a kernel.",
        (
            "device-side assert(?:ion)? triggered",
            r"thread: \[\d{1,4}, ?\d{1,4}, ?\d{1,4}\],? assertion",
            "cudaerrorassert",
            "cuda_error_assert",
            "device-side assertion .{1,200}? failed",
        ),
        Guess(
            "error", "device-assert", "medium",
            "The kernel checked its input and stopped, most often over an index out of range.", ("memory",),
        ),
        in_runs=True,
    ),
    Signature(
        "illegal-access", "A kernel died while it ran.",
        (
            "unspecified launch failure",
            "cuda_error_launch_failed",
            "errorlaunchfailure",
            "an illegal instruction was encountered",
            "hsa_status_error_exception",
        ),
        Guess(
            "memory", "out-of-bounds", "low",
            "This is most often a stray access, but a driver or the hardware can cause it too.",
            ("error",), _LOCATE,
        ),
        vague=True,
    ),
    Signature(
        "crash", "A call into a GPU library failed.",
        ("_status_(?:execution_failed|mapping_error|internal_error)",),
        Guess(
            "inconclusive", None, "low",
            "cuBLAS and cuDNN report this after an earlier kernel's fault, and when memory runs short.",
            ("memory", "error"), _LOCATE,
        ),
        needs="grad|backward",
        vague=True,
    ),
    Signature(
        "crash", "A kernel ran until the driver stopped it.",
        ("the launch timed out and was terminated",),
        Guess("error", "timeout", "medium", "A GPU that drives a display limits how long a kernel may run."),
    ),
    LAUNCH,
)  # fmt: skip
