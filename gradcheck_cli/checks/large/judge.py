"""What it means that an op stops at a size: an overflow, a grid that is too large, or no fault of its own."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from gradcheck_cli.checks.failures import diagnose_failure, diagnose_plain_call, headline, is_broken_backward
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.large.data import Axis, Extent, NoRoom, RepeatMismatch, SizeLimits, TooSlow
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Status
from gradcheck_cli.results.phrases import listed, number, percent

Stop = RepeatMismatch | NoRoom | TooSlow | Failure

_BAD_LAUNCH = re.compile(r"Error \[(?:CUDA|HIP)\]:.*invalid (?:argument|configuration)")  # in Triton's words
_BAD_INDEX = re.compile(r"index -\d+ is out of bounds|index out of range")  # in torch's


@dataclass(frozen=True)
class Onset:
    """A size that passes, and a larger one at which something stopped the op."""

    axis: Axis
    passing: int
    failing: int
    stop: Stop

    def straddles(self, limit: int, each_period: int) -> bool:
        """Whether the limit lies between the sizes. An overflow may need up to a period to show."""
        return (self.passing - 1) * each_period <= limit <= self.failing * each_period


def _fails_to_launch(stop: Stop, point: Point) -> bool:
    if not isinstance(stop, Failure) or stop.name == "OutOfResources":  # Triton refuses before it launches
        return False
    return diagnose_failure(stop, point).cause == "launch" or bool(_BAD_LAUNCH.search(stop.message))


def _is_bad_access(failure: Failure, point: Point) -> bool:
    found = diagnose_failure(failure, point)
    return (
        found.verdict == "memory"
        or found.cause == "device-assert"
        or bool(_BAD_INDEX.search(failure.message))
    )


def is_symptom(stop: Stop, point: Point) -> bool:
    """Whether the op did something wrong, as against refusing the size or meeting a limit of the machine."""
    if not isinstance(stop, Failure):
        return isinstance(stop, RepeatMismatch)
    is_wrong = _is_bad_access(stop, point) or _fails_to_launch(stop, point) or is_broken_backward(stop, point)
    return is_wrong and bool(stop.journal)


def _gibibytes(size: int) -> str:
    return f"{number(size / 2**30)} GiB"


def no_room(stop: NoRoom) -> str:
    spare = _gibibytes(stop.available)
    if stop.needed <= stop.available:  # the estimate was too low
        return f"it needs more memory than the {spare} that is available"
    return f"it needs about {_gibibytes(stop.needed)} of memory, and only {spare} is available"


def why_stopped(onset: Onset) -> tuple[Status, str]:
    stop, size = onset.stop, onset.axis.describe(onset.failing)
    if isinstance(stop, NoRoom):
        return Status.NOT_APPLICABLE, no_room(stop)
    if isinstance(stop, TooSlow):
        return (
            Status.NOT_APPLICABLE,
            f"with {size} it would take about {stop.seconds:,.0f} s, past the timeout",
        )
    assert isinstance(stop, Failure)
    if stop.kind == "killed" or re.search(
        r"(?i)out of memory|alloc|MemoryError", f"{stop.name} {stop.message}"
    ):
        needed = _gibibytes(onset.failing * onset.axis.peak_bytes)
        return Status.NOT_APPLICABLE, f"memory ran out with {size}, which needs {needed} or more"
    if stop.is_ours:
        return Status.OUR_BUG, f"gradcheck-doctor itself failed: {headline(stop)}"
    if stop.kind == "exception" and stop.journal:
        return Status.REFUSED, f"the op refuses {size}: {headline(stop)}"
    return Status.FAILED, f"with {size}: {headline(stop)}"


def _at_power_of_two(onset: Onset, extent: Extent) -> int | None:
    power = 2 ** int(math.log2(onset.failing * extent.elements))
    return power if onset.straddles(power, extent.elements) else None


def _what_happens(stop: Stop) -> str:
    if isinstance(stop, RepeatMismatch):
        off = f"differs by up to {percent(stop.relative)}" if stop.relative < math.inf else "is not finite"
        return f"no error is raised, but for copies of the same sample {stop.result} {off}"
    assert isinstance(stop, Failure)
    where = f" in the {stop.stage}" if stop.stage in ("forward", "backward") else ""
    return f"it fails{where}: {headline(stop).rstrip('.')}"


def diagnose_onset(onset: Onset, point: Point, limits: SizeLimits) -> Finding | str:
    """Returns the finding, or a clause on why the failure may be that of our inputs."""
    axis, stop = onset.axis, onset.stop
    passing, failing = axis.describe(onset.passing), axis.describe(onset.failing)
    extents = (axis.largest, axis.largest_made)
    at_limit = next((e for e in extents if onset.straddles(limits.offset, e.elements)), None)
    extent = at_limit or next((e for e in extents if _at_power_of_two(onset, e)), axis.largest_made)
    elements = onset.failing * extent.elements
    happens = f"{failing}, {_what_happens(stop)}"
    evidence = [f"With {happens}.", f"With {passing}, it is right."]
    boundary = [f"passes with {passing}", f"fails with {failing}"]
    conditions: Conditions = {"axes": list(axis.of_inputs), "periods": onset.failing, "sums": list(axis.sums)}
    conditions["peak_bytes"] = axis.peak_bytes
    place, location = (
        (stop.input if isinstance(stop, RepeatMismatch) else None),
        getattr(stop, "location", None),
    )

    def found(cause: str, summary: str) -> Finding:
        return finding(
            "memory",
            cause,
            summary,
            evidence,
            point,
            place,
            subject="large sizes",
            location=location,
            boundary=boundary,
            conditions=conditions,
        )

    is_launch = _fails_to_launch(stop, point)
    if isinstance(stop, Failure) and not (is_launch or _is_bad_access(stop, point)):
        raised = diagnose_plain_call(stop, point)
        return replace(
            raised, evidence=evidence, boundary=boundary, conditions=raised.conditions | conditions
        )
    if not at_limit and (is_launch or onset.straddles(limits.grid, axis.length(1))):
        evidence.append(f"A grid may have at most {limits.grid:,} blocks along y and along z.")
        claim = "A kernel fails to launch" if is_launch else "The op goes wrong"
        return found(
            "grid", f"{claim} once axis {axis.dim} of {axis.lead} is {axis.length(onset.failing):,} long."
        )
    if elements * extent.itemsize <= limits.offset:
        if axis.fixed_constants:
            return f"with {happens}; but {listed(axis.fixed_constants)} may have to grow too"
        if isinstance(stop, RepeatMismatch) and not _at_power_of_two(onset, extent):
            return f"with {happens}; no limit is known at that size"
    power = limits.offset if at_limit else _at_power_of_two(onset, extent)
    size = f"passes 2^{int(math.log2(power))}" if power else f"has {elements:,}"
    claim = "An offset overflows" if power else "The op accesses memory outside its tensors"
    return found("out-of-bounds", f"{claim} once {extent.name} {size} elements.")
