"""What an exception, a signal or a hang says about the op."""

from __future__ import annotations

import re
import traceback
from dataclasses import replace

from gradcheck_cli.checks.findings import finding
from gradcheck_cli.isolation.messages import Failure, Point, Stage
from gradcheck_cli.isolation.process import CPP_WHAT
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, TrialOutcome, Verdict

_DURING: dict[Stage, str] = {
    "load": "while the op was imported",
    "inputs": "while the inputs were made",
    "forward": "in forward",
    "backward": "in backward",
    "probe": "between calls of the op",
}
_DUMP = re.compile(
    r"gradcheck-doctor fault|Fatal Python error|(?:Current thread|Thread) 0x|Stack \(most recent"
)
_CPP_TRACE = re.compile(
    r" \(most recent call first\):|^frame #|C\+\+ CapturedTraceback|terminate called", re.M
)
_WHAT_LINES = 4  # a short message, and the place that torch says it was raised from
_LINE_LENGTH = 300
_DTYPE = r"(?:b?float|fp\d|bf16|half|double|complex|dtype|scalar ?type|precision)"
_REFUSAL = re.compile(
    rf"not implemented for|could not run .* backend|expected scalar type|no kernel for"
    rf"|(?:only|must|expect|requir|support|need|want|invalid|wrong).{{0,80}}{_DTYPE}"
    rf"|{_DTYPE}.{{0,80}}(?:only|support|requir|expect|implement)"
    rf"|must be an? (?:cuda|cpu|gpu)|(?:cuda|cpu|gpu).{{0,20}}only|is_cuda|cpu tensor\?",
    re.IGNORECASE,
)
# An "unsupported operand" or "unsupported operation", and whatever is said of None, is a slip in the code.
SAYS_NO = (
    r"(?:not|n't) (?:yet |currently |been )?(?:implemented|support)"
    r"|unimplemented|unsupported(?! opera)|\bNYI\b"
)
_PYTHON_SLIPS = ("TypeError", "AttributeError")  # such as "'NoneType' object does not support ..."
# What torch says where it defines no gradient, or where the caller can ask in another way.
_NOT_THE_BACKWARDS_FAULT = re.compile(
    r"ill-defined|(?:not|only) differentiable|deterministic implementation|incompatible with \.grad\(\)"
    r"|[Cc]heckpointing is not compatible"
)
_ABOUT_DTYPES = re.compile(r"b?float16|\bb?f(?:p)?16|half|dtype|scalar ?type", re.IGNORECASE)
_NO_SECOND_DERIVATIVE = re.compile(
    r"differentiate twice|derivative for .* is not implemented|no autograd formula|double backward"
    r"|must implement either the backward",
    re.IGNORECASE,
)
# First match wins. Each row: what the message says, the verdict and cause, and the claim.
_KNOWN: tuple[tuple[str, Verdict, str, str], ...] = (
    (
        r"illegal memory access|ILLEGAL_ADDRESS|Memory access fault",
        "memory",
        "out-of-bounds",
        "A kernel touched memory outside every allocation",
    ),
    (r"misaligned address|MISALIGNED_ADDRESS", "memory", "misaligned", "A kernel made a misaligned access"),
    (
        r"unspecified launch failure|illegal instruction was encountered|LAUNCH_FAILED"
        r"|invalid program counter|hardware stack error",
        "memory",
        "crash",
        "A kernel faulted",
    ),
    (r"device-side assert|CUDA_ERROR_ASSERT", "error", "device-assert", "A device-side assertion failed"),
    (
        r"out of memory|OUT_OF_MEMORY|can't allocate memory|^MemoryError|bad_alloc",
        "error",
        "out-of-memory",
        "An allocation failed",
    ),
    (
        r"invalid configuration argument|too many resources requested|no kernel image"
        r"|invalid device function|CUDA error: invalid argument|CUDA_ERROR_INVALID_VALUE"
        r"|LAUNCH_OUT_OF_RESOURCES|^OutOfResources",
        "error",
        "launch",
        "A kernel failed to launch",
    ),
    (
        r"^BuildError|^CompilationError|Error building extension|Ninja is required|undefined symbol"
        r"|^CalledProcessError.*(?:cc|\+\+|clang|ninja|make)'",
        "error",
        "build",
        "The op could not be built",
    ),
    (
        r"returned an (?:incorrect number of|invalid) gradient|modified by an inplace operation"
        r"|returned a gradient different than None",
        "wrong-gradient",
        "contract",
        "Autograd rejected the op",
    ),
)


