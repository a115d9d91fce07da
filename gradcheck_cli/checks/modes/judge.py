"""Which readings are defects, which are refusals, and which are no fault of the op's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from gradcheck_cli.checks.base import Outcome
from gradcheck_cli.checks.failures import SAYS_NO, diagnose_failure, headline, identity_of, is_refusal
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.modes.advice import AUTOCAST_REMEDY, remedy_for
from gradcheck_cli.checks.modes.data import PREPARING, Attempt, ModeReading, TryMode
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Obligation, Status, Verdict

_UNDER = {
    "forward": "in forward mode",
    "vmap": "under vmap",
    "compile": "under torch.compile",
    "autocast": "under autocast",
    "checkpoint": "under checkpointing",
    "stream": "on a side stream",
}
_SAYS_NO = rf"{SAYS_NO}|not (?:yet |currently )?allowed"
_BY_TRANSFORMS = (
    rf"{_SAYS_NO}|setup_context|doesn't have storage|functorch|Cannot access storage|no autograd formula"
    r"|During a grad \(vjp, jvp"
)
# How torch words it when an op lacks what a mode needs.
_REFUSALS = {
    "forward": rf"{_BY_TRANSFORMS}|must implement the jvp",
    "vmap": rf"{_BY_TRANSFORMS}|\bvmap: |batching rule|does not have vmap support|inside of vmap"
    r"|is_contiguous|must be contiguous|with stride 1|channels_last",  # a batch changes the layout
    "compile": r"no (?:fake|abstract) impl|Meta' backend|no Meta kernel|does not support running with fake",
    "autocast": _SAYS_NO,
    "checkpoint": r"support saved tensor hooks|incompatible with \.grad\(\)",
    "stream": _SAYS_NO,
}
_WRONG_TANGENT = "forward gradient that has a different size"  # torch calls that not supported
_NOT_THE_OPS = re.compile(
    r"INTERNAL ASSERT|TorchChanged|InternalTorchDynamoError|InvalidCxxCompiler|CppCompileError|TritonMissing"
    r"|LoweringException|Python\.h|Failed to find C compiler|GPUTooOldForTriton|Dynamo is not supported"
    r"|torch\.compile is not supported|No space left|out of memory|MemoryError"
)
# These ways batch the backward or the jvp alone, which works for an op that vmap itself refuses.
_PARTIAL = ("cotangents", "tangents", "opcheck", "opcheck again")
_OF_A_BACKEND = ("InductorError", "BackendCompilerFailed")
_WRAPPED_CAUSE = re.compile(r"(?:fake tensors|Failed running).*?: got (.+)|^backend=.* raised:\n(.+)")
_GIST_LENGTH = 400


def _in_generated_code(attempt: Attempt) -> bool:
    """The op's own Python has run in the earlier stages, so what is new under Inductor is Inductor's."""
    return attempt.way.startswith("Inductor")


def says_it_lacks(mode: str, message: str) -> bool:
    """Whether an error of stock gradcheck says that the op lacks what this mode needs."""
    is_batched = "batched gradients" in message
    refuses = "NotImplementedError" in message or re.search(_REFUSALS[mode], message, re.IGNORECASE)
    return bool(refuses) and is_batched == (mode == "vmap")


def _is_refusal(mode: str, reading: ModeReading, failure: Failure) -> bool:
    attempt = reading.attempt
    if failure.kind != "exception" or _WRONG_TANGENT in failure.message:
        return False
    says_no = bool(re.search(_REFUSALS[mode], failure.message, re.IGNORECASE))
    if attempt.stage == "backward" and mode in ("autocast", "checkpoint", "stream"):
        # The forward took the mode, so a training step gets this far and then fails.
        return says_no and attempt.way != "autocast"
    return (
        (reading.deliberate and not _in_generated_code(attempt))
        or (failure.name == "NotImplementedError" and mode != "compile")
        or says_no
        # An op need not take a 16-bit input, nor run with gradients off.
        or attempt.way in ("narrow input", "reentrant")
    )


def _is_unrelated(attempt: Attempt, failure: Failure) -> bool:
    """Whether the failure is one of eager mode on inputs that we made, of torch, or of this machine."""
    return (
        attempt.stage == "eager"
        or failure.kind == "killed"
        or (_in_generated_code(attempt) and failure.name in _OF_A_BACKEND)
        or bool(_NOT_THE_OPS.search(f"{failure.name}: {failure.message}"))
    )


def _why_left_out(mode: str, reading: ModeReading) -> tuple[Status, str] | None:
    """Returns why a way compared nothing, unless that is a defect."""
    if reading.failure is None:
        return (Status.NOT_APPLICABLE, reading.obstacle) if reading.obstacle else None
    if _is_unrelated(reading.attempt, reading.failure):
        return Status.NOT_APPLICABLE, _gist(reading.failure)
    return (Status.REFUSED, "the op refuses it") if _is_refusal(mode, reading, reading.failure) else None


def _why_not_examined(mode: str, readings: Sequence[ModeReading], point: Point) -> tuple[Status, str] | None:
    """Returns why no way of the mode compared enough, if none did. Only the op's own refusal lets it pass."""
    whole = [reading for reading in readings if point.order == 2 or reading.attempt.way not in _PARTIAL]
    compared = [reading.attempt.way for reading in whole if not (reading.failure or reading.obstacle)]
    if "Inductor" in compared or (compared and mode != "compile"):
        return None
    for reading in whole:
        if left_out := _why_left_out(mode, reading):
            (status, why), when = left_out, reading.attempt.circumstance
            if reading.failure and reading.attempt == PREPARING and is_refusal(reading.failure):
                return Status.REFUSED, f"the op refuses {point.dtype}, which the mode needs"
            if status is Status.REFUSED:
                return left_out
            return Status.FAILED, f"when {when}: {why}" if when else why
    if mode == "vmap" and point.wrappers.pinned:
        return Status.REFUSED, "the op draws random numbers, which vmap refuses by default"
    return Status.FAILED, "no call in that mode could be compared with eager mode"


