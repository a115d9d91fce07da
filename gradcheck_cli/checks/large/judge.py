"""What it means that an op stops at a size: an overflow, a grid that is too large, or no fault of its own."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import partial

from gradcheck_cli.checks.failures import diagnose_failure, diagnose_plain_call, headline, is_broken_backward
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.large.data import Axis, LeftOut, RepeatMismatch, SizeLimits
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Status
from gradcheck_cli.results.phrases import listed, number

_BAD_LAUNCH = re.compile(r"Error \[(?:CUDA|HIP)\]:.*invalid (?:argument|configuration)")  # in Triton's words
_BAD_INDEX = re.compile(r"index -\d+ is out of bounds|index out of range")  # in torch's
_NO_MEMORY = re.compile(r"(?i)out of memory|alloc|MemoryError")


@dataclass(frozen=True)
class Onset:
    """A size that passes, and a larger one at which the op fails."""

    axis: Axis
    passing: int
    failing: int
    stop: RepeatMismatch | Failure

    def straddles(self, limit: int, each_period: int) -> bool:
        """Whether the limit lies between the sizes. An overflow may need up to a period to show."""
        return (self.passing - 1) * each_period <= limit <= self.failing * each_period

    def power_of_two(self, each_period: int) -> int | None:
        """Returns the exponent of a power of two that a tensor's size passes between the two."""
        exponent = int(math.log2(self.failing * each_period))
        return exponent if self.straddles(2**exponent, each_period) else None


def _fails_to_launch(failure: Failure, point: Point) -> bool:
    if failure.name == "OutOfResources":  # Triton refuses before it launches
        return False
    return diagnose_failure(failure, point).cause == "launch" or bool(_BAD_LAUNCH.search(failure.message))


def _is_kernels_fault(failure: Failure, point: Point) -> bool:
    """Whether a kernel has made a bad access, or has failed to launch."""
    found = diagnose_failure(failure, point)
    is_bad_index = found.cause == "device-assert" or bool(_BAD_INDEX.search(failure.message))
    return found.verdict == "memory" or is_bad_index or _fails_to_launch(failure, point)


def _gibibytes(size: int) -> str:
    return f"{number(size / 2**30)} GiB"


def no_room(needed: int, available: int) -> LeftOut:
    why = f"it needs about {_gibibytes(needed)} of memory, and only {_gibibytes(available)} is available"
    if needed <= available:  # the estimate was too low
        why = f"it needs more memory than the {_gibibytes(available)} that is available"
    return LeftOut(why, lacks_room=True)


def excuse_for(failure: Failure, axis: Axis, periods: int, point: Point) -> LeftOut | None:
    """Returns why the failure is none of the op's, as when it refuses the size, or None if it is one."""
    if failure.journal and (_is_kernels_fault(failure, point) or is_broken_backward(failure, point)):
        return None
    size = axis.describe(periods)
    if failure.kind == "killed" or _NO_MEMORY.search(f"{failure.name} {failure.message}"):
        return LeftOut(
            f"memory ran out with {size}, which needs {_gibibytes(periods * axis.peak_bytes)} or more"
        )
    if failure.is_ours:
        return LeftOut(f"gradcheck-doctor itself failed: {headline(failure)}", Status.OUR_BUG)
    if failure.kind == "exception" and failure.journal:
        return LeftOut(f"the op refuses {size}: {headline(failure)}", Status.REFUSED)
    return LeftOut(f"with {size}: {headline(failure)}", Status.FAILED)


def _what_happens(stop: RepeatMismatch | Failure) -> str:
    if isinstance(stop, RepeatMismatch):
        return f"no error is raised, but for copies of the same sample {stop.how}"
    where = f" in the {stop.stage}" if stop.stage in ("forward", "backward") else ""
    return f"it fails{where}: {headline(stop).rstrip('.')}"


def _limit_passed(onset: Onset, point: Point, limits: SizeLimits) -> Finding | str:
    """Returns a finding that names the limit, or a clause on why the failure may be that of our inputs."""
    axis, stop = onset.axis, onset.stop
    extents = (axis.largest, axis.largest_made)
    at_limit = next((e for e in extents if onset.straddles(limits.offset, e.elements)), None)
    extent = at_limit or next((e for e in extents if onset.power_of_two(e.elements)), axis.largest_made)
    exponent = int(math.log2(limits.offset)) if at_limit else onset.power_of_two(extent.elements)
    elements = onset.failing * extent.elements
    is_launch = isinstance(stop, Failure) and _fails_to_launch(stop, point)
    place, location = (None, stop.location) if isinstance(stop, Failure) else (stop.input, None)
    found = partial(finding, "memory", point=point, place=place, location=location, subject="large sizes")
    if not at_limit and (is_launch or onset.straddles(limits.grid, axis.length(1))):
        claim = "A kernel fails to launch" if is_launch else "The op goes wrong"
        summary = f"{claim} once axis {axis.dim} of {axis.lead} is {axis.length(onset.failing):,} long."
        return found(
            "grid", summary, [f"A grid may have at most {limits.grid:,} blocks along y and along z."]
        )
    if elements * extent.itemsize <= limits.offset:
        if axis.fixed_constants:
            return f"but {listed(axis.fixed_constants)} may have to grow too"
        if isinstance(stop, RepeatMismatch) and not exponent:
            return "no limit is known at that size"
    if exponent:
        return found(
            "out-of-bounds", f"An offset overflows once {extent.name} passes 2^{exponent} elements.", []
        )
    summary = f"The op accesses memory outside its tensors once {extent.name} has {elements:,} elements."
    return found("out-of-bounds", summary, [])


def diagnose_onset(onset: Onset, point: Point, limits: SizeLimits) -> Finding | LeftOut:
    """Returns the finding, with the two sizes and what a script needs to make the larger."""
    axis, stop = onset.axis, onset.stop
    passing, failing = axis.describe(onset.passing), axis.describe(onset.failing)
    happens = f"{failing}, {_what_happens(stop)}"
    if isinstance(stop, Failure) and not _is_kernels_fault(stop, point):
        found: Finding | str = replace(diagnose_plain_call(stop, point), evidence=[])
    else:
        found = _limit_passed(onset, point, limits)
    if isinstance(found, str):
        return LeftOut(f"with {happens}; {found}", Status.FAILED)
    known: Conditions = {"axes": list(axis.of_inputs), "periods": onset.failing, "sums": list(axis.sums)}
    return replace(
        found,
        evidence=[f"With {happens}.", f"With {passing}, it is right.", *found.evidence],
        boundary=[f"passes with {passing}", f"fails with {failing}"],
        conditions=found.conditions | known | {"peak_bytes": axis.peak_bytes},
    )