def headline(failure: Failure) -> str:
    """Returns its first line, such as "ValueError: bad shape"."""
    first_line = failure.message.partition("\n")[0][:400]
    if failure.kind != "exception" or failure.name == "SetupError":
        return first_line
    return f"{failure.name}: {first_line}" if first_line else failure.name


def is_refusal(failure: Failure) -> bool:
    """Whether the op says that it does not take this dtype, device or layout.

    A backward must say so in as many words: its forward ran, and the caller cannot choose what it is handed.
    """
    if failure.kind != "exception" or failure.stage == "load":
        return False
    if failure.stage == "backward":
        return _names_what_it_lacks(failure)
    return _rejects_dtype_or_device(failure) or (failure.stage == "forward" and _names_what_it_lacks(failure))


def _names_what_it_lacks(failure: Failure) -> bool:
    """Whether the message says "not implemented" or the like, and has some other word to say of what."""
    message = failure.message[:1000]
    if failure.name in _PYTHON_SLIPS and re.search(r"NoneType|between instances|' object", message):
        return False
    says_no = failure.name == "NotImplementedError" or re.search(SAYS_NO, message, re.IGNORECASE)
    return bool(says_no and re.search(r"\w", re.sub(rf"(?:{SAYS_NO})\w*|\byet\b", "", message, flags=re.I)))


def _rejects_dtype_or_device(failure: Failure) -> bool:
    # A bare assert has no message, but its source line is the end of the traceback.
    said = failure.message or "\n".join(failure.output.splitlines()[-4:])
    bare_dtype_test = not failure.message and re.search(r"dtype|is_cuda|device", said)
    return bool(bare_dtype_test or _REFUSAL.search(said[:1000])) and "unsupported operand" not in said


def mixes_dtypes(failure: Failure) -> bool:
    """Whether the exception may come from tensors of different dtypes, such as autocast leaves."""
    return failure.kind == "exception" and (
        _rejects_dtype_or_device(failure) or bool(_ABOUT_DTYPES.search(failure.message))
    )


def is_broken_backward(failure: Failure, point: Point) -> bool:
    """Whether the backward of a call that autograd may make raised by mistake, which is a defect.

    An op may refuse a second derivative, and the probes choose a sparse op's cotangents in their own way.
    """
    raised = failure.kind == "exception" and failure.stage == "backward" and not failure.is_ours
    if not raised or point.order == 2 or point.sparse or is_refusal(failure):
        return False
    known = _known(failure)
    return known[1] == "contract" if known else not _NOT_THE_BACKWARDS_FAULT.search(failure.message)


def outcome_of(failure: Failure) -> TrialOutcome:
    """Returns how a trial ends that meets this failure."""
    if failure.kind == "timeout":
        return "timeout"
    known = _known(failure)
    fatal = known is not None and (known[0] == "memory" or known[1] == "device-assert")
    return "crash" if fatal or failure.kind in ("signal", "killed") else "exception"


def _known(failure: Failure) -> tuple[Verdict, str, str] | None:
    """Returns the verdict, cause and claim for a message that is in `_KNOWN`."""
    # An op that aborts on a CUDA error has only printed its message.
    text = f"{failure.name}: {failure.message}" if failure.kind == "exception" else failure.output
    return next(((v, c, claim) for pattern, v, c, claim in _KNOWN if re.search(pattern, text)), None)