def _gist(failure: Failure) -> str:
    """Returns the headline, or the cause that the compiler puts on a later line."""
    if wrapped := _WRAPPED_CAUSE.search(failure.message):
        return f"{failure.name}: {wrapped[1] or wrapped[2]}"[:_GIST_LENGTH]
    return headline(failure).removesuffix(" (scroll up for stack trace)")


def opening(mode: str, way: str) -> str:
    """Returns the words with which a finding begins, such as "Under vmap"."""
    return "Under saved-tensor hooks" if way == "hooks" else _UNDER[mode].capitalize()


def _from_failure(mode: str, attempt: Attempt, failure: Failure, point: Point) -> Finding:
    when = f"When {attempt.circumstance}"
    staged = replace(failure, stage="backward" if attempt.stage == "backward" else "forward")
    general = diagnose_failure(staged, point, f"{when}; eager mode runs.")
    if failure.kind != "exception" or general.verdict == "memory":
        return replace(general, summary=f"{general.summary[:-1]}, {_UNDER[mode]}.")
    in_derivative = attempt.stage == "backward" or mode == "forward"
    who = "the backward" if attempt.stage == "backward" and attempt.way != "tangents" else "the op"
    summary = f"{opening(mode, attempt.way)}, {who} raises an exception."
    if attempt.way.startswith("opcheck"):
        summary = "An operator's registration does not describe its kernel, and torch.compile trusts it."
    verdict: Verdict = "wrong-gradient" if in_derivative else "wrong-output"
    evidence = [f"{when}: {_gist(failure)}"]
    location = None if _in_generated_code(attempt) else failure.location
    return finding(verdict, "contract", summary, evidence, point, location=location)


def _diagnose(request: TryMode, defects: Sequence[ModeReading]) -> Finding:
    """Returns the first defect. What a compiled call shows comes before opcheck's word, which explains it."""
    mode, point = request.mode, request.point
    first = min(defects, key=lambda reading: reading.attempt.way.startswith("opcheck"))
    by_opcheck = [each.failure for each in defects if each.failure and each.attempt.way.startswith("opcheck")]
    attempt = first.attempt
    found = _from_failure(mode, attempt, first.failure, point) if first.failure else first.disagreement
    assert found
    if mode == "compile" and not attempt.way.startswith("opcheck"):
        summary = f"{found.summary} The first stage that differs is {attempt.way.split()[0]}."
        found = replace(found, summary=summary, evidence=[*found.evidence, *map(_gist, by_opcheck)])
    conditions: Conditions = found.conditions | {
        "way": attempt.way,
        "circumstance": attempt.circumstance,
        "options": request.options,
        "in_place": point.wrappers.shielded,
        "arguments": attempt.arguments or {},
    }
    if test := re.search(r"(test_\w+) failed", " ".join(failure.message for failure in by_opcheck)):
        conditions["opcheck"] = test[1]
    if found.defect:
        conditions["remedy"] = remedy_for(mode, conditions)
    return replace(found, mode=mode, conditions=conditions)


def judge_mode(request: TryMode, readings: Sequence[ModeReading]) -> Outcome:
    """Returns the first defect, the ways that compared nothing, and a note on the first refusal."""
    mode, defects, left_out, refusals = request.mode, [], [], []
    for reading in readings:
        when, why = reading.attempt.circumstance, _why_left_out(mode, reading)
        if why:
            left_out.append(Obligation(f"{mode} when {when}", *why))
            if reading.failure and why[0] is Status.REFUSED:
                refusals.append(f"The op refuses the mode {mode} when {when}: {_gist(reading.failure)}")
        elif reading.failure or reading.disagreement:
            defects.append(reading)
    excused = [f"When {each.attempt.circumstance}, {each.excused}." for each in readings if each.excused]
    notes = [*refusals[:1], *excused[:1]]
    if defects:
        return Outcome([_diagnose(request, defects)], notes, obligations=left_out)
    if why := _why_not_examined(mode, readings, request.point):
        notes = notes if why[0] is Status.REFUSED else []
        return Outcome(notes=notes, obligations=[Obligation(mode, *why)], finished=False)
    return Outcome(notes=notes, obligations=left_out)


def diagnose_own_autocast(dtype: str, failure: Failure, point: Point) -> Finding:
    evidence = [
        headline(failure),
        f"The forward ran under autocast to {dtype}, and the backward outside it, as in training.",
    ]
    summary = "Under autocast, the backward raises an exception."
    known = identity_of(failure) | {"remedy": AUTOCAST_REMEDY}
    found = finding("wrong-gradient", "contract", summary, evidence, point, conditions=known)
    return replace(found, location=failure.location, mode="autocast")
