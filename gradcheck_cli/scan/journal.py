"""What each process of a scanned script has seen."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from gradcheck_cli.plans.plan import OpPlan, is_allowed
from gradcheck_cli.results.catalog import entry_for
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Obligation, Size, Status, Verdict
from gradcheck_cli.supervision.folder import Folder

STATE_ADVICE = "Keep all that the backward needs on ctx, in tensors of this call's own."
_LINEARITY = {"zero", "sign", "scale", "sum", "undefined"}  # among the contract's rules
STEP_GRADIENT = "the step's gradient"
# Entries. A weight cannot be cut to fewer rows, and the checks' float64 copies of it would take gigabytes.
HUGE_WEIGHT = 2**22
MOST_NAMED = 3  # parameters or ops in one sentence

Label = tuple[Verdict, str | None]  # with the cause
WRONG_VALUE: Label = "wrong-gradient", "value"
BROKEN_CONTRACT: Label = "wrong-gradient", "contract"
SHARED_STATE: Label = "nondeterminism", "state"

# A process trains, replays its steps, offers its last cases, and examines those that no worker can load.
Phase = Literal["training", "replaying", "offering", "done"]


@dataclass(frozen=True)
class ScanSettings:
    """What the command tells each process."""

    steps: int
    allow: tuple[str, ...] = ()
    max_error: float = OpPlan.max_error
    budget: float | None = None


@dataclass(frozen=True)
class Site:
    """Where and when in the training something happened."""

    line: str | None = None  # the innermost "file:line" of the user's own
    library_line: str | None = None  # one further in, in an installed package other than torch
    module: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class ScannedOp:
    """One recorded call of a custom op, ready for the checks."""

    key: str  # equal for calls with the same signature, in any process
    site: Site
    call: str  # such as "x: float32[2, 3], stride: 2"
    dtype: str
    device: str
    size: int  # numbers in its tensors
    payload: Path | None  # None if it cannot be pickled
    second_order: bool = False
    trial: Path | None = None  # a payload that raises unless it gives the numbers that the original gave
    has_returned: bool = True  # if not, the call may be what ended the script
    notes: tuple[str, ...] = ()


@dataclass
class SeenOp:
    name: str
    site: Site  # of its first call
    defined_at: str | None = None  # its backward's "file:line"
    calls: int = 0
    replayed: int = 0  # calls whose gradient in the step was compared with the same call's alone
    obstacle: str | None = None  # why the checks cannot have it
    has_backward: bool = True  # if not, no gradient passed through it
    communicates: bool = False  # with other ranks
    has_surrogate: bool = False  # its backward stands in for a forward that is flat, rounds, or does nothing
    frees_input: bool = False  # its storage, which the backward rebuilds
    runs_modules: bool = False  # as a reversible layer or an adjoint method does
    # By step: the error that the replay would have shown in a typical call, or None if one was not confirmed.
    confirmed: dict[int, float | None] = field(default_factory=dict)
    cases: list[ScannedOp] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    in_place: list[str] = field(default_factory=list)  # such as "backward overwrites grad_output"

    def confirm(self, step: int, resolution: float | None) -> None:
        known = self.confirmed.get(step, 0.0)
        self.confirmed[step] = None if known is None or resolution is None else max(known, resolution)

    def note_in_place(self, what: str) -> None:
        if what not in self.in_place:
            self.in_place.append(what)

    @property
    def needs_its_step(self) -> str | None:
        """Why it cannot be called alone without being misjudged, if so."""
        reasons = {
            "it talks to other ranks": self.communicates,
            "it runs the model's own modules": self.runs_modules,
            "it frees its input": self.frees_input,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @property
    def is_confirmed(self) -> bool:
        return bool(self.confirmed) and None not in self.confirmed.values()


@dataclass
class Journal:
    torch: str
    rank: int | None = None
    phase: Phase = "training"
    stopped: bool = False  # it made all its steps, and waits to be ended
    device: str = "cpu"
    gpu: str | None = None  # that device's name
    gpu_bytes: int = 0  # the most that the training took of it
    has_optimizer: bool = False
    backwards: int = 0
    ops: dict[str, SeenOp] = field(default_factory=dict)  # by module and name
    findings: list[Finding] = field(default_factory=list)  # that no custom op is to blame for
    notes: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    obligations: list[Obligation] = field(default_factory=list)
    proven_steps: set[int] = field(default_factory=set)  # that were replayed and examined
    resolution: float | None = None  # of the comparison of each parameter's gradient
    died_of: Finding | None = None  # why the script fails, where its traceback would mislead

    def leave_out(self, what: str, status: Status, why: str) -> None:
        if (obligation := Obligation(what, status, why)) not in self.obligations:
            self.obligations.append(obligation)

    def mark_checked(self, what: str) -> None:
        self.obligations = [each for each in self.obligations if each.what != what]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def is_other_gradient(found: Finding) -> bool:
    """Whether it only says that a backward is no derivative: by its values, or since it is not linear."""
    if found.verdict != "wrong-gradient" or found.mode:
        return False
    rules = set(found.conditions.get("rules") or [""])
    return found.cause == "value" or (found.size is not None and rules <= _LINEARITY)  # NaN has no size


def allows(allow: Collection[str], found: Finding, op: str | None = None) -> bool:
    """RULE:NAME may name the op, the module, or each of the parameters that the finding is about."""
    own = [name for name in (op, found.module, found.conditions.get("subject")) if name]
    names = found.conditions.get("names")
    if is_other_gradient(found):
        found = replace(found, cause="value")  # so that surrogate:NAME covers it
    if found.rule == "no-gradient":
        own = []
    return is_allowed(found, allow, own) or bool(names and all(is_allowed(found, allow, [n]) for n in names))


def kind_of(found: Finding) -> tuple[str | None, ...]:
    return found.verdict, found.cause, found.rule, found.location


def finding_at(
    site: Site,
    label: Label,
    summary: str,
    evidence: Sequence[str],
    advice: str,
    subject: str,
    size: Size | None = None,
    rule: str | None = None,
) -> Finding:
    """A baseline knows the finding by its `subject`: the node, op or tensor that it is about."""
    inside = [f"That line calls library code at {site.library_line}."] if site.library_line else []
    found = Finding(*label, entry_for(*label).defect, summary, [*evidence, *inside], size=size, rule=rule)
    conditions: Conditions = {"remedy": advice, "in_step": True, "subject": subject}
    return replace(found, location=site.line, module=site.module, step=site.step, conditions=conditions)


def journals_in(folder: Folder) -> dict[int, Journal]:
    """Returns each process's, by its id."""
    return {
        process: folder.read(process, "journal") for process in sorted(map(int, folder.owners("journal")))
    }


def steps_made(folder: Folder, process: int) -> int:
    return len(folder.appended(process, "steps"))
