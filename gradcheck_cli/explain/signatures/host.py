"""Deaths of the process: sanitizers, the C library's heap checks, signals and lack of memory."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Guess, Interpretation, LoggedSetup
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.signatures.signature import Signature

_FIND_FRAME = "Rerun with python -X faulthandler, or under gdb, to see the frame."
_NEVER_MAPPED = 0x10000  # Linux and Windows keep the addresses below this free, to catch null pointers
_REACH = 2500  # a template's name can be that long
_ADDRESS = (
    r"(?:address[:=]?|access (?:to|at)|_address at|(?:reading|writing)(?: location)?|\(@|si_addr=) ?"
    r"(?P<hex>0x[0-9a-f]{1,16}\b|\(nil\)|null\b)|segfault at (?P<bare>[0-9a-f]{1,16}) ip"
)


def read_address(
    log: Log, earliest: int, position: int, end: int, setup: LoggedSetup
) -> Interpretation | None:
    # Addresses in shared and local memory are offsets, which start at 0.
    if log.search(r"(?:shared|local)_{0,2} (?:read|write|atomic|address)", position, position + 60):
        return None
    found = log.search(_ADDRESS, position, min(end, position + _REACH))
    if found is None:
        return None
    printed = found["hex"] or found["bare"]
    address = 0 if printed in ("(nil)", "null") else int(printed, 16)
    if address >= _NEVER_MAPPED:
        return None
    where = f"{address} bytes past address 0" if address else "at address 0"
    why = f"The access was {where}, where no tensor lies. That is a null pointer, and no overrun."
    step = (
        "Find the pointer that is null: an optional tensor that was not passed, a gradient that is not "
        "needed, a tensor with no elements, or an allocation that failed."
    )
    guess = Guess("memory", "crash", "medium", why, ("error",), step)
    return Interpretation(guess, [log.clue(why, position, found.start())], "A null pointer was followed.")


SIGNATURES = (
    Signature(
        "illegal-access", "A sanitizer caught an access outside a buffer.",
        (
            "-buffer-(?:over|under)flow",
            "addresssanitizer: (?:heap-use-after|stack-use-after|container-overflow|use-after-poison)",
        ),
        Guess("memory", "out-of-bounds", "high", "The sanitizer knows where each allocation ends."),
        names_source=True,
    ),
    Signature(
        "illegal-access", "A sanitizer caught an access outside a buffer.",
        (r"invalid (?:read|write) of size \d",),
        Guess("memory", "out-of-bounds", "high", "Valgrind knows where each allocation ends."),
        interpreter=read_address,
        names_source=True,
    ),
    Signature(
        "illegal-access", "A sanitizer caught the use of memory that nothing had written.",
        ("use-of-uninitialized-value", "depends on uninitialised value"),
        Guess("memory", "uninitialized", "medium", "The sanitizer tracks which bytes have been written."),
    ),
    Signature(
        "crash", "The C library found its heap or stack corrupted.",
        (
            "double free (?:or corruption|detected)",
            r"free\(\): (?:invalid|corrupted|unaligned)",
            r"alloc\(\): (?:invalid|corrupted|memory corruption|unaligned|unsorted|smallbin|mismatching)",
            r"munmap_chunk\(\): invalid pointer",
            r"malloc_consolidate\(\): ",
            r"corrupted (?:size vs\. prev_size|double-linked list)",
            "sysmalloc: assertion",
            "stack smashing detected",
            "pointer being freed was not allocated",
            "incorrect checksum for freed object",
            "heap corruption detected",
            "0xc0000374",
            "addresssanitizer: attempting (?:double-)?free",
        ),
        Guess(
            "memory", "out-of-bounds", "medium",
            "Something wrote past a buffer or freed one twice, some time before the abort.", ("error",),
            "The abort comes after the damage. A build with -fsanitize=address stops at the write itself.",
        ),
    ),
    Signature(
        "out-of-memory", "An allocation failed.",
        (
            "out of memory",
            "outofmemory",
            "can't allocate memory",
            "cannot allocate memory",
            "not enough memory: you tried",
            "std::bad_alloc",
            r"memoryerror(?:: | $| traceback)",
            "oom when allocating",
            "oom-?kill",
            "cudaerrormemoryallocation",
            "_out_of_(?:device_|host_)?memory",
            "_status_alloc_failed",
        ),
        Guess("error", "out-of-memory", "medium", "The check ended before it could judge the gradient."),
    ),
    Signature(
        "crash", "Two OpenMP runtimes were loaded into one process.",
        ("omp: error #15",),
        Guess(
            "error", "exception", "medium", "That aborts or crashes a process whatever its ops do.",
            ("memory",), "Install torch and the extension so that they share one OpenMP library.",
        ),
    ),
    Signature(
        "crash", "The process died of a bad memory access.",
        (
            "segmentation (?:fault|violation)",
            r"sig(?:segv|bus)\b",
            "bus error",
            "access violation",
            "0xc0000005",
            "exc_bad_access",
            "addresssanitizer: ?(?:segv|deadlysignal)",
            r"signal:? 11\b",
            r"code:? (?:139|-11|-1073741819|3221225477)\b",
            r"exit status (?:139|-11)\b",
        ),
        Guess(
            "memory", "crash", "low",
            "A stray pointer in the op does this, but so does an extension built for another torch, or a "
            "clash between libraries.",
            ("error",), _FIND_FRAME,
        ),
        traces=(r"segfault(?:s|ed)?\b(?! ?\()",),
        interpreter=read_address,
        vague=True,
    ),
    Signature(
        "crash", "The process was aborted.",
        (
            r"aborted \(core dumped\)",
            "fatal python error: (?:aborted|illegal instruction|floating)",
            r"sig(?:abrt|iot|fpe|ill)\b",
            "abort trap: 6",
            r"floating point exception ?[(:]",
            r"illegal instruction ?[(:]",
            "check failure stack trace",
            "terminate called (?:after throwing|without an active)",
            "windows fatal exception",
            r"code:? 134\b",
        ),
        Guess(
            "memory", "crash", "low",
            "The text does not say why: a failed internal check ends a process in the same way.",
            ("error",), _FIND_FRAME,
        ),
        vague=True,
    ),
    Signature(
        "out-of-memory", "The process was killed from outside.",
        (r"sigkill\b", r"code:? (?:137|-9)\b", r"killed(?:: 9\b| $| python)"),
        Guess(
            "error", "out-of-memory", "low",
            "The system does that when memory runs out, and so does a time limit.", ("inconclusive",),
        ),
        needs="grad|backward|jacobian",
        vague=True,
    ),
)  # fmt: skip