def _classify(failure: Failure, point: Point) -> tuple[Verdict, str | None, str]:
    """Returns the verdict, the cause, and a claim that the stage's words complete."""
    if failure.kind == "timeout":
        return "error", "timeout", "The op hung"
    if failure.kind == "killed":
        return "error", "out-of-memory", "The worker was killed on every try, as when memory runs out,"
    if known := _known(failure):
        return known
    if failure.name == "TorchChanged":
        return "inconclusive", None, "gradcheck-doctor itself does not work with this torch, and failed"
    if failure.kind == "signal":
        if failure.stage == "load":
            return "error", "build", "The process died"
        return "memory", "crash", f"The process died of {failure.name}"
    if point.order == 2 and _NO_SECOND_DERIVATIVE.search(failure.message):
        return "wrong-gradient", "contract", "The op has no second derivative: autograd stopped"
    if is_refusal(failure):
        return "error", "unsupported", f"The op refused {point.dtype} on this device"
    if failure.kind == "exit" or failure.name == "SystemExit":
        return "error", "exception", "The op ended the process"
    if failure.stage == "probe":
        return "inconclusive", None, "One of gradcheck-doctor's own checks failed"
    return "error", "exception", "An exception was raised"


def _uncaught_exception(failure: Failure) -> list[str]:
    """Returns the lines that quote the C++ exception which ended the worker, if one did."""
    _, found, what = failure.output.rpartition(CPP_WHAT)
    if failure.name != "SIGABRT" or not found:
        return []
    message = _CPP_TRACE.split(_DUMP.split(what)[0])[0].strip()
    first, *rest = [line[:_LINE_LENGTH] for line in message.splitlines() if line.strip()] or [""]
    return [f"A C++ exception was not caught. Its what(): {first}", *rest][:_WHAT_LINES]


def diagnose_failure(failure: Failure, point: Point, circumstance: str = "") -> Finding:
    """Returns the failure's finding. `circumstance` is a sentence on what was unusual about the call."""
    verdict, cause, claim = _classify(failure, point)
    evidence = [headline(failure), *filter(None, [circumstance])]
    if thrown := _uncaught_exception(failure):
        evidence += thrown
    elif cause == "build":
        evidence += failure.message.splitlines()[1:][-8:]
    elif failure.kind != "exception" or cause == "device-assert":
        printed = _DUMP.split(failure.output)[0]
        evidence += [f"It printed: {line[:_LINE_LENGTH]}" for line in printed.strip().splitlines()[-2:]]
    summary, conditions = f"{claim} {_DURING[failure.stage]}.", identity_of(failure)
    if verdict == "inconclusive":
        conditions["ours"] = True
    return finding(verdict, cause, summary, evidence, point, location=failure.location, conditions=conditions)


def identity_of(failure: Failure) -> Conditions:
    """Returns the conditions that tell one failure's finding from another's."""
    if failure.kind == "exception":
        return {"stage": failure.stage, "raised": headline(failure)}
    return {"stage": failure.stage}


def diagnose_plain_call(failure: Failure, point: Point) -> Finding:
    """Returns the finding for an ordinary forward and backward, where a backward that raises is a defect."""
    found = diagnose_failure(failure, point)
    if found.defect or not is_broken_backward(failure, point):
        return found
    summary = f"The backward raises an exception in {point.dtype}, on inputs that the forward takes."
    remedy = (
        "Make the backward take whatever the forward takes: look at the dtypes and shapes of what it saved. "
        "Or have the forward refuse these inputs."
    )
    conditions = found.conditions | {"raises_in_backward": True, "remedy": remedy}
    return replace(
        found, verdict="wrong-gradient", cause="contract", defect=True, summary=summary, conditions=conditions
    )


def own_failure(work: str) -> Finding:
    """Returns a finding for the exception being handled, which is a bug of ours."""
    summary = f"gradcheck-doctor itself failed in its {work}. Please report that."
    evidence = traceback.format_exc().splitlines()[-8:]
    return Finding("inconclusive", None, None, summary, evidence, conditions={"ours": True})
