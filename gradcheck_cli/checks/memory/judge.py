"""Turns what the guarded and poisoned calls show into findings."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace

from gradcheck_cli.checks.failures import diagnose_failure, headline
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.memory.data import Allocation, MemoryReport, Scenario, Setup, Side
from gradcheck_cli.isolation.messages import Failure, Point, Stage
from gradcheck_cli.native.faults import NativeFrame, read_native_fault
from gradcheck_cli.results.model import Finding

POISONS = {"nan": "NaN (1 in integer tensors)", "finite": "a finite pattern"}
_NULL_PAGES = 2**16  # Linux maps nothing below this address
_COTANGENTS = {
    "stride-0": "grad_output has stride 0, as after .sum().backward()",
    "strided": "grad_output is not contiguous",
    "zero": "grad_output is zero",
}


@dataclass(frozen=True)
class Stray:
    """An access outside a tensor, as far as it could be traced."""

    tensor: Allocation | None = None
    side: Side | None = "end"
    offset: int | None = None  # in bytes, from the start of the tensor's storage


def _title(tensor: Allocation) -> str:
    if tensor.role == "input":
        return f"its input '{tensor.name}'"
    return f"a scratch tensor of shape {list(tensor.shape)}" if tensor.role == "scratch" else tensor.name


def _description(tensor: Allocation) -> str:
    made = f" by {tensor.name}" if tensor.role == "scratch" else ""
    at = f" at {tensor.line}" if tensor.line else ""
    origin = f", allocated{made}{at}" if made or at else ""
    return f"The tensor is {tensor.dtype}{list(tensor.shape)} on a storage of {tensor.nbytes} bytes{origin}."


def _circumstances(scenario: Scenario) -> list[str]:
    """Returns a sentence on the unusual call that it takes, if an ordinary one does no harm."""
    when = _COTANGENTS.get(scenario.cotangents)
    if scenario.frozen:
        when = f"no gradient is needed for {', '.join(name for _, name in scenario.frozen)}"
    if scenario.only_output is not None:
        when = f"the loss uses only output {scenario.only_output}"
    return [f"It happens when {when}, and not in an ordinary call."] if when else []


@dataclass(frozen=True)
class Incident:
    """The inputs, the call and the stage in which something went wrong. Each method reports one kind."""

    point: Point
    setup: Setup
    stage: Stage

    @property
    def _who(self) -> str:
        return self.stage.capitalize() if self.stage in ("forward", "backward") else "The op"

    def _report(self, found: Finding, frames: tuple[NativeFrame, ...] = ()) -> MemoryReport:
        """Adds where and how it showed. A memory error often names no input, so a baseline goes by stage."""
        scenario, setup = self.setup.scenario, asdict(self.setup)
        setup["scenario"]["frozen"] = list(map(list, scenario.frozen))  # as JSON gives it back
        evidence = [*_circumstances(scenario), *found.evidence]
        conditions = found.conditions | {"stage": self.stage, "setup": setup}
        return MemoryReport([replace(found, evidence=evidence, conditions=conditions)], scenario, frames)

    def out_of_bounds(self, stray: Stray, verb: str, proof: str, location: str | None = None) -> MemoryReport:
        where, evidence, place = "outside its tensors", [proof], None
        if tensor := stray.tensor:
            where = f"{'before the start' if stray.side == 'start' else 'past the end'} of {_title(tensor)}"
            evidence, place = [_description(tensor), proof], tensor.place
            if stray.offset is not None:
                index, count = stray.offset // tensor.itemsize, tensor.nbytes // tensor.itemsize
                evidence.insert(0, f"The access is to element {index} of a storage that holds {count}.")
        is_strided = self.setup.scenario.cotangents in ("stride-0", "strided")
        remedy = "Call .contiguous() on grad_output before the kernel gets it." if is_strided else None
        summary = f"{self._who} {verb} {where}."
        found = finding("memory", "out-of-bounds", summary, evidence, self.point, place, remedy=remedy)
        return self._report(replace(found, location=location))

    def result_follows_poison(self, result: str, tensor: Allocation | None, proof: str) -> MemoryReport:
        if self.setup.target == "slack":
            return self.out_of_bounds(Stray(tensor), "reads", proof)
        if tensor and tensor.name == result:
            summary = f"{self._who} leaves {result} partly unwritten, or adds into it without zeroing it."
        else:
            source = f" in {_title(tensor)}" if tensor else ""
            summary = f"{result[0].upper()}{result[1:]} depends on unwritten memory{source}."
        evidence = [proof, _description(tensor)] if tensor else [proof]
        found = finding(
            "memory", "uninitialized", summary, evidence, self.point, location=tensor and tensor.line
        )
        return self._report(found, tensor.frames if tensor else ())

    def dies_of_poison(self, failure: Failure) -> MemoryReport:
        proof = (
            f"It runs when that memory holds zeros. With {POISONS[self.setup.poison]}: {headline(failure)}"
        )
        if self.setup.target == "slack":
            return self.out_of_bounds(Stray(), "reads", proof, failure.location)
        summary = f"{self._who} fails on what it reads from memory that nothing wrote."
        return self._report(
            finding("memory", "uninitialized", summary, [proof], self.point, location=failure.location)
        )

    def dies_at_guard(self, failure: Failure, stray: Stray) -> MemoryReport:
        native = read_native_fault(failure.output)
        proof = f"With unmapped memory next to each tensor: {headline(failure)}"
        # A kernel's fault surfaces at some later line, which is innocent.
        location = failure.location if failure.kind == "signal" else None
        report = self.out_of_bounds(stray, native.verb if native else "reaches", proof, location)
        return replace(report, frames=native.frames if native else ())

    def dies(self, failure: Failure) -> MemoryReport:
        """Reports a failure that neither a guard nor poison explains. It need not be a memory error."""
        found, native = diagnose_failure(failure, self.point), read_native_fault(failure.output)
        if native and native.misaligned:
            summary = f"{self._who} uses an aligned vector instruction on an address that is not aligned."
            found = finding(
                "memory", "misaligned", summary, found.evidence, self.point, location=found.location
            )
        elif native and native.address is not None and native.address < _NULL_PAGES:
            found = replace(found, summary=f"{self._who} {native.verb} through a null pointer.")
        if found.verdict == "memory":
            return self._report(found, native.frames if native else ())
        return MemoryReport([found]) if "ours" in found.conditions else MemoryReport(gave_up=failure)
