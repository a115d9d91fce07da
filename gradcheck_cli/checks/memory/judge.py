"""Turns what the guarded and poisoned calls show into findings."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace

from gradcheck_cli.checks.failures import diagnose_failure, headline
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.memory.data import Allocation, Damage, Dependence, Scenario, Setup, Side
from gradcheck_cli.isolation.messages import Failure, Point, Stage
from gradcheck_cli.native.faults import read_native_fault
from gradcheck_cli.results.model import Finding

_NULL_PAGES = 2**16  # Linux maps nothing below this address
_STAGES: dict[Stage, str] = {"forward": "Forward", "backward": "Backward"}
_POISONS = {"nan": "NaN (1 in integer tensors)", "finite": "a finite pattern"}


@dataclass(frozen=True)
class Stray:
    """An access that hit a guard, as far as it could be traced."""

    tensor: Allocation | None = None
    side: Side | None = None
    distance: int | None = None  # bytes between the storage and the access; 0 for the adjacent byte


def stray_at(address: int, tensor: Allocation) -> Stray | None:
    end = tensor.address + tensor.nbytes
    if tensor.address <= address < end:
        return None
    if address < tensor.address:
        return Stray(tensor, "start", tensor.address - 1 - address)
    return Stray(tensor, "end", address - end)


def _title(tensor: Allocation) -> str:
    if tensor.role == "input":
        return f"its input '{tensor.name}'"
    return f"a scratch tensor of shape {list(tensor.shape)}" if tensor.role == "scratch" else tensor.name


def _description(tensor: Allocation) -> str:
    made = f" by {tensor.name}" if tensor.role == "scratch" else ""
    at = f" at {tensor.line}" if tensor.line else ""
    origin = f", allocated{made}{at}" if made or at else ""
    return f"The tensor is {tensor.dtype}{list(tensor.shape)} on a storage of {tensor.nbytes} bytes{origin}."


_COTANGENTS = {
    "stride-0": "grad_output has stride 0, as after .sum().backward()",
    "strided": "grad_output is not contiguous",
    "zero": "grad_output is zero",
}


def _circumstances(scenario: Scenario) -> list[str]:
    """Returns a sentence on the unusual call that it takes, if an ordinary one does no harm."""
    when = _COTANGENTS.get(scenario.cotangents)
    if scenario.frozen:
        when = when or f"no gradient is needed for {', '.join(name for _, name in scenario.frozen)}"
    if scenario.only_output is not None:
        when = when or f"the loss uses only output {scenario.only_output}"
    return [f"It happens when {when}, and not in an ordinary call."] if when else []


def _where(stray: Stray) -> str:
    if stray.tensor is None:
        return "outside its tensors"
    return f"{'before the start' if stray.side == 'start' else 'past the end'} of {_title(stray.tensor)}"


def _out_of_bounds(
    point: Point, setup: Setup, claim: str, stray: Stray, proof: str, location: str | None
) -> Finding:
    tensor, evidence = stray.tensor, _circumstances(setup.scenario)
    if tensor and stray.distance is not None:
        count, steps = tensor.nbytes // tensor.itemsize, stray.distance // tensor.itemsize
        index = -1 - steps if stray.side == "start" else count + steps
        evidence.append(f"The access is to element {index} of a storage that holds {count}.")
    evidence += [_description(tensor), proof] if tensor else [proof]
    is_strided = setup.scenario.cotangents in ("stride-0", "strided")
    remedy = "Call .contiguous() on grad_output before the kernel gets it." if is_strided else None
    summary = f"{claim} {_where(stray)}."
    place = tensor.place if tensor else None
    return finding(
        "memory", "out-of-bounds", summary, evidence, point, place, location=location, remedy=remedy
    )


def _who_does_what(failure: Failure) -> str:
    """Returns the start of a summary, such as "Backward writes"."""
    native = read_native_fault(failure.output)
    verb = f"{native.access}s" if native and native.access else "reaches"
    return f"{_STAGES.get(failure.stage, 'The op')} {verb}"


def diagnose_stray(point: Point, setup: Setup, failure: Failure, stray: Stray) -> Finding:
    proof = f"With unmapped memory next to each tensor: {headline(failure)}"
    # A kernel's fault surfaces at some later line, which is innocent.
    location = failure.location if failure.kind == "signal" else None
    return _out_of_bounds(point, setup, _who_does_what(failure), stray, proof, location)


def diagnose_crash(point: Point, setup: Setup, failure: Failure) -> Finding:
    """Returns the finding for a failure that no guard explains. It need not be a memory error."""
    native = read_native_fault(failure.output)
    found = diagnose_failure(failure, point)
    evidence = [*found.evidence, *_circumstances(setup.scenario)]
    stage = _STAGES.get(failure.stage, "The op")
    if native and native.misaligned:
        summary = f"{stage} uses an aligned vector instruction on an address that is not aligned."
        return finding("memory", "misaligned", summary, evidence, point, location=found.location)
    if native and native.address is not None and native.address < _NULL_PAGES:
        found = replace(found, summary=f"{_who_does_what(failure)} through a null pointer.")
    return replace(found, evidence=evidence)


def diagnose_poisoned_crash(point: Point, setup: Setup, failure: Failure) -> Finding:
    """Returns the finding for a call that fails each time under poison, and runs without it."""
    stage = _STAGES.get(failure.stage, "The op")
    proof = f"It runs when that memory holds zeros. With {_POISONS[setup.poison]}: {headline(failure)}"
    if setup.target == "slack":
        return _out_of_bounds(point, setup, f"{stage} reads", Stray(), proof, failure.location)
    evidence = [proof, *_circumstances(setup.scenario)]
    summary = f"{stage} fails on what it reads from memory that nothing wrote."
    return finding("memory", "uninitialized", summary, evidence, point, location=failure.location)


def diagnose_symptom(point: Point, symptom: Damage | Dependence) -> Finding:
    setup, tensor = symptom.setup, symptom.tensor
    stage = "Forward" if symptom.in_forward else "Backward"
    if isinstance(symptom, Damage):
        proof = "The bytes just behind the tensor were changed."
        stray = Stray(tensor, "end", symptom.distance)
        return _out_of_bounds(point, setup, f"{stage} writes", stray, proof, None)

    memory = "the bytes just behind each tensor" if setup.target == "slack" else "fresh allocations"
    change = (
        "turned NaN or infinite" if math.isinf(symptom.change) else f"moved by up to {symptom.change:.3g}"
    )
    noise = f"moved by at most {symptom.noise:.3g}" if symptom.noise else "never changed"
    proof = (
        f"With {_POISONS[setup.poison]} in {memory}, {symptom.changed} of {symptom.size} elements of "
        f"{symptom.result} {change}, in each of {symptom.runs} calls. With zeros there they {noise}."
    )
    if setup.target == "slack":
        return _out_of_bounds(point, setup, f"{stage} reads", Stray(tensor, "end"), proof, None)
    if tensor and tensor.name == symptom.result:
        summary = f"{stage} leaves {symptom.result} partly unwritten, or adds into it without zeroing it."
    else:
        source = f" in {_title(tensor)}" if tensor else ""
        summary = f"{symptom.result[0].upper()}{symptom.result[1:]} depends on unwritten memory{source}."
    evidence = [proof, *([_description(tensor)] if tensor else []), *_circumstances(setup.scenario)]
    return finding("memory", "uninitialized", summary, evidence, point, location=tensor and tensor.line)


def why_unchecked(failure: Failure) -> str:
    stage = "backward" if failure.kind == "exception" and failure.stage == "backward" else "call"
    return f"the {stage} failed on guarded tensors: {headline(failure)}"


def notes_on(alignment: int) -> list[str]:
    note = (
        f"The op needs aligned tensors, so a read within {alignment} bytes past a tensor's end was "
        "seen only if it changes a result."
    )
    return [note] if alignment > 1 else []


def in_stage(found: Finding, stage: Stage, setup: Setup) -> Finding:
    """Adds where and how it showed. A memory error often names no input, so a baseline goes by its stage."""
    fields = asdict(setup)
    fields["scenario"]["frozen"] = list(map(list, setup.scenario.frozen))  # as JSON gives it back
    return replace(found, conditions=found.conditions | {"stage": stage, "setup": fields})
